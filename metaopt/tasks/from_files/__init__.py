"""A task from a data file alone: an MLP for a table or an `.npz`, a transformer for text."""

from pathlib import Path
from typing import Any

from metaopt._util.errors import MetaoptError, lookup
from metaopt.tasks import checks, registry
from metaopt.tasks.base import TaskFamily
from metaopt.tasks.from_files import npz, text
from metaopt.tasks.from_files.options import Options

_TABLE_FORMATS = ("csv", "tsv", "jsonl", "parquet")
_FORMATS = {name: name for name in (*_TABLE_FORMATS, "npz", "text")}
_BY_SUFFIX = _FORMATS | {"tab": "tsv", "ndjson": "jsonl", "pq": "parquet"}
_NOT_READ = {
    "holds one array, and a task needs inputs and targets. Write both with "
    "numpy.savez(path, x=x, y=y)": "npy",
    "is a workbook. Save its sheet as CSV": "xls xlsx xlsm ods",
    "may hold a table or text. Add the option format=csv, format=jsonl or format=text": (
        "dat data json psv ssv"
    ),
    "is not a table, an .npz or text. Load it in Python, and use metaopt.tasks.from_arrays": (
        "7z arff arrow avro bin bz2 db docx dta feather flac gif gz h5 hdf5 ipynb jpeg jpg libsvm "
        "mat mp3 nc orc pdf pickle pkl png pt pth rds safetensors sav sqlite svm tar tfrecord tgz "
        "tif tiff wav xz zip zst"
    ),
}


def from_file(path: Path, options: dict[str, Any]) -> TaskFamily:
    """Makes the task. `options` say how to read the file, or are those of a built-in task."""
    form = lookup("format", options.get("format") or _format_of(path), _FORMATS)
    reading = ["format", *Options.of_format(form)]
    registry.check_options(path.name, options, [*reading, "width", "batch_size", "varied"])
    given = Options(**{key: options[key] for key in reading[1:] if key in options})
    if form in _TABLE_FORMATS:
        from metaopt.tasks.from_files import table  # pandas is slow to import

        family = table.task(path, form, given)
    elif form == "npz":
        family = npz.task(path, given)
    else:
        family = text.task(path, may_be_table="format" not in options)
    configured = registry.configure(family, path.name, options, used=reading)
    batch_size = options.get("batch_size", family.batch_size)
    if (rows := checks.count_rows(configured.data["train"])) < batch_size:
        raise MetaoptError(
            f"{path} gives {rows} training rows, fewer than a batch of {batch_size}. "
            f"Add data, or the option batch_size={rows}."
        )
    return configured


def _format_of(path: Path) -> str:
    name = path.name.lower()
    if name.endswith((".csv.gz", ".tsv.gz", ".jsonl.gz")):
        name = name.removesuffix(".gz")
    suffix = Path(name).suffix.removeprefix(".")
    for reason, suffixes in _NOT_READ.items():
        if suffix in suffixes.split():
            raise MetaoptError(f"{path} {reason}.")
    return _BY_SUFFIX.get(suffix, "text")

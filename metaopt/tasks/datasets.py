"""The class of data sets, and the real data that needs no download."""

import dataclasses
import functools
import sysconfig
from collections.abc import Callable
from pathlib import Path

import numpy as np

from metaopt._util.errors import MetaoptError
from metaopt.tasks.base import SPLITS

Arrays = dict[str, np.ndarray]
Splits = dict[str, Arrays]

ASCII_SYMBOLS = 96
_STANDARD_LIBRARY_MODULES = (
    *("argparse", "calendar", "configparser", "difflib", "inspect", "ipaddress", "mailbox"),
    *("pdb", "pydoc", "shutil", "subprocess", "tarfile", "textwrap", "threading"),
)


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A data set has rows of `x`, and usually `y`. Its shapes are known before it is loaded."""

    name: str
    """The name of the source of its rows."""
    load: Callable[[], Splits]
    """The function that gives each split's arrays."""
    shape: tuple[int, ...]
    """The shape of one row of `x`."""
    outputs: int
    """The number of classes or symbols, or the size of a regression target."""
    dtype: type = np.float32
    """The dtype in which a model gets `x`."""
    about: str = ""
    """Its features and target, in words. By default, these follow from the other fields."""


def split_rows(rows: int, shuffle: bool = True) -> dict[str, np.ndarray]:
    """The row numbers of each split: 80% train, 10% validation, 10% test."""
    order = np.random.RandomState(0).permutation(rows) if shuffle else np.arange(rows)
    held = max(rows // 10, 1)
    return dict(zip(SPLITS, np.split(order, [rows - 2 * held, rows - held]), strict=True))


def split(arrays: Arrays, shuffle: bool = True) -> Splits:
    """The arrays, divided by `split_rows`."""
    parts = split_rows(len(next(iter(arrays.values()))), shuffle)
    return {name: {k: array[part] for k, array in arrays.items()} for name, part in parts.items()}


def standardize(array: np.ndarray) -> np.ndarray:
    """The array with each column at mean 0 and deviation 1."""
    return ((array - array.mean(0)) / (array.std(0) + 1e-8)).astype(np.float32)


def _bundled(name: str) -> tuple[np.ndarray, np.ndarray]:
    import sklearn.datasets  # slow to import

    return getattr(sklearn.datasets, f"load_{name}")(return_X_y=True)


@functools.cache
def _digits() -> Splits:
    x, y = _bundled("digits")
    return split({"x": (x / 16).astype(np.float32).reshape(-1, 8, 8, 1), "y": y.astype(np.int32)})


def jittered_digits(noise: float = 0.35) -> Splits:
    """Shifted, noisy copies of the digits, which cannot be memorised. Each stays in its split."""
    rng, splits = np.random.RandomState(0), {}
    for name, rows in _digits().items():
        canvases = np.pad(rows["x"], ((0, 0), (4, 4), (4, 4), (0, 0)))
        x = np.concatenate([canvases[:, i : i + 12, j : j + 12] for i, j in np.ndindex(4, 4)])
        order = rng.permutation(len(x))
        x = x + noise * rng.randn(*x.shape).astype(np.float32)
        splits[name] = {"x": x[order], "y": np.tile(rows["y"], 16)[order]}
    return splits


def _table(name: str, regression: bool = False) -> Splits:
    x, y = _bundled(name)
    y = standardize(y[:, None]) if regression else y.astype(np.int32)
    return split({"x": standardize(x), "y": y})


DIGITS = Dataset("digits", _digits, (8, 8, 1), 10)
JITTERED_DIGITS = Dataset("jittered_digits", jittered_digits, (12, 12, 1), 10)
CANCER = Dataset("breast_cancer", lambda: _table("breast_cancer"), (30,), 2)
WINE = Dataset("wine", lambda: _table("wine"), (13,), 3)
DIABETES = Dataset("diabetes", lambda: _table("diabetes", regression=True), (10,), 1)


@functools.cache
def _photograph(name: str) -> np.ndarray:
    import sklearn.datasets

    return sklearn.datasets.load_sample_image(f"{name}.jpg").astype(np.float32) / 255


def patches(photograph: str, side: int) -> Dataset:
    """The colour patches of a photograph. Each split has its own columns of pixels."""

    def load() -> Splits:
        splits = {}
        strips = np.split(_photograph(photograph), [512, 576], axis=1)
        for name, strip in zip(SPLITS, strips, strict=True):
            windows = np.lib.stride_tricks.sliding_window_view(strip, (side, side, 3))[::4, ::4]
            rows = windows.reshape(-1, side, side, 3)
            splits[name] = {"x": rows[np.random.RandomState(0).permutation(len(rows))]}
        return splits

    return Dataset(f"{photograph}_patches", load, (side, side, 3), 3 * side * side)


def pixels(photograph: str) -> Dataset:
    """A row is a pixel's coordinates, and its target is the pixel's colour."""

    def load() -> Splits:
        image = _photograph(photograph)[::2, ::2]
        axes = [np.linspace(-1, 1, length, dtype=np.float32) for length in image.shape[:2]]
        coordinates = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
        return split({"x": coordinates.reshape(-1, 2), "y": standardize(image.reshape(-1, 3))})

    return Dataset(f"{photograph}_pixels", load, (2,), 3)


def next_symbol_rows(symbols: np.ndarray, length: int) -> Splits:
    """The rows do not overlap, and `y` is one step ahead of `x`. Each split is contiguous."""
    rows = symbols[: len(symbols) // (length + 1) * (length + 1)].reshape(-1, length + 1)
    rows = rows.astype(np.int32, copy=False)
    return split({"x": rows[:, :-1], "y": rows[:, 1:]}, shuffle=False)


def ascii_text(name: str, read: Callable[[], str], length: int) -> Dataset:
    """The text in printable ASCII. Every other character counts as a line break."""

    def load() -> Splits:
        codes = np.frombuffer(read().encode("utf-32-le"), np.uint32)
        return next_symbol_rows(np.where((codes >= 32) & (codes < 127), codes - 31, 0), length)

    return Dataset(name, load, (length,), ASCII_SYMBOLS, np.int32)


def python_manual() -> str:
    """The language reference that ships with Python. Topics overlap, so repeats are dropped."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    return "\n".join(dict.fromkeys(paragraphs))


def python_source() -> str:
    """The source of some modules of the standard library, with shorter indents."""
    folder = Path(sysconfig.get_path("stdlib"))
    paths = [folder / f"{module}.py" for module in _STANDARD_LIBRARY_MODULES]
    if missing := [path.name for path in paths if not path.is_file()]:
        raise MetaoptError(f"This Python's standard library has no source for {missing[0]}.")
    return "".join(path.read_text("utf-8").replace("    ", " ") for path in paths)

"""What each command does."""

import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tyro

from metaopt import benchmark, demo, devices, learned, outer_train
from metaopt._config import specs
from metaopt._config.settings import Settings
from metaopt._util import processes
from metaopt.benchmark.report import export
from metaopt.cli import flags, listing

_STOPPED_EARLY = 130


def run(name: str, arguments: list[str]) -> int:
    if name == "train":
        return _train(arguments)
    if name == "benchmark":
        return _benchmark(arguments)
    simple: dict[str, Callable[..., int]] = {
        "demo": _demo,
        "report": _report,
        "import": _import,
        "list": _list,
    }
    return tyro.cli(simple[name], args=arguments, prog=f"metaopt {name}")


def _prepare(command: str, kind: type[Settings], arguments: list[str]) -> tuple[Any, str]:
    file, out, hosts, given = flags.parse(command, kind, arguments)
    settings: Any = kind.of(file, given)
    wanted = settings.devices and -(-settings.devices // max(hosts.processes or 1, 1))
    devices.configure(cpu_devices=wanted)
    devices.connect(**dataclasses.asdict(hosts))
    return settings, out


def _train(arguments: list[str]) -> int:
    recipe, out = _prepare("train", outer_train.Recipe, arguments)
    result = outer_train.train(recipe, out=out)
    if not result.finished:
        print(f"Saved at outer step {result.step}. The same command continues.", file=sys.stderr)
        return _STOPPED_EARLY
    if processes.is_main_process():
        print(f"Saved {result.out / 'optimizer.safetensors'} after {result.step} outer steps.")
    return 0


def _show(results: benchmark.Results, folder: str | Path) -> int:
    if processes.is_main_process():
        export.show(results)
        print(f"\nReport: {Path(folder) / 'report.html'}")
    return 1 if results.failures else 0


def _benchmark(arguments: list[str]) -> int:
    settings, out = _prepare("benchmark", benchmark.Settings, arguments)
    return _show(benchmark.run(settings, out=out), out)


def _demo(out: str = "runs/demo") -> int:
    """Meta-trains an optimizer from scratch, and benchmarks it on fresh seeds.

    Args:
        out: The output folder.
    """
    devices.configure()
    status = _show(demo.run(out), out)
    print(f"Curves: tensorboard --logdir {out}")
    return status


def _report(folders: tyro.conf.Positional[list[str]], out: str | None = None) -> int:
    """Merges benchmarks that are comparable, and writes their report.

    Args:
        folders: Benchmark folders.
        out: The output folder. Default: the folder itself, or runs/report for several.
    """
    _show(benchmark.report(*folders, out=out), export.report_folder(folders, out))
    return 0


def _import(file: tyro.conf.Positional[str], arch: str, out: str = "optimizer.safetensors") -> int:
    """Converts published Flax weights to a weight file.

    Args:
        file: A msgpack file, or a Hugging Face repository id.
        arch: The architecture, with options as in velo:mixing_factor=1.
        out: The weight file to write.
    """
    name, options = specs.parse(arch)
    learned.import_weights(file, name, out, **options)
    print(f"Saved {out}.")
    return 0


def _list() -> int:
    """Shows the optimizers, estimators, tasks and suites."""
    listing.show()
    return 0

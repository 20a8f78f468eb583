"""Runs each command. `metaopt` imports a part when it is first used, so `list` is quick."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import tyro
from tyro.conf import arg

import metaopt
from metaopt._config import specs
from metaopt._config.settings import Settings
from metaopt._util import files, processes
from metaopt.cli import flags

_Folder = Annotated[str, arg(metavar="DIR")]


def run(name: str, arguments: list[str]) -> int:
    """Runs a command, and returns its exit status."""
    if name == "benchmark":
        return _benchmark(arguments)
    simple: dict[str, Callable[..., int]] = {
        "demo": _demo,
        "report": _report,
        "import": _import,
        "list": _list,
    }
    return tyro.cli(simple[name], args=arguments, prog=f"metaopt {name}")


def prepare(command: str, kind: type[Settings], arguments: list[str]) -> tuple[Any, Path]:
    """Parses the flags and sets up the devices. It returns the settings and the output folder."""
    file, out, hosts, given = flags.parse(command, kind, arguments)
    settings: Any = kind.of(file, given)
    wanted = settings.devices and -(-settings.devices // max(hosts.processes or 1, 1))
    metaopt.devices.configure(cpu_devices=wanted)
    metaopt.devices.connect(**dataclasses.asdict(hosts))
    return settings, files.destination(out)


def _show(results: "metaopt.benchmark.Results", folder: Path, snippets: bool = True) -> int:
    from metaopt.benchmark.report import export

    if processes.is_main_process():
        export.show(results, snippets)
        print(f"\nReport: {folder / 'report.html'}")
    return 1 if results.failures else 0


def _benchmark(arguments: list[str]) -> int:
    settings, out = prepare("benchmark", metaopt.benchmark.Settings, arguments)
    return _show(metaopt.benchmark.run(settings, out=out), out)


def _demo(out: _Folder = "runs/demo") -> int:
    """Meta-trains an optimizer from scratch, and benchmarks it on fresh seeds.

    Args:
        out: The output folder.
    """
    metaopt.devices.configure()
    status = _show(metaopt.demo.run(folder := files.destination(out)), folder, snippets=False)
    print(f"Curves: tensorboard --logdir {folder}")
    return status


def _report(
    folders: Annotated[
        tyro.conf.Positional[list[str]], arg(metavar="DIR [DIR ...]", help_behavior_hint="")
    ],
    out: Annotated[str | None, arg(metavar="DIR", help_behavior_hint="")] = None,
) -> int:
    """Merges benchmarks that are comparable, and writes their report.

    Args:
        folders: Benchmark folders.
        out: The output folder. The default is the folder itself, or runs/report for several.
    """
    from metaopt.benchmark.report import export

    _show(export.report(*folders, out=out), export.report_folder(folders, out))
    return 0


def _import(
    file: Annotated[tyro.conf.Positional[str], arg(metavar="FILE")],
    arch: Annotated[str, arg(metavar="SPEC")],
    out: Annotated[str, arg(metavar="FILE")] = "optimizer.safetensors",
) -> int:
    """Converts published Flax weights to a weight file.

    Args:
        file: A msgpack file, or a Hugging Face repository id.
        arch: The architecture, with options as in velo:mixing_factor=1.
        out: The weight file to write.
    """
    name, options = specs.parse(arch)
    source = os.fspath(files.expand(file)) if file.startswith("~") else file
    metaopt.learned.import_weights(source, name, out, **options)
    print(f"Saved {out}.")
    return 0


def _list() -> int:
    """Shows the optimizers, estimators, tasks and suites."""
    from metaopt.cli import listing

    listing.show()
    return 0

"""The command line: parse, call the library, print."""

import sys
import warnings
from collections.abc import Sequence

import metaopt
from metaopt._util.errors import MetaoptError, unknown

__all__ = ["main"]

_COMMANDS = {
    "demo": "meta-train an optimizer and benchmark it, in a few minutes",
    "train": "meta-train an optimizer, or continue a run",
    "sweep": "meta-train with several values and seeds, and rank the runs",
    "inspect": "show where an optimizer came from, and the steps that it takes",
    "benchmark": "compare optimizers",
    "report": "merge benchmarks, and write their report",
    "import": "convert published Flax weights",
    "list": "show the optimizers, estimators, tasks and suites",
}
_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the `metaopt` command, and returns its exit status.

    The status is 0 on success, 1 if an optimizer failed in a benchmark, 2 for bad input, and 130
    for a run that was interrupted.

    Args:
        arguments: The words after `metaopt`. Default: those of this process.

    Examples:
        >>> from metaopt import cli
        >>> cli.main(["--version"])  # doctest: +ELLIPSIS
        metaopt ...
        0
    """
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name == "--version":
        print(f"metaopt {metaopt.__version__}")
        return 0
    if name in ("-h", "--help"):
        print("usage: metaopt COMMAND [--help]\n       metaopt --version\n")
        print("\n".join(f"  {command:<11}{text}" for command, text in _COMMANDS.items()))
        return 0
    try:
        if name not in _COMMANDS:
            raise unknown("command", name, _COMMANDS)
        from metaopt.cli import commands, training  # they import JAX

        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                f"warning: {message}", file=sys.stderr
            )
            if name in training.COMMANDS:
                return training.COMMANDS[name](rest)
            return commands.run(name, rest)
    except (MetaoptError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return _failed(2)
    except KeyboardInterrupt:
        print("Interrupted. The same command continues from what was saved.", file=sys.stderr)
        return _failed(_INTERRUPTED)


def _failed(status: int) -> int:
    if "metaopt.devices" in sys.modules:  # otherwise no other host is waiting for this one
        metaopt.devices.exit_soon()
    return status

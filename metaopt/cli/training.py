"""The commands that meta-train."""

import sys

import metaopt
from metaopt._util import processes
from metaopt.cli.commands import prepare

_STOPPED_EARLY = 130


def _train(arguments: list[str]) -> int:
    recipe, out = prepare("train", metaopt.Recipe, arguments)
    result = metaopt.train(recipe, out=out)
    if not result.finished:
        print(f"Saved at outer step {result.step}. The same command continues.", file=sys.stderr)
        return _STOPPED_EARLY
    if processes.is_main_process():
        print(f"Saved {result.out / 'optimizer.safetensors'} after {result.step} outer steps.")
    return 0


COMMANDS = {"train": _train}

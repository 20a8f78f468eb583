"""The commands that meta-train, and that look at the result."""

import sys
from typing import Annotated

import tyro
from tyro.conf import arg

import metaopt
from metaopt._util import files, page, processes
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
        if result.verdict:
            print(f"Report: {result.out / metaopt.outer_train.report.FILE_NAME}")
    return 0


def _sweep(arguments: list[str]) -> int:
    settings, out = prepare("sweep", metaopt.outer_train.Sweep, arguments)
    ranking = metaopt.outer_train.sweep(settings, out=out)
    rows = [["", *ranking[0].values, "gain", "on test rows", "by seed", "best run"]]
    for place, standing in enumerate(ranking, 1):
        values, best = map(str, standing.values.values()), out / next(iter(standing.runs))
        by_seed = " ".join(f"{gain:+.3f}" for gain in standing.runs.values())
        rows.append(
            [
                str(place),
                *values,
                str(standing.gain),
                str(standing.test_gain or "-"),
                by_seed,
                str(best),
            ]
        )
    if processes.is_main_process():
        print("\nGain over the first run's start, on new seeds, with a 95% interval:")
        print(page.plain_table(rows))
    return 0


def _inspect(
    weights: Annotated[tyro.conf.Positional[str], arg(metavar="WEIGHTS")],
    task: Annotated[str, arg(metavar="SPEC")] = "digits_mlp",
    baseline: Annotated[str, arg(metavar="SPEC")] = "adamw",
    steps: Annotated[int | None, arg(metavar="STEPS", help_behavior_hint="")] = None,
    out: Annotated[str, arg(metavar="DIR")] = "runs/inspect",
) -> int:
    """Shows an optimizer's provenance, and each tensor's step size beside a baseline's.

    Args:
        weights: A weight file, a run's folder or `pretrained`.
        task: The one task to train.
        baseline: Its rate is tuned first, unless its SPEC gives one.
        steps: The length of the run. Default: the task's own, else 200.
        out: The output folder.
    """
    metaopt.devices.configure()
    print(metaopt.outer_train.inspect(weights, task, baseline=baseline, steps=steps, out=out))
    print(f"\nPlots: {files.expand(out) / metaopt.outer_train.inspection.FILE_NAME}")
    return 0


COMMANDS = {
    "train": _train,
    "sweep": _sweep,
    "inspect": lambda arguments: tyro.cli(_inspect, args=arguments, prog="metaopt inspect"),
}

"""A whole experiment in a few minutes, on data that needs no download."""

from metaopt import benchmark, outer_train
from metaopt._util import files
from metaopt.benchmark.candidates import Candidate
from metaopt.benchmark.report import export
from metaopt.learned import weights

__all__ = ["run"]

_TASKS = ("china_autoencoder:varied=false", "teacher_mlp:varied=false")
_STEPS = 200


def run(out: files.PathLike = "runs/demo", outer_steps: int = 100) -> benchmark.Results:
    """Meta-trains the shipped optimizer's network for small tasks, and benchmarks the result.

    The rivals are the shipped optimizer as it is, and fully tuned Muon and AdamW.

    Args:
        out: The folder for the run, the results and the report.
        outer_steps: The length of meta-training.

    Examples:
        >>> import metaopt
        >>> results = metaopt.demo.run("runs/demo")  # doctest: +SKIP
    """
    names = [spec.partition(":")[0] for spec in _TASKS]
    export.check(files.destination(out), names)
    trained = outer_train.train(
        out=out,
        tasks=_TASKS,
        outer_steps=outer_steps,
        decay_steps=outer_steps,
        min_horizon=_STEPS,
        max_horizon=_STEPS,
    )
    if not trained.finished:
        raise KeyboardInterrupt
    architecture = weights.read(trained.out).architecture
    return benchmark.run(
        out=out,
        optimizers=[
            Candidate.learned("meta-trained", architecture, trained.theta),
            "pretrained:label=shipped",
            "adamw:label=tuned AdamW",
        ],
        references="muon:label=tuned Muon",
        tasks=names,
        steps=_STEPS,
        seeds=8,
    )

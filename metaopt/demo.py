"""A whole experiment in a few minutes, on data that needs no download."""

import jax

from metaopt import benchmark, learned, outer_train
from metaopt._util import files
from metaopt.benchmark.candidates import Candidate

__all__ = ["run"]

# Neither can be memorised, where the log of a batch's loss would reward overconfidence.
_TASKS = ("digits_convnet", "china_pixels")
_STEPS = 100


def run(out: files.PathLike = "runs/demo", outer_steps: int = 100) -> benchmark.Results:
    """Meta-trains `eigen` from scratch, then benchmarks it beside its start and tuned baselines.

    Args:
        out: The folder for the run, the results and the report.
        outer_steps: The length of meta-training.

    Examples:
        >>> import metaopt
        >>> results = metaopt.demo.run("runs/demo")  # doctest: +SKIP
    """
    trained = outer_train.train(
        out=out,
        optimizer="eigen",
        tasks=[f"{task}:varied=false" for task in _TASKS],
        estimator="full_es",
        objective="late",
        min_horizon=_STEPS * 3 // 4,
        max_horizon=_STEPS * 5 // 4,
        pairs=4,
        checkpoint_every=50,
        sigma=0.1,
        outer_optimizer="adamw:weight_decay=0.5,b1=0.7,b2=0.98",
        outer_rate=0.025,
        outer_steps=outer_steps,
        decay_steps=outer_steps,
    )
    if not trained.finished:
        raise KeyboardInterrupt
    architecture = learned.get("eigen")
    start = jax.jit(architecture.init)(jax.random.key(0))
    # On runs this short, the baselines are stronger with these decays than with their defaults.
    optimizers = [
        Candidate.learned("meta-trained", architecture, trained.theta),
        Candidate.learned("its untrained start", architecture, start),
        "muon:momentum=0.8,label=tuned Muon",
    ]
    return benchmark.run(
        out=out,
        optimizers=optimizers,
        references="adamw:b2=0.95,label=tuned AdamW",
        tasks=_TASKS,
        steps=_STEPS,
    )

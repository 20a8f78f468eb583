"""Times this project for `performance.py`, with the modes of `time_peer.py` and a few more.

Each mode runs in a process of its own, and prints one line of JSON. As in `time_peer.py`, clocks
start once the modules are imported.
"""

import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import metaopt
from metaopt import cli, devices, trees
from metaopt.benchmark import Settings, contestants
from metaopt.benchmark.runner import Arena, Run, Runner
from metaopt.cli import commands  # noqa: F401  (imported before the clocks start)

Figures = dict[str, float]


def pes(name: str, hidden: str, pairs: str = "16", window: str = "50", width: str = "1") -> Figures:
    """`metaopt train` as a user runs it. Only steps inside an episode are counted."""
    task = "fashion8_mlp32" if width == "1" else f"fashion8_mlp32:width={width}"
    with tempfile.TemporaryDirectory() as out:
        began = time.time()
        command = (
            f"train --optimizer {name}:hidden_size={hidden} --tasks {task} --estimator pes "
            f"--pairs {pairs} --window {window} --max-horizon 2000 --outer-steps 16 --out {out}"
        )
        if cli.main(command.split()):
            sys.exit(1)
        points = EventAccumulator(out).Reload().Scalars("train/inner_steps")
    # The last points are logged together, when the run stops, and the first include compiling.
    steady = points[3:-2]
    seconds = steady[-1].wall_time - steady[0].wall_time
    return {
        "first_step_s": points[0].wall_time - began,
        "inner_steps_per_s": sum(point.value for point in steady[1:]) / seconds,
        "outer_step_s": seconds / (len(steady) - 1),
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }


def _optimizer(name: str, hidden: str | None) -> metaopt.base.Optimizer:
    if name == "pretrained":
        return metaopt.pretrained()
    if hidden is None:
        return metaopt.baselines.get(name, learning_rate=1e-3)
    architecture = metaopt.learned.get(name, hidden_size=int(hidden))
    return architecture.opt_fn(jax.jit(architecture.init)(jax.random.key(0)))


def _compile(optimizer: metaopt.base.Optimizer, grads: Any) -> Any:
    step = jax.jit(lambda s, g: optimizer.update(s, g, loss=1.0), donate_argnums=0)
    return step.lower(
        jax.eval_shape(lambda p: optimizer.init(p, num_steps=100), grads), grads
    ).compile()


def update(name: str, hidden: str | None = None) -> Figures:
    """The mean over ten steps, which includes work that a rule does only at every tenth."""
    optimizer, rng = _optimizer(name, hidden), np.random.default_rng(0)
    grads = {f"w{i}": jnp.asarray(rng.normal(size=(1024, 1024)), jnp.float32) for i in range(4)}
    compiled = _compile(optimizer, grads)
    state = jax.tree.map(jnp.array, optimizer.init(grads, num_steps=100))
    marks = []
    for _ in range(15):
        state = jax.block_until_ready(compiled(state, grads))
        marks.append(time.perf_counter())
    scratch = compiled.memory_analysis().temp_size_in_bytes / trees.size(grads)
    return {"update_ms": 100 * (marks[-1] - marks[-11]), "scratch_bytes_per_parameter": scratch}


def compile_time(name: str, hidden: str) -> Figures:
    optimizer, shapes = _optimizer(name, hidden), [(64, 64), (64, 256), (256, 64), (64,)]
    figures = {}
    for count in (4, 20, 200):  # the first only warms JAX up
        began = time.perf_counter()
        _compile(optimizer, [jnp.ones(shapes[i % len(shapes)]) for i in range(count)])
        figures[f"compile_{count}_s"] = time.perf_counter() - began
    return figures


def sweep() -> Figures:
    """Adam, 8 rates x 3 seeds x 1,000 steps, with curves on all three splits."""
    devices.configure()
    family = metaopt.tasks.get("fashion8_mlp32")
    family.data  # noqa: B018  (the peer's batches are in memory before its clock starts)
    marks = [time.perf_counter()]
    arena = Arena(family, Settings(steps=1000, eval_batches=20), devices.Mesh())
    runner = Runner(arena, contestants.from_source("adam:schedule=constant"), ["learning_rate"])
    runs = [Run({"learning_rate": r}, seed) for r in np.logspace(-4, -1, 8) for seed in range(3)]
    for _ in range(2):
        runner.train(runs, 1000, curves=True)
        marks.append(time.perf_counter())
    return dict(zip(("sweep_s", "warm_sweep_s"), np.diff(marks).tolist(), strict=True))


def overhead(name: str) -> Figures:
    """A wrapped rule's jitted step over bare optax's, in alternating rounds."""
    import optax

    ours, bare = metaopt.baselines.get(name, learning_rate=1e-3), getattr(optax, name)(1e-3)
    grads = {f"w{i}": jnp.full((256, 256), 0.1 * i + 0.1) for i in range(8)}

    def bare_step(state: Any, grads: Any) -> Any:
        steps, rule_state = bare.update(grads, state[1], state[0])
        return optax.apply_updates(state[0], steps), rule_state

    steps = [jax.jit(step, donate_argnums=0) for step in (ours.update, bare_step)]
    states = [jax.tree.map(jnp.array, s) for s in (ours.init(grads), (grads, bare.init(grads)))]
    seconds = np.zeros((60, 2))
    for index, side in np.ndindex(seconds.shape):
        began = time.perf_counter()
        for _ in range(20):
            states[side] = steps[side](states[side], grads)
        jax.block_until_ready(states[side])
        seconds[index, side] = time.perf_counter() - began
    return {"over_optax": float(np.median(seconds[:, 0] / seconds[:, 1]))}


def machine() -> Figures:
    """The rates that set the floors: a large matrix product, and a large copy."""
    matrix, vector = jnp.ones((2048, 2048)), jnp.ones(1 << 25)
    work = {
        "gflop_per_s": (lambda x: x @ x, matrix, 2 * 2048**3),
        "gb_per_s": (lambda x: x + 1, vector, 8 << 25),
    }
    figures = {}
    for name, (function, x, amount) in work.items():
        step, marks = jax.jit(function, donate_argnums=0), []
        for _ in range(6):
            x = jax.block_until_ready(step(x))
            marks.append(time.perf_counter())
        figures[name] = amount / float(np.diff(marks).min()) / 1e9
    return figures


if __name__ == "__main__":
    modes: list[Callable[..., Figures]] = [pes, update, compile_time, sweep, overhead, machine]
    print(json.dumps({mode.__name__: mode for mode in modes}[sys.argv[1]](*sys.argv[2:])))

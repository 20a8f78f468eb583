"""Times this project for `performance.py`, with the modes of `time_peer.py` and a few more.

Each mode runs in a process of its own, and prints one line of JSON. As in `time_peer.py`, clocks
start once the modules are imported.
"""

import collections
import functools
import json
import resource
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from compiled_programs import transformer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import metaopt
from metaopt import cli, devices
from metaopt._run.mesh import Mesh, hardware
from metaopt._util import trees
from metaopt.benchmark import Settings, candidates
from metaopt.benchmark.trainer import Trainer
from metaopt.benchmark.workload import Workload
from metaopt.cli import commands  # noqa: F401  (imported before the clocks start)
from metaopt.outer_train import problem, step

Figures = dict[str, float]

# fashion8_mlp32, batch 128: the first layer has two products in a step, and the second has three.
_TASK_FLOP, _TASK_PARAMETERS = 2 * 128 * (2 * 64 * 32 + 3 * 32 * 10), 2410
_PES: dict[str, Any] = {"estimator": "pes", "objective": "mean", "split": "train"}
_PES |= {"min_horizon": 9000, "max_horizon": 9000}
_ENTRYWISE_INPUTS = {"mlp": 8, "adafac_mlp": 28, "velo": 30}


def _mlp_flop(name: str, hidden: str) -> int:
    """Of the per-parameter MLP's products, for one parameter."""
    return 2 * int(hidden) * (_ENTRYWISE_INPUTS[name] + int(hidden) + 2)


def _train(flags: str) -> Figures:
    """`metaopt train` with PES, as a user runs it. Only steps inside an episode are counted."""
    devices.configure()
    steps_at_once, outer_steps = (1, 40) if Mesh().on_cpu else (10, 120)
    phases: Figures = collections.defaultdict(float)

    def note(event: str, duration_secs: float, **_: Any) -> None:
        if event.endswith("backend_compile_duration"):
            phases["compiler_s"] += duration_secs

    jax.monitoring.register_event_duration_secs_listener(note)
    with tempfile.TemporaryDirectory() as out:
        began = time.time()
        command = (
            f"train {flags} --estimator pes --window 50 --outer-steps {outer_steps} "
            "--objective mean --split train --evaluate-every 0 "  # as the peer runs
            f"--steps-per-dispatch {steps_at_once} --out {out}"
        )
        if cli.main(command.split()):
            sys.exit(1)
        points = EventAccumulator(out).Reload().Scalars("train/inner_steps")
    # The last points are logged together, when the run stops, and the first include compiling.
    steady = points[4 * steps_at_once - 1 : -2 * steps_at_once]
    seconds = steady[-1].wall_time - steady[0].wall_time
    return phases | {
        "first_step_s": points[0].wall_time - began,
        "inner_steps_per_s": sum(point.value for point in steady[1:]) / seconds,
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }


def pes(name: str, hidden: str, pairs: str = "16") -> Figures:
    flags = f"--optimizer {name}:hidden_size={hidden} --tasks fashion8_mlp32 --pairs {pairs}"
    flop = _TASK_FLOP + _TASK_PARAMETERS * _mlp_flop(name, hidden)
    return _train(f"{flags} --max-horizon 2000") | {"flop": flop}


def quick(name: str) -> Figures:
    return _train(f"--optimizer {name} --tasks quick --pairs 8")


def compiled_outer_step(**settings: Any) -> tuple[Callable[[], Any], int]:
    """One compiled outer step of PES on one task, and its memory: state and scratch."""
    mesh = Mesh()
    built = problem.build(None, settings | _PES)
    shared, (particles,) = jax.jit(lambda: step.first_state(built, mesh, None, jnp.int32(0)))()
    shared, particles = mesh.replicate(shared), mesh.shard(particles)
    arguments = shared, mesh.replicate(built.families[0].data), particles
    lowered = jax.jit(functools.partial(step.advance, built, mesh, 0)).lower(*arguments)
    compiled = lowered.compile(mesh.compiler_options())
    report: Any = compiled.memory_analysis()
    memory = trees.nbytes(particles) + mesh.size * report.temp_size_in_bytes
    return lambda: jax.block_until_ready(compiled(*arguments)), memory


def scaling() -> Figures:
    """An outer step's time and memory (state and scratch), over those of a small one."""
    devices.configure()
    mesh = Mesh()
    small = {"optimizer": "mlp", "tasks": "fashion8_mlp32", "pairs": mesh.padded(2), "window": 20}

    def measure(**changes: Any) -> np.ndarray:
        advance, memory = compiled_outer_step(**small | changes)
        return np.array([np.median(timeit.repeat(advance, number=1, repeat=12)), memory])

    base, figures = measure(), {}
    larger: dict[str, dict[str, Any]] = {
        "pairs": {"pairs": 10 * mesh.padded(2)},
        "window": {"window": 200},
        "parameters": {"tasks": "fashion8_mlp32:width=10"},
    }
    for name, changes in larger.items():
        ratios = measure(**changes) / base
        figures[f"10x {name}: time"], figures[f"10x {name}: memory"] = ratios.tolist()
    return figures


def _optimizer(name: str, hidden: str) -> metaopt.base.Optimizer:
    if name == "pretrained":
        return metaopt.pretrained()
    if hidden == "-":
        return metaopt.baselines.get(name, learning_rate=1e-3)
    architecture = metaopt.learned.get(name, hidden_size=int(hidden))
    return architecture.opt_fn(jax.jit(architecture.init)(jax.random.key(0)))


def _compile(optimizer: metaopt.base.Optimizer, grads: Any) -> Any:
    jitted = jax.jit(lambda s, g: optimizer.update(s, g, loss=1.0), donate_argnums=0)
    return jitted.lower(
        jax.eval_shape(lambda p: optimizer.init(p, num_steps=100), grads), grads
    ).compile()


def update(name: str, hidden: str = "-", matrices: str = "4") -> Figures:
    """The mean over ten steps, which includes work that a rule does only at every tenth.

    `bytes` and `flop` are the least that a step must move and multiply.
    """
    optimizer, rng = _optimizer(name, hidden), np.random.default_rng(0)
    grads = [jnp.asarray(rng.normal(size=(1024, 1024)), jnp.float32) for _ in range(int(matrices))]
    compiled = _compile(optimizer, grads)
    state = jax.tree.map(jnp.array, optimizer.init(grads, num_steps=100))
    marks = []
    for _ in range(15):
        state = jax.block_until_ready(compiled(state, grads))
        marks.append(time.perf_counter())
    size = trees.size(grads)
    figures = {
        "update_ms": 100 * (marks[-1] - marks[-11]),
        "scratch_bytes_per_parameter": compiled.memory_analysis().temp_size_in_bytes / size,
        "bytes": 2 * trees.nbytes(state) + trees.nbytes(grads),
    }
    if name in _ENTRYWISE_INPUTS:
        return figures | {"flop": size * _mlp_flop(name, hidden)}
    return figures | {"flop": size * 2 * 1024 * {"pretrained": 11, "muon": 15}.get(name, 0)}


def _in_turns(
    steps: list[Any], states: list[Any], grads: Any, rounds: int, steps_a_round: int
) -> np.ndarray:
    """Seconds, as (rounds, sides). It advances `states`, whose arrays the steps donate."""
    seconds = np.zeros((rounds, len(steps)))
    for index, side in np.ndindex(seconds.shape):
        began = time.perf_counter()
        for _ in range(steps_a_round):
            states[side] = steps[side](states[side], grads)
        jax.block_until_ready(states[side])
        seconds[index, side] = time.perf_counter() - began
    return seconds


def step_ratio(tree: str, baseline: str) -> Figures:
    """The shipped optimizer's step over a baseline's, in alternating rounds, and its state."""
    shapes = {
        "matrices": [jax.ShapeDtypeStruct((1024, 1024), jnp.float32)] * 4,
        "transformer": transformer(width=128, tokens=1000),
        "gpt2": transformer(),
        "embedding": {"embedding": jax.ShapeDtypeStruct((50_000, 64), jnp.float32)},
    }[tree]
    rng = np.random.default_rng(0)
    grads = jax.tree.map(lambda x: jnp.asarray(rng.normal(size=x.shape), x.dtype), shapes)
    layout = metaopt.Layout()  # which finds the embeddings
    optimizers = [
        _optimizer(name, "-").with_defaults(layout=layout) for name in ("pretrained", baseline)
    ]
    steps = [_compile(one, grads) for one in optimizers]
    states = [jax.tree.map(jnp.array, one.init(grads, num_steps=100)) for one in optimizers]
    ours, theirs = _in_turns(steps, states, grads, rounds=9, steps_a_round=1)[2:].T
    return {
        "update_ms": 1e3 * float(np.median(ours)),
        f"over_{baseline}": float(np.median(ours / theirs)),
        "state_floats_per_parameter": trees.nbytes(states[0]) / trees.nbytes(grads) - 1,
    }


def compile_time(name: str, hidden: str) -> Figures:
    optimizer, shapes = _optimizer(name, hidden), [(64, 64), (64, 256), (256, 64), (64,)]
    figures = {}
    for count in (4, 20, 200):  # the first only warms JAX up
        began = time.perf_counter()
        _compile(optimizer, [jnp.ones(shapes[i % len(shapes)]) for i in range(count)])
        figures[f"compile_{count}_s"] = time.perf_counter() - began
    return figures | {"200_over_20": figures["compile_200_s"] / figures["compile_20_s"]}


def compile_transformer() -> Figures:
    """The update of 148 tensors, traced and compiled, over AdamW's. Medians of three turns."""
    params, seconds = transformer(width=128, tokens=1000), collections.defaultdict(list)
    for name in ("adamw", "pretrained", "muon") * 3:
        jax.clear_caches()
        began = time.perf_counter()
        _compile(_optimizer(name, "-"), params)
        seconds[name].append(time.perf_counter() - began)
    figures = {f"{name}_s": float(np.median(times)) for name, times in seconds.items()}
    return figures | {"pretrained_over_adamw": figures["pretrained_s"] / figures["adamw_s"]}


def sweep() -> Figures:
    """Adam, 8 rates x 3 seeds x 1,000 steps, with curves on all three splits."""
    devices.configure()
    family = metaopt.tasks.get("fashion8_mlp32")
    family.data  # noqa: B018  (the peer's batches are in memory before its clock starts)
    marks = [time.perf_counter()]
    workload = Workload(family, Settings(steps=1000, eval_batches=20), Mesh())
    adam = Trainer(workload, candidates.from_source("adam:schedule=constant"), ["learning_rate"])
    runs = [({"learning_rate": r}, seed) for r in np.logspace(-4, -1, 8) for seed in range(3)]
    for _ in range(2):
        adam.train(runs, 1000, curves=True)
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

    steps = [jax.jit(one, donate_argnums=0) for one in (ours.update, bare_step)]
    states = [jax.tree.map(jnp.array, s) for s in (ours.init(grads), (grads, bare.init(grads)))]
    seconds = _in_turns(steps, states, grads, rounds=60, steps_a_round=20)
    return {"over_optax": float(np.median(seconds[:, 0] / seconds[:, 1]))}


def machine() -> dict[str, Any]:
    """The rates that set the floors: a large matrix product, and a large copy."""
    side = 2048 if jax.default_backend() == "cpu" else 8192  # or a GPU's launch would be timed
    matrix = jax.random.normal(jax.random.key(0), (side, side)) / side**0.5
    work = {
        "gflop_per_s": (lambda x: x @ x, matrix, 2 * side**3),
        "gb_per_s": (lambda x: x + 1, jnp.ones(8 * side**2), 64 * side**2),
    }
    figures = hardware()
    for name, (function, x, amount) in work.items():
        jitted, marks = jax.jit(function, donate_argnums=0), []
        for _ in range(6):
            x = jax.block_until_ready(jitted(x))
            marks.append(time.perf_counter())
        figures[name] = amount / float(np.diff(marks).min()) / 1e9
    return figures


MODES: dict[str, Callable[..., Figures]] = {
    "pes": pes,
    "quick": quick,
    "scaling": scaling,
    "update": update,
    "step_ratio": step_ratio,
    "compile_time": compile_time,
    "compile_transformer": compile_transformer,
    "sweep": sweep,
    "overhead": overhead,
    "machine": machine,
}

if __name__ == "__main__":
    print(json.dumps(MODES[sys.argv[1]](*sys.argv[2:])))

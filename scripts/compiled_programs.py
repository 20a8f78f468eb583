"""Builds this project's programs for accelerators that are not here, and reads what comes out.

Run it through `compile_for_accelerators`. Nothing is executed, so it shows no speed.
"""

import concurrent.futures
import multiprocessing
import os
import sys
import time
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import hlo
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import tyro
from jax.experimental import topologies

import metaopt
from metaopt._run.mesh import Mesh
from metaopt._util import trees
from metaopt._util.trees import Tree
from metaopt.benchmark import Settings, candidates
from metaopt.benchmark.trainer import Trainer
from metaopt.benchmark.workload import Workload
from metaopt.outer_train import problem
from metaopt.outer_train.program import Program

Target = Literal["a100", "h100", "tpu"]
Section = Literal["update", "matrices", "outer_step", "sweep"]

TASK, PAIRS, WINDOW = "fashion8_mlp32", 1024, 50
MOST_SCRATCH_PER_PARAMETER = 16


class Gpu(NamedTuple):
    """What XLA's compiler needs to know of a card."""

    compute_capability: int
    """The major version of its CUDA compute capability."""
    multiprocessors: int
    """The number of its streaming multiprocessors."""
    gigabytes_per_second: int
    """The bandwidth of its memory."""
    shared_memory: int
    """The bytes of shared memory that a block may have, if its kernel opts in."""


GPUS = {"a100": Gpu(8, 108, 2039, 166912), "h100": Gpu(9, 132, 3350, 232448)}


class Case(NamedTuple):
    """A program to build."""

    section: Section
    """The kind of program."""
    name: str
    """The optimizer, or the estimator of an outer step."""
    devices: int = 1
    """The number of devices that it runs on."""
    optimizer: str = "mlp"
    """The architecture that an outer step meta-trains. The default compiles soonest."""


CASES = [
    *(Case("update", name) for name in ("adamw", "muon", "soap", "shampoo")),
    *(Case("update", name) for name in metaopt.learned.names()),
    *(Case("matrices", name) for name in ("eigen", "adafac_mlp", "velo")),
    *(Case("outer_step", name, n) for name in metaopt.estimators.names() for n in (1, 8)),
    Case("outer_step", "pes", 1, optimizer="adafac_mlp"),
    Case("outer_step", "nres", 8, optimizer="eigen"),
    Case("outer_step", "full_es", 8, optimizer="closed_loop"),
    *(Case("sweep", name, 8) for name in ("adamw", "pretrained")),
]


def devices(target: Target, count: int) -> Sequence[jax.Device]:
    """A TPU's compiler is not needed to lower for one, so CPU devices stand in."""
    if target == "tpu":
        return jax.devices()[:count]
    gpu = GPUS[target]
    description = f"""
        gpu_device_info {{
            threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
            shared_memory_per_block: 49152 shared_memory_per_block_optin: {gpu.shared_memory}
            shared_memory_per_core: {gpu.shared_memory + 1024} core_count: {gpu.multiprocessors}
            fpus_per_core: 64 clock_rate_ghz: 1.41
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            memory_bandwidth: {gpu.gigabytes_per_second * 10**9} l2_cache_size: 41943040
            device_memory_size: 84929347584
            cuda_compute_capability {{ major: {gpu.compute_capability} minor: 0 }}
        }}
        platform_name: "CUDA" device_description_str: "{target}"
        dnn_version_info {{ major: 9 minor: 8 }} runtime_version {{ major: 12 minor: 9 }}"""
    options = {"target_config": description, "topology": f"1x1x{count}"}
    return topologies.get_topology_desc(target, "cuda", **options).devices


def transformer(width: int = 768, layers: int = 12, tokens: int = 50257) -> Tree:
    """Returns a model's shapes, by default GPT-2 small's 148 tensors of 124M parameters."""

    def array(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    def dense(inputs: int, outputs: int) -> Tree:
        return {"kernel": array(inputs * width, outputs * width), "bias": array(outputs * width)}

    norm = {"scale": array(width), "bias": array(width)}
    block = {"ln_1": norm, "qkv": dense(1, 3), "proj": dense(1, 1)}
    block |= {"ln_2": norm, "up": dense(1, 4), "down": dense(4, 1)}
    tables = {"wte": array(tokens, width), "wpe": array(1024, width)}
    return tables | {"h": [block] * layers, "ln_f": norm}


def trace(case: Case, mesh: Mesh) -> jax.stages.Traced:
    if case.section == "outer_step":
        recipe = {"tasks": TASK, "pairs": PAIRS, "window": WINDOW}
        recipe |= {"objective": "mean", "split": "train"}
        built = problem.build(None, recipe | {"optimizer": case.optimizer, "estimator": case.name})
        return Program(built, mesh).trace()
    if case.section == "sweep":
        candidate = candidates.from_source(case.name)
        workload = Workload(metaopt.tasks.get(TASK), Settings(), mesh)
        return Trainer(workload, candidate, list(candidate.space)).trace(runs=4 * case.devices)
    # The compiler fuses a small matrix's sums in other ways than a large one's.
    small = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((64, 256), (256, 256))]
    return trace_update(case.name, transformer() if case.section == "update" else small, mesh)


def trace_update(name: str, params: Tree, mesh: Mesh) -> jax.stages.Traced:
    """Traces an update as in a user's loop, which donates the state and names no device."""
    architecture = metaopt.learned.get(name) if name in metaopt.learned.names() else None

    def optimizer(theta: Tree) -> metaopt.base.Optimizer:
        if architecture is None:
            return metaopt.baselines.get(name, learning_rate=1e-3)
        return architecture.opt_fn(theta)

    def update(state: Tree, grads: Tree, theta: Tree, loss: jax.Array) -> Tree:
        return optimizer(theta).update(state, grads, loss)

    theta = architecture and jax.eval_shape(architecture.init, jax.random.key(0))
    state = jax.eval_shape(lambda t, p: optimizer(t).init(p, num_steps=1000), theta, params)
    arguments = mesh.shapes((state, params, theta, np.float32(0)), mesh.replicated)
    return jax.jit(update, donate_argnums=0).trace(*arguments)


def build(case: Case, target: Target) -> dict[str, float]:
    """Returns the figures of one program. Seconds are the processor's, tracing included."""
    is_stand_in = target == "tpu" and case.section in ("outer_step", "sweep")
    os.environ["METAOPT_ROUTE"] = "accelerator" if is_stand_in else "auto"
    mesh, began = Mesh(devices=devices(target, case.devices)), time.process_time()
    traced = trace(case, mesh)
    if target == "tpu":
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in traced.jaxpr.in_avals]
        function = jax.jit(jax.extend.core.jaxpr_as_fun(traced.jaxpr))
        jax.export.export(function, platforms=["tpu"])(*shapes)
        return {"seconds": time.process_time() - began}
    program: Any = traced.lower().compile()
    seconds, counts = time.process_time() - began, hlo.count(program.as_text())
    scratch = program.memory_analysis().temp_size_in_bytes
    return {"seconds": seconds, "scratch": scratch, **counts}


def faults(case: Case, figures: dict[str, float]) -> list[str]:
    """Returns the bounds that the program breaks. Compile time varies, so it has no bound."""
    collectives = {key: n for key, n in figures.items() if hlo.is_collective(key)}
    expected = {"all-reduce": 1} if case.section == "outer_step" and case.devices > 1 else {}
    found = [f"its collectives are {collectives}"] if collectives != expected else []
    is_learned = case.section == "update" and case.name in metaopt.learned.names()
    if is_learned and figures["scratch"] > MOST_SCRATCH_PER_PARAMETER * trees.size(transformer()):
        found.append(f"its scratch is above {MOST_SCRATCH_PER_PARAMETER} bytes a parameter")
    # eigen decides at each step whether to refresh its eigenbases.
    refreshes = case.optimizer == "eigen"
    has_inner_loop = case.section in ("outer_step", "sweep")
    if has_inner_loop and not refreshes and figures.get("host_waits", 0) > 1:
        found.append(f"it waits for the host {figures['host_waits']:.0f} times")
    return found


def row(case: Case, target: Target, figures: dict[str, float], adamw: dict[str, float]) -> str:
    name = f"{case.name}, {case.optimizer}" if case.section == "outer_step" else case.name
    text = f"{target:<5}{case.section:<11}{name:<25}{case.devices:>4}{figures['seconds']:>8.0f}"
    if target == "tpu":
        return f"{text}   lowered"
    unit, size = ("B/param", trees.size(transformer())) if case.section == "update" else ("MB", 1e6)
    over_adamw = f"{figures['bytes'] / adamw['bytes']:.1f}x" if adamw else ""
    collectives = sum(n for key, n in figures.items() if hlo.is_collective(key))
    return (
        f"{text}{figures['kernels']:>9.0f}{figures['bytes'] / size:>9.0f}"
        f"{figures['scratch'] / size:>9.1f} {unit:<8}{over_adamw:>7}"
        f"{figures.get('host_waits', 0):>7.0f}{collectives:>13.0f}"
    )


def main(
    targets: tuple[Target, ...] = ("a100", "h100", "tpu"),
    sections: tuple[Section, ...] = ("update", "matrices", "outer_step", "sweep"),
    names: tuple[str, ...] = (),
    jobs: int = 2,
) -> None:
    """Prints a row for each program, and fails if one does not build or breaks a bound.

    Args:
        targets: GPUs are compiled for. A TPU's programs are only lowered.
        sections: An optimizer's update on GPT-2 small or on two small matrices, a meta-training
            step, and a benchmark's sweep.
        names: Only these optimizers and estimators, and AdamW.
        jobs: Programs to build at once.
    """
    cases = [case for case in CASES if case.section in sections]
    cases = [case for case in cases if not names or case.name in ("adamw", *names)]
    work = [(case, target) for target in targets for case in cases]
    print(f"{'':<41}GPUs seconds  kernels    bytes  scratch{'/ AdamW':>16}  waits  collectives")
    adamw, failures = {}, []
    with concurrent.futures.ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(build, *zip(*work, strict=True))
        for (case, target), figures in zip(work, results, strict=True):
            if case.name == "adamw":
                adamw[case.section, target] = figures
            print(row(case, target, figures, adamw.get((case.section, target), {})), flush=True)
            if target != "tpu":
                failures += [f"{case} on {target}: {fault}" for fault in faults(case, figures)]
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    tyro.cli(main)

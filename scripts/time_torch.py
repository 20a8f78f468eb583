"""Times a step of `metaopt.torch.Optimizer` against the same step in JAX, and against Muon.

The model is a transformer of 10M parameters with fixed gradients. The JAX update is jitted, and
donates its parameters and state. Muon is `torch.optim.Muon` on the hidden matrices, with AdamW on
the rest. It multiplies in bfloat16, which some CPUs do much faster than float32 and others much
slower, so it is timed in float32 too. Peak memory is what PyTorch allocates for an optimizer's
state and two steps. Everything runs on a GPU if PyTorch finds one, and JAX must then find it too.
"""

import os
import statistics
import time
from collections.abc import Callable
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch
import tyro
from torch import nn

import metaopt.torch
from metaopt import base
from metaopt.learned import resolve
from metaopt.torch import _modules

NUM_STEPS = 10_000
ON_GPU = torch.cuda.is_available()
Step = Callable[[], object]


def transformer(layers: int, width: int, tokens: int) -> nn.Module:
    blocks = [nn.TransformerEncoderLayer(width, 4, 4 * width) for _ in range(layers)]
    model = nn.Sequential(nn.Embedding(tokens, width), *blocks).to("cuda" if ON_GPU else "cpu")
    for param in model.parameters():
        param.grad = 1e-3 * torch.randn_like(param)
    return model


def native_step(model: nn.Module, opt: base.Optimizer) -> Step:
    optimizer = metaopt.torch.Optimizer(model, opt, NUM_STEPS)
    return lambda: optimizer.step(loss=1.0)


def jax_step(model: nn.Module, opt: base.Optimizer) -> Step:
    tensors = _modules.parameters(model)
    params = {path: jnp.array(p.numpy(force=True)) for path, p in tensors.items()}
    grads = {path: jnp.array(torch.as_tensor(p.grad).cpu().numpy()) for path, p in tensors.items()}
    layout = _modules.layout(model, tensors, metaopt.Layout())
    state = jax.jit(lambda params: opt.init(params, num_steps=NUM_STEPS, layout=layout))(params)
    update = jax.jit(opt.update, donate_argnums=0)

    def step() -> None:
        nonlocal state
        state = jax.block_until_ready(update(state, grads, 1.0))

    return step


def muon_step(model: nn.Module) -> Step:
    table, *others = model.parameters()
    muon = torch.optim.Muon([p for p in others if p.ndim == 2])
    adamw = torch.optim.AdamW([table, *(p for p in others if p.ndim < 2)])
    return lambda: (muon.step(), adamw.step())


def in_float32(step: Step) -> Step:
    return mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.float)(step)


def peak_bytes(step: Step) -> int:
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
        step()
    results = profile.profiler.kineto_results  # type: ignore[union-attr]
    events = sorted(results.events(), key=lambda event: event.start_ns())  # type: ignore[union-attr]
    return int(np.cumsum([x.nbytes() for x in events if x.name() == "[memory]"]).max())


def main(
    optimizer: str = "pretrained",
    rounds: int = 7,
    steps: int = 3,
    layers: int = 10,
    width: int = 256,
    tokens: int = 8192,
    cpu_time: bool = False,
    bfloat16: bool = True,
    tf32: bool = False,
) -> None:
    """Prints the first step's time, each side's median time, their ratios, and the peak memory.

    Args:
        optimizer: A SPEC.
        rounds: How often each side is timed, in turn.
        steps: The number of steps in a round.
        layers: The transformer's blocks, of 12 tensors each.
        width: The transformer's width.
        tokens: The rows of its embedding.
        cpu_time: Count the process's CPU time, which a busy machine disturbs less.
        bfloat16: Time Muon in bfloat16 too. A CPU that emulates that needs many seconds a step.
        tf32: Let PyTorch multiply float32 matrices in TF32, as JAX does on a GPU.
    """
    if ON_GPU:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        jax.config.update("jax_platforms", "cuda,cpu")

    def clock() -> float:
        if ON_GPU:
            torch.cuda.synchronize()
        return time.process_time() if cpu_time else time.perf_counter()

    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    torch.manual_seed(0)
    model, opt = transformer(layers, width, tokens), resolve.optimizer(optimizer).build()
    start = clock()
    sides = {"PyTorch": native_step(model, opt)}
    sides["PyTorch"]()
    print(f"First step: {clock() - start:.1f} s")
    sides |= {"JAX": jax_step(model, opt), "Muon in float32": in_float32(muon_step(model))}
    if bfloat16:
        sides["Muon"] = muon_step(model)
    for step in [*sides.values()] * 2:
        step()
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for index in range(rounds):
        for name in list(sides)[:: -1 if index % 2 else 1]:
            start = clock()
            for _ in range(steps):
                sides[name]()
            seconds[name].append((clock() - start) / steps)
    for name, own in seconds.items():
        ratios = np.divide(seconds["PyTorch"], own)
        print(
            f"{name}: {1e3 * statistics.median(own):.1f} ms a step. Ours takes "
            f"{np.median(ratios):.2f} times that ({ratios.min():.2f} to {ratios.max():.2f})."
        )
    weights = sum(param.nbytes for param in model.parameters())
    ours = peak_bytes(native_step(model, opt)) / weights
    adamw = peak_bytes(torch.optim.AdamW(model.parameters()).step) / weights
    print(f"Peak memory, in copies of the weights: {ours:.2f}, and {adamw:.2f} for AdamW.")


if __name__ == "__main__":
    tyro.cli(main)

"""Times a step of `metaopt.torch.Optimizer` against the bare JAX update, in alternating rounds.

The model is a transformer of 10M parameters with fixed gradients. The bare update is jitted, and
donates its parameters and state.
"""

import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import torch
import tyro
from torch import nn

import metaopt.torch
from metaopt import base
from metaopt.learned import resolve
from metaopt.torch import _modules, _tensors

NUM_STEPS = 10_000
WARM_UP_STEPS = 3


def transformer(layers: int, width: int) -> nn.Module:
    blocks = [nn.TransformerEncoderLayer(width, 4, 4 * width) for _ in range(layers)]
    return nn.Sequential(nn.Embedding(8192, width), *blocks)


def bare_step(model: nn.Module, opt: base.Optimizer) -> Callable[[], object]:
    tensors = _modules.parameters(model)
    params = {path: jnp.array(_tensors.lend(p)) for path, p in tensors.items()}
    grads = {p: jnp.array(_tensors.lend(t.grad)) for p, t in tensors.items() if t.grad is not None}
    layout = _modules.layout(model, tensors, metaopt.Layout())
    state = jax.jit(lambda params: opt.init(params, num_steps=NUM_STEPS, layout=layout))(params)
    update = jax.jit(opt.update, donate_argnums=0)

    def step() -> None:
        nonlocal state
        state = jax.block_until_ready(update(state, grads, 1.0))

    return step


def bridged_step(model: nn.Module, opt: base.Optimizer) -> Callable[[], object]:
    optimizer = metaopt.torch.Optimizer(model, opt, NUM_STEPS)
    return lambda: optimizer.step(loss=1.0)


def main(
    optimizers: tuple[str, ...] = (
        "adamw:learning_rate=1e-3",
        "muon:learning_rate=1e-3",
        "mlp:hidden_size=4",
        "pretrained",
    ),
    rounds: int = 9,
    steps: int = 10,
    layers: int = 10,
    width: int = 256,
    device: str = "cpu",
    cpu_time: bool = False,
) -> None:
    """Prints the median time of a step, and the median and range of the rounds' ratios.

    Args:
        optimizers: SPECs.
        rounds: How often each side is timed.
        steps: Steps in a round. Both sides do their periodic work in the same rounds.
        layers: The transformer's blocks, of 12 tensors each.
        width: The transformer's width. Two layers of width 512 have 10M parameters too.
        device: Where PyTorch keeps the model. It must be JAX's default device too.
        cpu_time: Count the process's CPU time, which a busy machine disturbs less.
    """
    clock = time.process_time if cpu_time else time.perf_counter
    for spec in optimizers:
        torch.manual_seed(0)
        model, opt = transformer(layers, width).to(device), resolve.optimizer(spec).build()
        for param in model.parameters():
            param.grad = 1e-3 * torch.randn_like(param)
        sides = bare_step(model, opt), bridged_step(model, opt)
        for step in sides * WARM_UP_STEPS:
            step()
        seconds: tuple[list[float], ...] = [], []
        for index in range(rounds):
            for side in (index % 2, 1 - index % 2):
                start = clock()
                for _ in range(steps):
                    sides[side]()
                seconds[side].append((clock() - start) / steps)
        added = [bridged / bare - 1 for bare, bridged in zip(*seconds, strict=True)]
        bare, bridged = (1e3 * statistics.median(side) for side in seconds)
        size = sum(param.numel() for param in model.parameters())
        print(
            f"{spec}, {size:,} parameters: JAX {bare:.1f} ms, "
            f"PyTorch {bridged:.1f} ms, {statistics.median(added):+.0%} "
            f"({min(added):+.0%} to {max(added):+.0%})"
        )


if __name__ == "__main__":
    tyro.cli(main)

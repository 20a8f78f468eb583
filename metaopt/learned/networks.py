"""The haiku networks inside learned optimizers: an MLP, and an LSTM with a row for each tensor."""

from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from metaopt._cpu.entrywise import Layers
from metaopt._util.trees import Tree


def _init(network: Callable[..., Any], key: jax.Array, *example: Tree) -> Tree:
    return jax.tree.map(jnp.float32, hk.transform(network).init(key, *example))


def init_mlp(key: jax.Array, sizes: list[int]) -> Tree:
    """Returns an MLP's parameters. The first of `sizes` is that of its input."""
    return _init(lambda x: hk.nets.MLP(sizes[1:])(x), key, jnp.zeros((1, sizes[0])))


def mlp_layers(params: Tree) -> Layers:
    """Returns the weights and biases of each layer of a haiku MLP."""
    modules = (params[f"mlp/~/linear_{index}"] for index in range(len(params)))
    return [(module["w"], module["b"]) for module in modules]


def init_linear(key: jax.Array, inputs: int, outputs: int) -> Tree:
    return _init(lambda x: hk.Linear(outputs)(x), key, jnp.zeros((1, inputs)))["linear"]


def linear(params: Tree, x: jax.Array) -> jax.Array:
    """Applies a linear layer to each row of x."""
    return x @ params["w"] + params["b"][None]


def _lstm(x: jax.Array, state: dict[str, jax.Array]) -> tuple[jax.Array, dict[str, jax.Array]]:
    output, new = hk.LSTM(state["cell"].shape[-1], name="rnn")(x, hk.LSTMState(**state))
    return output, new._asdict()


def init_lstm(key: jax.Array, inputs: int, size: int) -> Tree:
    """Returns an LSTM's parameters, which include its first state."""
    start = {name: jnp.zeros((1, size), jnp.float32) for name in hk.LSTMState._fields}
    return {"start": start, "core": _init(_lstm, key, jnp.zeros((1, inputs)), start)}


def start_lstm(params: Tree, rows: int) -> Tree:
    return jax.tree.map(lambda row: jnp.tile(row, (rows, 1)), params["start"])


def step_lstm(params: Tree, x: jax.Array, state: Tree) -> tuple[jax.Array, Tree]:
    return hk.transform(_lstm).apply(params["core"], None, jnp.float32(x), state)

"""An LSTM with a row of state for each tensor, whose first state is learned."""

from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from metaopt._util.trees import Tree
from metaopt.learned.architecture import apply_network, init_network


def _core(x: jax.Array, state: dict[str, jax.Array]) -> tuple[jax.Array, dict[str, jax.Array]]:
    output, new = hk.LSTM(state["cell"].shape[-1], name="rnn")(x, hk.LSTMState(**state))
    return output, new._asdict()


def init_lstm(key: jax.Array, inputs: int, size: int) -> Tree:
    start = {name: jnp.zeros((1, size), jnp.float32) for name in hk.LSTMState._fields}
    return {"start": start, "core": init_network(_core, key, jnp.zeros((1, inputs)), start)}


def start_lstm(params: Tree, rows: int) -> Tree:
    return jax.tree.map(lambda row: jnp.tile(row, (rows, 1)), params["start"])


def step_lstm(params: Tree, x: jax.Array, state: Tree) -> Any:
    return apply_network(_core, params["core"], jnp.float32(x), state)


def init_linear(key: jax.Array, inputs: int, outputs: int) -> Tree:
    return init_network(lambda x: hk.Linear(outputs)(x), key, jnp.zeros((1, inputs)))["linear"]


def linear(params: Tree, x: jax.Array) -> jax.Array:
    return x @ params["w"] + params["b"]

"""Loops whose length is fixed on an accelerator, and is decided as they run on a CPU.

On a GPU, a loop with a traced bound waits for the host at every turn. On a CPU it costs nothing,
and it saves steps and compiles.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from metaopt._cpu import route
from metaopt._util.trees import Tree

T = TypeVar("T")
Count = int | jax.Array
"""A number of turns. It may be traced only on the CPU's route."""

_INPUTS_AT_ONCE = 10


@jax.tree_util.register_static
class Static(tuple[int, ...]):
    """Counts that `jit` takes as constants, so that each value has a program of its own."""


def up_to(
    count: int | None, step: Callable[[Count, T], T], state: T, goes_on: Callable[[T], jax.Array]
) -> T:
    """Runs `count` turns of `step(index, state)`.

    The turns after `goes_on` becomes false must not matter, since a CPU skips them.
    Without a `count`, `goes_on` alone ends the loop, on any device.
    """

    def leave_early() -> T:
        return jax.lax.while_loop(
            lambda carry: goes_on(carry[1]) & (count is None or carry[0] < count),
            lambda carry: (carry[0] + 1, step(*carry)),
            (jnp.int32(0), state),
        )[1]

    if count is None:
        return leave_early()
    return route.choose(
        plain=lambda: jax.lax.fori_loop(0, count, step, state), shortcut=leave_early
    )


def with_inputs(
    count: Count, step: Callable[[Tree, T], T], state: T, input_at: Callable[[jax.Array], Tree]
) -> T:
    """Runs `count` turns of `step(input_at(index), state)`, for an input that is one array."""

    def stretch(number: jax.Array, state: T) -> T:
        first = number * _INPUTS_AT_ONCE
        # Hashing one random key at a time would take a fifth of a small model's step.
        inputs = jax.vmap(input_at)(first + jnp.arange(_INPUTS_AT_ONCE, dtype=jnp.int32))
        turns = jnp.minimum(count - first, _INPUTS_AT_ONCE)
        return jax.lax.fori_loop(0, turns, lambda index, state: step(inputs[index], state), state)

    def plain() -> T:
        inputs = jax.vmap(input_at)(jnp.arange(count, dtype=jnp.int32))
        return jax.lax.scan(lambda state, given: (step(given, state), None), state, inputs)[0]

    return route.choose(
        plain=plain,
        shortcut=lambda: jax.lax.fori_loop(0, -(-count // _INPUTS_AT_ONCE), stretch, state),
    )

"""The one inner training step, which meta-training, benchmarks and the loss's scale all take."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from metaopt._rules.facts import Facts
from metaopt._util import trees
from metaopt._util.trees import Tree
from metaopt.base import Optimizer, OptState, Scalar

if TYPE_CHECKING:
    from metaopt.tasks import Task


def start(
    task: "Task", optimizer: Optimizer, weights: tuple[Tree, Tree], horizon: Scalar | None
) -> OptState:
    """Returns the optimizer's first state, for the weights that `task.init` gave."""
    params, model_state = weights
    facts = Facts() if horizon is None else task.facts(horizon)
    return optimizer.init(params, model_state, num_steps=horizon, layout=task.layout, facts=facts)


def step_keys(key: jax.Array) -> jax.Array:
    """Splits a step's key into one each for the batch, the loss and the update."""
    return jax.random.split(key, 3)


def train_step(
    task: "Task", optimizer: Optimizer, state: OptState, data: Tree, keys: jax.Array
) -> tuple[OptState, jax.Array]:
    """Takes one step on one batch. It returns the new state, and the loss before the step."""
    batch_key, loss_key, update_key = keys
    batch = task.batch(data, batch_key, "train")
    model_state = optimizer.get_state(state)

    def gradient_at(params: Tree) -> tuple[jax.Array, Tree, Tree]:
        return task.gradient(params, model_state, batch, loss_key)

    loss, grad, new_model_state = gradient_at(optimizer.get_params(state))
    state = optimizer.update(
        state,
        grad,
        loss=loss,
        model_state=trees.cast_like(new_model_state, model_state),
        key=update_key,
        grad_fn=lambda params: gradient_at(params)[1],
    )
    return state, loss


def evaluate(
    task: "Task", params: Tree, model_state: Tree, batch: Tree, key: jax.Array
) -> dict[str, jax.Array]:
    """Returns the loss and every metric on one batch, without dropout."""
    loss, (_, metrics) = task.loss(params, model_state, batch, key, training=False)
    return {name.lower(): jnp.float32(value) for name, value in {**metrics, "loss": loss}.items()}

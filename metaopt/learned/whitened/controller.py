"""What the two controllers share: the way from a network's `Outputs` to `Hyperparameters`.

Every array has an entry for each tensor.
"""

import abc
import dataclasses
import itertools
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._rules.facts import Facts
from metaopt._util.trees import Tree
from metaopt.learned.whitened.rule import Hyperparameters
from metaopt.learned.whitened.signals import (
    CONSTANT,
    TINY,
    Feedback,
    Memory,
    Signals,
    Sums,
    Tensors,
    Time,
)

NETWORK_SCALE = 0.5  # so that a perturbation of theta moves each output by about twice its size
_MOST_DECAY = 0.5  # as a share of the rate


class Outputs(NamedTuple):
    """The network's outputs. At 0 they give hand-set hyperparameters that suit plentiful data."""

    log_rate: jax.Array
    """The log of a factor on the learning rate, which acts at once."""
    log_gain: jax.Array
    """Half the value that `Memory.log_gain`, a slow factor on the rate, moves towards."""
    fall_exponent: jax.Array
    """The logit of the power, from 0 to 2, with which the rate follows a falling gradient."""
    decay: jax.Array
    """The log of a factor on the learned weight decay."""
    momentum_alpha: jax.Array
    """A shift in the logit of the momentum's alpha."""
    nesterov: jax.Array
    """The relative change in the weight of the newest gradient."""
    averaging: jax.Array
    """The pull towards the weights' moving average, in units of `lag_alpha`."""
    lag_alpha: jax.Array
    """The log of a factor on the alpha of the weights' moving average."""
    whitening_alpha: jax.Array
    """A shift in the logit of the whitening matrix's step size."""
    variance_alpha: jax.Array
    """A shift in the logit of the second moment's alpha."""
    damping: jax.Array
    """A shift in the logit of the damping."""
    centering: jax.Array
    """A shift in the logit of the centering."""
    post_whitening: jax.Array
    """The log of a factor on the weight of the second whitening."""
    orthogonality: jax.Array
    """A shift in the logit of the scale of Newton-Schulz's input."""


# The loss depends little on most outputs. Larger units let ES see them beside the rate.
_SMALL_UNITS = {"log_rate": 1, "log_gain": 1, "averaging": 0.7, "decay": 1.5, "momentum_alpha": 1.5}
UNITS = np.array([[_SMALL_UNITS.get(name, 2) for name in Outputs._fields]], np.float32)

_DIRECTIONS: dict[str, tuple[tuple[str, ...], dict[str, float]]] = {
    "step_size": (("constant",), {"log_rate": 0.7}),
    "decay": (("constant",), {"decay": 1.0}),
    "momentum": (("constant",), {"momentum_alpha": -1.0}),
    "outer_step_size": (("is_vector", "is_embedding", "is_head"), {"log_rate": 1.0}),
    "whitening": (("constant",), {"damping": -1.0, "post_whitening": 1.0}),
}
"""For each direction that a search moves: the tensors that it acts on, and the outputs' change."""


class Plan(NamedTuple):
    """What a controller has decided for one step."""

    outputs: Outputs
    """The network's outputs."""
    time: Time
    """The place of the step in the run."""
    rate: jax.Array
    """The step's RMS over that of the weights, before the outputs act on it."""
    decay_factor: jax.Array
    """The schedule's factor, from 0 to 1, which the user's weight decay follows."""
    lag_alpha: jax.Array
    """The alpha of the weights' moving average, before the outputs act on it."""


@dataclasses.dataclass(frozen=True)
class Controller(abc.ABC):
    """It reads the run, and plans each step of the rule."""

    hidden_size: int
    """The width of the network's hidden layer."""
    has_network: bool
    """Without a network, each role has constant outputs."""
    most_averaging: ClassVar[float] = 2
    """The bound on `Outputs.averaging`."""

    @abc.abstractmethod
    def first_theta(self, key: jax.Array) -> Tree:
        """Returns a theta whose outputs are all 0."""

    @abc.abstractmethod
    def start(self, tensors: Tensors, moments: jax.Array, facts: Facts) -> Memory:
        """Returns the first memory, from the means of the weights' powers 1, 2 and 4."""

    @abc.abstractmethod
    def plan(
        self, theta: Tree, tensors: Tensors, memory: Memory, sums: Sums, time: Time
    ) -> tuple[Plan, Memory]:
        """Decides on a step. The memory has taken in the step's `sums` already."""

    def hyperparameters(
        self, plan: Plan, tensors: Tensors, memory: Memory, step_size: float, weight_decay: float
    ) -> Hyperparameters:
        """Maps a plan to the rule's hyperparameters."""
        o, time, is_matrix = plan.outputs, plan.time, 1 - tensors.is_vector

        # Where the gradient falls, little is left to do, and the step may follow it down.
        fall = 2 * jax.nn.sigmoid(o.fall_exponent - 2) * jax.nn.relu(memory.gradient_fall(tensors))
        log_rate = o.log_rate + memory.log_gain - fall
        rate = step_size * plan.rate * jnp.exp(jnp.minimum(log_rate, 3))
        rate *= 1 - 0.5 * tensors.is_vector
        size, first_size = memory.size + tensors.floor, memory.first_size + tensors.floor

        # Random steps grow the weights by rate^2, so this decay keeps pace with any rate. Without
        # the bound it can outweigh the step, and the weights fall to zero whatever the gradient.
        decay = rate * jnp.minimum(3 * rate * jnp.exp(o.decay), _MOST_DECAY)
        lag_alpha = jnp.minimum(plan.lag_alpha * jnp.exp(o.lag_alpha), 0.5)
        return Hyperparameters(
            gradient_factor=jax.lax.rsqrt(memory.power + TINY),
            length=rate * jnp.sqrt(tensors.entries * size**0.8 * first_size**0.2),
            decay=is_matrix * jnp.minimum(decay, 0.5),
            weight_decay=is_matrix
            * -jnp.expm1(-weight_decay * 2 * plan.decay_factor / time.horizon),
            momentum_alpha=jax.nn.sigmoid(o.momentum_alpha - 1),
            nesterov=0.15 * (1 + o.nesterov),
            averaging=lag_alpha * jnp.clip(o.averaging, -0.5, self.most_averaging),
            lag_alpha=lag_alpha,
            whitening_alpha=jnp.maximum(
                0.5 * jax.nn.sigmoid(o.whitening_alpha - 2.7), 0.5 / time.step
            ),
            variance_alpha=jnp.maximum(jax.nn.sigmoid(o.variance_alpha - 3), 1 / time.step),
            damping=2 * jax.nn.sigmoid(o.damping - 2) + 0.002,
            centering=jax.nn.sigmoid(o.centering + 2),
            post_whitening=0.6 * jnp.exp(o.post_whitening),
            orthogonality=jax.nn.sigmoid(o.orthogonality + 1.5),
        )

    def scaled(self, tensors: Tensors, memory: Memory) -> Tensors:
        """Returns the tensors with the unit in which this model stores its weights."""
        return tensors

    def after_step(self, memory: Memory, feedback: Feedback) -> Memory:
        """Takes in what the step showed, beyond what every `Memory` does."""
        return memory


def directions(theta: Tree) -> dict[str, Tree]:
    """Returns each of `_DIRECTIONS` as a change in the weights of every readout."""

    def direction(signals: tuple[str, ...], changes: dict[str, float]) -> Tree:
        moved = jax.tree.map(lambda x: np.zeros(x.shape, np.float32), theta)
        for module, signal, output in itertools.product(
            moved.keys() - {"hidden"}, signals, changes
        ):
            row, column = Signals._fields.index(signal), Outputs._fields.index(output)
            value = CONSTANT if signal == "constant" else 1
            moved[module]["w"][row, column] = changes[output] / (
                NETWORK_SCALE * UNITS[0, column] * value
            )
        return moved

    return {name: direction(*what) for name, what in _DIRECTIONS.items()}


def next_log_gain(plan: Plan, memory: Memory) -> jax.Array:
    """Moves the gain over a tenth of the run, so that feedback on the rate does not oscillate."""
    change = 2 * plan.outputs.log_gain - memory.log_gain
    return memory.log_gain + change / (10 + plan.time.horizon / 10)


def at_rest(h: Hyperparameters, where: jax.Array) -> Hyperparameters:
    """Stops the tensors without a gradient, which would take whole steps along an old momentum."""
    moves = "length", "decay", "averaging"
    return h._replace(**{name: jnp.where(where, 0, getattr(h, name)) for name in moves})

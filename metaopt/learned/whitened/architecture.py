"""Runs the rule and its controller over a model, with few passes over memory."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from metaopt._cpu import loops
from metaopt._cpu.sums import sum_each_by_rows
from metaopt._rules.buckets import Bucketed, Buckets, Leaf
from metaopt._rules.facts import Facts
from metaopt._util.errors import MetaoptError
from metaopt._util.limits import Flag, NonNegative, Positive
from metaopt._util.trees import Tree
from metaopt.layout import Layout, View, read
from metaopt.learned.architecture import Architecture, Depth, Inputs, Width
from metaopt.learned.overflow import without_overflow
from metaopt.learned.whitened import by_regime, controller, rule
from metaopt.learned.whitened.by_feedback import ByFeedback, Loops
from metaopt.learned.whitened.controller import Controller
from metaopt.learned.whitened.rule import Hyperparameters, Statistics
from metaopt.learned.whitened.signals import TINY, Feedback, Memory, Sums, Tensors, Time

_UNSTATED = Facts()


class WhitenedState(NamedTuple):
    """The state of `whitened` for a whole model."""

    statistics: Bucketed
    """The rule's `Statistics` of each tensor."""
    memory: Memory
    """The controller's memory of the run."""


@dataclasses.dataclass(frozen=True)
class Whitened(Architecture):
    """Whitened, orthogonalised momentum, whose settings a haiku network chooses for each tensor.

    Args:
        hidden_size: The width of the network's hidden layer.
        network: Whether there is a network. Without it, theta is a constant for each
            hyperparameter and role.
        ns_steps: The number of Newton-Schulz steps.
        epochs: The passes over the training data in the whole run. By default the task states it.
        fine_tuning: Whether the weights are trained already. By default the task states it, or else
            it is guessed from the weights.
        step_size: A factor on the steps.
        weight_decay: A decay on top of its own. At 1, a matrix shrinks by a factor of e in the run.
    """

    hidden_size: Width = 4
    network: Flag = True
    ns_steps: Depth = 2
    epochs: Positive | None = None
    fine_tuning: Flag | None = None
    step_size: NonNegative = 1.0
    weight_decay: NonNegative = 0.0

    needs_num_steps: ClassVar[bool] = True
    reads_facts: ClassVar[bool] = True
    pools_vectors: ClassVar[bool] = True
    mostly_products: ClassVar[bool] = True
    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        **Architecture.recipe_defaults,
        "sigma": 0.1,
        "outer_rate": 0.03,
    }

    def kind(self, view: View) -> Hashable:
        """Whether the tensor is an embedding. One with a single row is pooled with the vectors."""
        return view.role == "embedding" and view.inputs > 1

    @property
    def theta_mask(self) -> Callable[[Tree, WhitenedState], Tree] | None:
        if not self.network:
            return None
        return lambda theta, state: by_regime.theta_mask(theta, state.memory.regimes)

    def _leaves(self, layout: Layout | None, params: Tree) -> list[Leaf]:
        return [Leaf(view, True, self.kind(view)) for view in read(layout, params)]

    @property
    def _controller(self) -> Controller:
        return by_regime.ByRegime(self.hidden_size, self.network)

    def init(self, key: jax.Array) -> Tree:
        return self._controller.first_theta(key)

    def directions(self, theta: Tree) -> dict[str, Tree]:
        return controller.directions(theta) if self.network else {}

    def start(
        self, theta: Tree, buckets: Buckets, params: Bucketed, facts: Facts = _UNSTATED
    ) -> WhitenedState:
        statistics, power_sums = buckets.map(_start_tensor, params, by_kind=True)
        facts = self._from_the_task(facts)
        facts = Facts(
            facts.epochs if self.epochs is None else self.epochs,
            facts.fine_tuning if self.fine_tuning is None else self.fine_tuning,
        )
        tensors = Tensors.of(buckets)
        moments = jnp.float32(buckets.join_rows(power_sums).T) / tensors.entries[None]
        return WhitenedState(statistics, self._controller.start(tensors, moments, facts))

    def step(
        self, theta: Tree, state: WhitenedState, inputs: Inputs
    ) -> tuple[Bucketed, WhitenedState]:
        self._check(state)
        buckets, time = inputs.buckets, Time.of(inputs.iteration, inputs.num_steps)
        tensors = self._controller.scaled(Tensors.of(buckets), state.memory)

        # The first pass over the tensors measures them.
        sums_by_bucket = buckets.map(_sums, inputs.params, inputs.grads, state.statistics)
        sums = Sums(*jnp.float32(buckets.join_rows(sums_by_bucket)).T)
        memory = state.memory.before_step(tensors, sums)

        plan, memory = self._controller.plan(theta, tensors, memory, sums, time)
        h = self._controller.hyperparameters(
            plan, tensors, memory, self.step_size, self.weight_decay
        )
        h = controller.at_rest(h, where=sums.gradient_squared == 0)

        # The second pass updates them. Each step takes its gradient's place in memory.
        overwritten = list(zip(state.statistics, inputs.grads, strict=True))
        rows = buckets.split_rows(jnp.stack(h, 1))
        results, feedback_by_bucket = buckets.map(
            self._step_tensor, overwritten, inputs.params, rows, by_kind=True, in_place=True
        )
        statistics, steps = map(list, zip(*results, strict=True))

        feedback = Feedback(*jnp.float32(buckets.join_rows(feedback_by_bucket)).T)
        memory = memory.after_step(feedback, h.momentum_alpha, h.lag_alpha)
        memory = memory._replace(log_gain=controller.next_log_gain(plan, memory))
        return steps, WhitenedState(statistics, self._controller.after_step(memory, feedback))

    def _from_the_task(self, facts: Facts) -> Facts:
        return facts

    def _check(self, state: Tree) -> None:
        version = 1
        if isinstance(state, WhitenedState):
            version = 3 if isinstance(state.memory.regimes, Loops) else 2
        if version != (3 if isinstance(self, ClosedLoop) else 2):
            raise MetaoptError(
                f"This state is another optimizer's. To go on from one that version {version} of "
                f"pretrained saved, use pretrained(version={version})."
            )

    def _step_tensor(
        self,
        is_embedding: bool,
        overwritten: tuple[Statistics, jax.Array],
        w: jax.Array,
        row: jax.Array,
    ) -> tuple[tuple[Statistics, jax.Array], jax.Array]:
        """Returns a tensor's new statistics and its step, and then its stacked `Feedback`."""
        old, grad = overwritten[0], without_overflow(overwritten[1])
        h = Hyperparameters(*row.astype(w.dtype))
        (g, a, d), new = rule.direction(grad, old, h, is_embedding, self.ns_steps)
        # One pass gives the norm of D and all the sums that the controller needs.
        aa, mm, dd, gd = sum_each_by_rows([a * a, new.momentum**2, d * d, g * d])
        scale = rule.scale(dd, h)
        step = loops.stored(rule.step(w, grad, scale * d, old.lag, h))
        feedback = Feedback(momentum_share=mm / (aa + TINY), predicted_decrease=scale * gd)
        return rule.finish(w, step, new, h), jnp.stack(feedback)


@dataclasses.dataclass(frozen=True)
class ClosedLoop(Whitened):
    """The rule of `whitened`, under a controller that finds the step size from what the steps do.

    It needs no `num_steps`, and guesses nothing from the weights.

    Args:
        hidden_size: The width of the network's hidden layer.
        network: Whether there is a network. Without it, theta is a constant for each
            hyperparameter and role.
        ns_steps: The number of Newton-Schulz steps.
        epochs: A hint of the passes over the training data. By default the task gives it.
        fine_tuning: A hint of whether the weights are trained. By default the task gives it.
        step_size: A factor on the steps.
        weight_decay: A decay on top of its own. At 1, a matrix shrinks by a factor of e in the run.
        hints: Whether to take the hints that a task or a trainer gives. Without them, a benchmark
            shows how it does when nothing is stated.
    """

    hints: Flag = True

    needs_num_steps: ClassVar[bool] = False
    averages_past_the_end: ClassVar[bool] = True

    @property
    def theta_mask(self) -> None:
        return None

    @property
    def _controller(self) -> Controller:
        return ByFeedback(self.hidden_size, self.network)

    def _from_the_task(self, facts: Facts) -> Facts:
        return facts if self.hints else _UNSTATED

    def eval_offsets(self, state: WhitenedState) -> Bucketed:
        self._check(state)
        return [state.memory.regimes.averaged * own.lag for own in state.statistics]


def _start_tensor(is_embedding: bool, w: jax.Array) -> tuple[Statistics, jax.Array]:
    """Returns a tensor's first statistics, and the sums of its first, second and fourth powers."""
    statistics = rule.start(w, is_embedding)
    # Weights that a jitted function closes over would be summed while it compiles, very slowly.
    w = jax.lax.optimization_barrier(w)
    return statistics, sum_each_by_rows([w, w**2, w**4])


def _sums(w: jax.Array, grad: jax.Array, statistics: Statistics) -> jax.Array:
    grad = without_overflow(grad)  # here and in the step, since storing the result costs more
    return sum_each_by_rows(Sums(w * w, grad * grad, grad * w, grad * statistics.lag))

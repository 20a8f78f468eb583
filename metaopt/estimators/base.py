"""What an estimator sees and returns, and the bookkeeping of episodes that all of them share."""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from metaopt._util import trees
from metaopt._util.control import only_when
from metaopt._util.errors import check_count, check_non_negative
from metaopt._util.trees import Tree

_NEVER = 2**31 - 1

StepOutput = tuple[jax.Array, jax.Array, dict[str, jax.Array]]
"""A step's loss, whether the episode is done, and metrics."""
Step = Callable[[Tree, Tree, jax.Array], tuple[Tree, StepOutput]]
EndLoss = Callable[[Tree, Tree, jax.Array], jax.Array]
"""`theta, state, key -> loss` scores the state that an episode's last step was given."""


class Unroll(NamedTuple):
    """An unrolled computation. The objective is the sum of an episode's losses.

    An estimator needs only `init` and `step`. The other fields let it save time or variance.

    Args:
        init: `theta, key -> state` starts an episode.
        step: `theta, state, key -> state, (loss, done, metrics)`. `done` marks the episode's last
            step. A loss that is not finite marks divergence.
        end_loss: A costly part of the last step's loss. `with_end_loss` sets it.
        step_without_end_loss: The rest of `step`. With it an estimator can compute `end_loss` once,
            after its loop. Inside the loop, `vmap` computes it whenever any episode ends.
        theta_mask: `theta, state -> mask` is false where theta has no effect on this episode.
            Evolution strategies leave out those entries, whose estimate would be pure noise.
        runs_at_once: The most runs that a CPU takes under one `vmap`. Tiny ones are faster so.

    Examples:
        >>> from metaopt import estimators
        >>> def step(theta, count, key):
        ...     return count + 1, (theta**2, count == 9, {})
        >>> unroll = estimators.Unroll(lambda theta, key: 0, step)
        >>> estimators.check(estimators.get("nres"), unroll, theta=0.5).exact.tolist()
        [10.0]
    """

    init: Callable[[Tree, jax.Array], Tree]
    step: Step
    end_loss: EndLoss | None = None
    step_without_end_loss: Step | None = None
    theta_mask: Callable[[Tree, Tree], Tree] | None = None
    runs_at_once: int = 1

    def with_end_loss(self, end_loss: EndLoss) -> "Unroll":
        """Returns this unroll with a costly loss added to its last step."""

        def step(theta: Tree, state: Tree, key: jax.Array) -> tuple[Tree, StepOutput]:
            moved, (loss, done, metrics) = self.step(theta, state, key)
            loss = only_when(done, lambda loss: loss + end_loss(theta, state, key), loss)
            return moved, (loss, done, metrics)

        return self._replace(step=step, end_loss=end_loss, step_without_end_loss=self.step)


class Estimate(NamedTuple):
    """Sums over the steps that one particle took in one call.

    Examples:
        >>> import jax
        >>> from metaopt import estimators
        >>> pes, unroll = estimators.get("pes", window=5), estimators.influence_balancing()
        >>> particle = pes.init(unroll, 0.5, jax.random.key(0))
        >>> particle, estimate = pes.step(unroll, 0.5, particle, jax.random.key(1))
        >>> int(estimate.steps), int(estimate.episodes)
        (5, 0)
    """

    gradient: Tree
    """The gradient of the sum of the losses. It is shaped like theta."""
    loss: ArrayLike
    """The sum of the losses."""
    steps: ArrayLike
    """The number of steps that were inside an episode."""
    episodes: ArrayLike
    """This is 1 if an episode ended, and otherwise 0."""
    diverged: ArrayLike = 0
    """This is 1 if the episode ended by diverging, and otherwise 0."""


@dataclasses.dataclass(frozen=True)
class Estimator(abc.ABC):
    """Estimates the gradient of an `Unroll` from one particle. Callers add `vmap` and sharding.

    A particle is the inner runs behind one estimate, such as an antithetic pair. A subclass is a
    frozen dataclass that writes `step`, and `init` if its particles carry anything.

    Examples:
        >>> import jax
        >>> from metaopt import estimators
        >>> class FirstStep(estimators.Estimator):
        ...     whole_episodes, runs_per_particle = True, 1
        ...
        ...     def step(self, unroll, theta, particle, key):
        ...         def first_loss(theta):
        ...             return unroll.step(theta, unroll.init(theta, key), key)[1][0]
        ...
        ...         loss, gradient = jax.value_and_grad(first_loss)(theta)
        ...         return particle, estimators.Estimate(gradient, loss, steps=1, episodes=1)
        >>> estimators.check(FirstStep()).unbiased
        False
    """

    window: int = 20
    """The number of steps in each call."""
    stagger: int = 0
    """A particle's first episode is cut at a random step up to this one, so phases spread out."""
    penalty: float = 3.0
    """What a side that diverged is charged for each step of the window, over its partner's loss."""

    runs_per_particle = 2

    def __post_init__(self) -> None:
        check_count("window", self.window)
        check_non_negative("stagger", self.stagger)
        check_non_negative("penalty", self.penalty)

    @property
    def name(self) -> str:
        """The text by which a recipe records this estimator."""
        return repr(self)

    @property
    def whole_episodes(self) -> bool:
        """Whether every call runs one episode from start to end."""
        return False

    @property
    def truncated(self) -> bool:
        """Whether it ignores what theta does to the losses of later windows."""
        return False

    def for_episodes_up_to(self, steps: int) -> Self:
        """Returns this estimator for an unroll in which no episode is longer than `steps`."""
        return dataclasses.replace(self, window=steps) if self.whole_episodes else self

    def init(self, unroll: Unroll, theta: Tree, key: jax.Array) -> Tree:
        """Returns what a particle carries from call to call."""
        return ()

    @abc.abstractmethod
    def step(
        self, unroll: Unroll, theta: Tree, particle: Tree, key: jax.Array
    ) -> tuple[Tree, Estimate]:
        """Advances the particle by a window."""


class Clock(NamedTuple):
    """The clock says when a particle starts its next episode."""

    restart: jax.Array
    """Whether the next window starts an episode."""
    steps_to_cut: jax.Array
    """The steps left until the first episode is cut short, to spread the particles' phases."""

    @staticmethod
    def start(stagger: int, key: jax.Array) -> "Clock":
        cut = jax.random.uniform(key) * stagger if stagger else _NEVER
        return Clock(jnp.array(True), jnp.asarray(cut).astype(jnp.int32))

    def tick(self, steps: int, ended: jax.Array) -> "Clock":
        left = jnp.where(self.steps_to_cut == _NEVER, _NEVER, self.steps_to_cut - steps)
        restart = ended | (left <= 0)
        return Clock(restart, jnp.where(restart, _NEVER, left))


def blank_state(unroll: Unroll, theta: Tree, key: jax.Array) -> Tree:
    """Returns zeros in place of a state. The first call restarts, so `init` compiles once."""
    return trees.zeros(jax.eval_shape(unroll.init, theta, key))

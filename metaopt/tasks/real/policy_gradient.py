"""Reinforcement learning by an advantage actor-critic (Mnih et al., 2016), as a task."""

import dataclasses
import functools
from collections.abc import Callable
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._cpu.linalg import product
from metaopt._rules.facts import Facts
from metaopt._util.errors import check_count
from metaopt._util.trees import Tree
from metaopt.layout import Layout
from metaopt.tasks import checks
from metaopt.tasks.base import LossOutput, Task, draw_rows
from metaopt.tasks.datasets import Splits
from metaopt.tasks.real.environments import Environment
from metaopt.tasks.real.text import held_first

_ROLLOUT = 16  # steps of each environment behind one gradient
_DISCOUNT, _TRACE_DECAY = 0.97, 0.9
_ENTROPY_WEIGHT = 0.01
_SEEDS, _HELD_SEEDS = 2**20, 1024
_LAYOUT = Layout(heads=["head"])


class Episodes(NamedTuple):
    """The model state: the episodes that are under way, one in each environment."""

    states: Tree
    """The state of each environment."""
    steps: jax.Array
    """The number of steps that each episode has had."""
    returns: jax.Array
    """The sum of each episode's rewards so far."""
    last_returns: jax.Array
    """The return of the last episode that ended in each environment."""


def advantages(rewards: jax.Array, values: jax.Array, ended: jax.Array) -> jax.Array:
    """The generalised advantage estimates (Schulman et al., 2016). `values` has one more step."""
    discounts = jnp.where(ended, 0, _DISCOUNT)

    def earlier(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        advantage = step[0] + _TRACE_DECAY * step[1] * later
        return advantage, advantage

    errors = rewards + discounts * values[1:] - values[:-1]
    return jax.lax.scan(earlier, jnp.zeros_like(errors[0]), (errors, discounts), reverse=True)[1]


@dataclasses.dataclass(frozen=True)
class PolicyGradient(Task):
    """The loss is minus the return, and its gradient is the actor-critic's estimate.

    A row of data is the seed of an episode's start. Training takes a few steps in each environment,
    and reports the episodes that ended last. Evaluation plays a whole episode from each seed.
    """

    environment: Environment
    """The environment in which the policy acts."""
    size: int
    """The number of units in each of the two hidden layers of the actor and of the critic."""
    batch_size: int
    """The number of environments."""
    num_steps: int
    """The step budget."""
    activation: Callable[[jax.Array], jax.Array] = jnp.tanh
    """The activation of the hidden layers."""
    width: float = 1.0
    """A factor on `size`."""
    name: str = "task"
    """The name under which it is reported."""
    layout: Layout | None = _LAYOUT
    """How optimizers see the parameters."""

    metric = "max:return"
    higher_is_better = MappingProxyType({"return": True})

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size, 2**20)
        checks.check_width(self.width)

    @property
    def data_name(self) -> str:
        return self.environment.name

    @property
    def model_name(self) -> str:
        return f"a {self.activation.__name__} actor and critic of width {self._hidden}"

    @property
    def _hidden(self) -> int:
        return max(round(self.size * self.width), 1)

    def summary(self) -> str:
        steps = f"{_ROLLOUT} steps in each of {self.batch_size} environments"
        return f"learns to {self.environment.about}; {self.model_name}, batches of {steps}"

    @functools.cached_property
    def data(self) -> Splits:
        return held_first({"seed": np.arange(_SEEDS, dtype=np.uint32)}, _HELD_SEEDS)

    def batch(self, data: Tree, key: jax.Array, split: str = "train") -> Tree:
        return draw_rows(data[split], key, self.batch_size)

    def num_rows(self, split: str) -> int:
        return len(self.data[split]["seed"])

    def facts(self, num_steps: Any) -> Facts:
        """Every transition is trained on exactly once."""
        return Facts(epochs=1.0, fine_tuning=0.0)

    def normalize(self, loss: jax.Array) -> jax.Array:
        return loss / self.environment.good_return

    def init(self, key: jax.Array) -> tuple[Tree, Tree]:
        actor_key, critic_key, start_key = jax.random.split(key, 3)
        episodes = self._start(jax.random.split(start_key, self.batch_size))
        inputs = jax.eval_shape(self._observe, episodes).shape[1]

        def mlp(key: jax.Array, outputs: int) -> Tree:
            sizes = {"first": (inputs, self._hidden), "second": (self._hidden,) * 2}
            sizes["head"] = self._hidden, outputs
            layers = {}
            for (name, shape), own in zip(sizes.items(), jax.random.split(key, 3), strict=True):
                deviation = (0.01 if name == "head" else 1) / shape[0] ** 0.5
                w = deviation * jax.random.normal(own, shape, jnp.float32)
                layers[name] = {"w": w, "b": jnp.zeros(shape[1], jnp.float32)}
            return layers

        params = {"actor": mlp(actor_key, self.environment.actions), "critic": mlp(critic_key, 1)}
        if self.environment.is_continuous:
            params["log_deviation"] = jnp.full(self.environment.actions, -0.5, jnp.float32)
        # The first episodes differ in length, so that the environments do not keep in step.
        steps = np.arange(self.batch_size) * self.environment.horizon // self.batch_size
        return params, episodes._replace(steps=jnp.asarray(steps, jnp.int32))

    def loss(
        self, params: Tree, model_state: Tree, batch: Tree, key: jax.Array, training: bool = True
    ) -> LossOutput:
        fresh = self._start(jax.vmap(jax.random.key)(batch["seed"]))
        if not training:
            _, (_, _, rewards, ended) = self._play(params, fresh, fresh, key, training)
            is_first = jnp.cumsum(ended, 0) - ended == 0
            mean_return = jnp.sum(rewards, 0, where=is_first).mean()
            return -mean_return, (model_state, {"return": mean_return})

        acting = jax.lax.stop_gradient(params)
        episodes, (seen, actions, rewards, ended) = self._play(
            acting, model_state, fresh, key, True
        )
        values = self._mlp(params["critic"], jnp.concatenate([seen, self._observe(episodes)[None]]))
        values = values[..., 0]
        # The critic's unit is a good policy's discounted return, so that its output is of order 1.
        unit = self.environment.good_return / self.environment.horizon / (1 - _DISCOUNT)
        estimates = jax.lax.stop_gradient(advantages(rewards / unit, values, ended))
        targets = jax.lax.stop_gradient(values[:-1]) + estimates
        weights = (estimates - estimates.mean()) / (estimates.std() + 1e-8)
        log_chances, entropy = self._log_chances(params, seen, actions)
        surrogate = jnp.mean((values[:-1] - targets) ** 2 / 2 - weights * log_chances)
        surrogate -= _ENTROPY_WEIGHT * entropy
        mean_return = episodes.last_returns.mean()
        loss = surrogate - jax.lax.stop_gradient(surrogate) - mean_return
        return loss, (episodes, {"return": mean_return})

    def _mlp(self, layers: Tree, x: jax.Array) -> jax.Array:
        for name in ("first", "second", "head"):
            bias = jnp.expand_dims(layers[name]["b"], range(x.ndim - 1))
            x = product(x, layers[name]["w"]) + bias
            x = x if name == "head" else self.activation(x)
        return x

    def _start(self, keys: jax.Array) -> Episodes:
        states, zeros = jax.vmap(self.environment.reset)(keys), jnp.zeros(len(keys), jnp.float32)
        return Episodes(states, zeros.astype(jnp.int32), zeros, zeros)

    def _observe(self, episodes: Episodes) -> jax.Array:
        """The observations hold the time, so that the end of an episode is no surprise."""
        time = episodes.steps[:, None] / jnp.float32(self.environment.horizon)
        return jnp.concatenate([jax.vmap(self.environment.observe)(episodes.states), time], -1)

    def _act(self, params: Tree, seen: jax.Array, key: jax.Array) -> jax.Array:
        output = self._mlp(params["actor"], seen)
        if not self.environment.is_continuous:
            return jax.random.categorical(key, output)
        noise = jax.random.normal(key, output.shape, output.dtype)
        return output + jnp.exp(params["log_deviation"])[None] * noise

    def _log_chances(
        self, params: Tree, seen: jax.Array, actions: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The log chance of each action, and the policy's mean entropy, both up to a constant."""
        output = self._mlp(params["actor"], seen)
        if self.environment.is_continuous:
            log_deviation = params["log_deviation"][None, None]
            errors = (actions - output) * jnp.exp(-log_deviation)
            return -jnp.sum(errors**2 / 2 + log_deviation, -1), log_deviation.sum()
        logs = jax.nn.log_softmax(output)
        chosen = jnp.sum(logs * jax.nn.one_hot(actions, logs.shape[-1], dtype=logs.dtype), -1)
        return chosen, -jnp.sum(jnp.exp(logs) * logs, -1).mean()

    def _play(
        self, params: Tree, episodes: Episodes, fresh: Episodes, key: jax.Array, training: bool
    ) -> tuple[Episodes, tuple[jax.Array, ...]]:
        """The episodes afterwards, and each step's observations, actions, rewards and endings.

        An environment whose episode ends goes on from its state in `fresh`.
        """

        def step(now: Episodes, keys: jax.Array) -> tuple[Episodes, tuple[jax.Array, ...]]:
            seen = self._observe(now)
            actions = self._act(params, seen, keys[0])
            states, rewards, ended = jax.vmap(self.environment.step)(now.states, actions, keys[1:])
            going = Episodes(states, now.steps + 1, now.returns + rewards, now.last_returns)
            ended |= going.steps >= self.environment.horizon
            again = fresh._replace(last_returns=going.returns)
            after = jax.tree.map(functools.partial(jax.vmap(jnp.where), ended), again, going)
            return after, (seen, actions, rewards, ended)

        length = _ROLLOUT if training else self.environment.horizon
        return jax.lax.scan(step, episodes, jax.random.split(key, (length, 1 + len(fresh.steps))))

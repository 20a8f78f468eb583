"""The small per-parameter MLP on Adafactor features of Metz et al. (2022)."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp

from metaopt._rules.buckets import Bucketed
from metaopt._util.errors import MetaoptError
from metaopt._util.limits import Flag, NonNegative
from metaopt._util.trees import Tree
from metaopt.layout import View
from metaopt.learned.architecture import Depth, Inputs, PerTensor, Tensor, Width
from metaopt.learned.entrywise import EntrywiseMLP
from metaopt.learned.features import (
    AdafactorEntries,
    Decays,
    Moments,
    base_step,
    example_entries,
    time_features,
)


def _check_text(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise MetaoptError(f"{name} must be text; got {value!r}.")


@dataclasses.dataclass(frozen=True)
class AdafacMLP(PerTensor):
    """A small MLP on each parameter's 28 Adafactor features, and on the time.

    From its outputs o, the step is step_mult o1 exp(exp_mult o2). The seven decays of the moments
    are learned too. A subclass may override `features`.

    Args:
        hidden_size: The MLP's width.
        hidden_layers: The number of its hidden layers.
        step_mult: The step's scale.
        exp_mult: The scale of its log size.
        nominal_step: The scale of STAR's hand-designed term, which is exp(exp_mult o3) times the
            mean of the Adam-normalised momenta. At 0 there is no such term.
        width_aware: Whether to divide a hidden matrix's step by its fan-in, as muLO does. A
            `Layout`'s embeddings and heads are not hidden. The model's own muP initialisation and
            output multiplier are the user's to set.
        input_layers: A text that marks the paths of input layers, which are not hidden either.
        output_layers: A text that marks the paths of output layers in the same way.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from metaopt import learned
        >>> class WithSign(learned.AdafacMLP):
        ...     def features(self, entries):
        ...         return [*super().features(entries), jnp.sign(entries.grad)]
        >>> jax.eval_shape(WithSign().init, jax.random.key(0))["mlp"]["mlp/~/linear_0"]["w"].shape
        (40, 4)

    References:
        Metz et al., Practical tradeoffs between memory, compute, and performance in learned
        optimizers, 2022.

        Harrison et al., A closer look at learned optimization (STAR), 2022.

        Therien et al., muLO: compute-efficient meta-generalization of learned optimizers, 2024.
    """

    hidden_size: Width = 4
    hidden_layers: Depth = 2
    step_mult: NonNegative = 0.001
    exp_mult: NonNegative = 0.001
    nominal_step: NonNegative = 0.0
    width_aware: Flag = False
    input_layers: Annotated[str, _check_text] | None = None
    output_layers: Annotated[str, _check_text] | None = None

    recipe_defaults: ClassVar = {**PerTensor.recipe_defaults, "sigma": 0.03, "outer_rate": 0.03}

    def features(self, entries: AdafactorEntries) -> list[jax.Array]:
        """Returns the MLP's inputs, as `EntrywiseMLP` takes them."""
        return entries.features()

    def _head(self, outputs: Sequence[jax.Array], entries: AdafactorEntries) -> jax.Array:
        step = base_step(outputs, self.step_mult, self.exp_mult)
        if not self.nominal_step:
            return step
        moments = entries.moments
        adam = moments.momenta.mean(0) * jax.lax.rsqrt(moments.second_moment[0] + 1e-6)
        return step + self.nominal_step * jnp.exp(self.exp_mult * outputs[2]) * adam

    @property
    def _mlp(self) -> EntrywiseMLP:
        return EntrywiseMLP(self.features, self._head)

    def init(self, key: jax.Array) -> Tree:
        sizes = [*[self.hidden_size] * self.hidden_layers, 3 if self.nominal_step else 2]
        return {
            "mlp": self._mlp.init(key, example_entries(), sizes, time_features(0)),
            "decays": jax.tree.map(jnp.zeros_like, Decays()._asdict()),
        }

    def start_tensor(self, theta: Tree, param: jax.Array, kind: Hashable) -> Moments:
        return Moments.start(param)

    def step_tensor(self, theta: Tree, state: Moments, tensor: Tensor) -> tuple[jax.Array, Moments]:
        moments = state.updated(tensor.grad, _learned_decays(Decays(**theta["decays"])))
        entries = AdafactorEntries.of(tensor.param, tensor.grad, moments)
        return self._mlp.apply(theta["mlp"], entries, time_features(tensor.iteration)), moments

    def step(self, theta: Tree, state: Bucketed, inputs: Inputs) -> tuple[Bucketed, Bucketed]:
        steps, state = super().step(theta, state, inputs)
        if self.width_aware:
            fan_ins = inputs.buckets.describe(self._hidden_fan_in)
            steps = inputs.buckets.map(jnp.divide, steps, inputs.buckets.split_rows(fan_ins))
        return steps, state

    def _hidden_fan_in(self, view: View) -> int:
        is_named = any(
            text in view.path for text in (self.input_layers, self.output_layers) if text
        )
        return 1 if is_named or view.role in ("embedding", "head") else view.inputs


def _learned_decays(offsets: Decays) -> Decays:
    """Theta holds a tenth of the log of a factor on each 1 - decay."""
    decays = jax.tree.map(lambda start, x: 1 - (1 - start) * jnp.exp(10 * x), Decays(), offsets)
    return decays._replace(
        second_moment=jnp.clip(decays.second_moment, 0, 1), factored=jnp.clip(decays.factored, 0, 1)
    )

"""The small per-parameter MLP on Adafactor features of Metz et al. (2022)."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from metaopt._util.trees import Tree
from metaopt.learned import features
from metaopt.learned.architecture import (
    Architecture,
    Groups,
    Inputs,
    init_mlp,
    mlp_layers,
    with_constants,
)
from metaopt.learned.entrywise_layers import Channels
from metaopt.learned.features import AdafactorInputs, Decays, Moments
from metaopt.learned.per_parameter import apply_mlp
from metaopt.learned.tensors import Stacks


@dataclasses.dataclass(frozen=True)
class AdafacMLP(Architecture):
    """28 features and the time go in; the seven decays are learned too.

    Above 0, `nominal_step` adds STAR's hand-designed term (Harrison et al., 2022): that times
    exp(exp_mult o3) times the mean of the Adam-normalised momenta.

    `width_aware` divides a hidden matrix's step by its fan-in, as muLO does (Therien et al., 2024).
    A matrix counts as hidden unless its path contains `input_layers` or `output_layers`.
    """

    hidden_size: int = 4
    hidden_layers: int = 2
    step_mult: float = 0.001
    exp_mult: float = 0.001
    nominal_step: float = 0.0
    width_aware: bool = False
    input_layers: str | None = None
    output_layers: str | None = None

    def init(self, key: jax.Array) -> Tree:
        sizes = [39, *[self.hidden_size] * self.hidden_layers, 3 if self.nominal_step else 2]
        offsets = {name: jnp.zeros(len(x), jnp.float32) for name, x in Decays()._asdict().items()}
        return {"mlp": init_mlp(key, sizes), "decays": offsets}

    def start(self, theta: Tree, stacks: Stacks, params: Groups) -> Tree:
        return stacks.map(Moments.start, params)

    def step(self, theta: Tree, state: Tree, inputs: Inputs) -> tuple[Groups, Tree]:
        layers = with_constants(mlp_layers(theta["mlp"]), features.time_features(inputs.iteration))
        offsets = Decays(**theta["decays"])
        decays = jax.tree.map(lambda start, x: 1 - (1 - start) * jnp.exp(10 * x), Decays(), offsets)
        decays = Decays(decays.momenta, *(jnp.clip(decay, 0, 1) for decay in decays[1:]))

        def head(outputs: Channels, block: AdafactorInputs) -> jax.Array:
            step = features.base_step(outputs, self.step_mult, self.exp_mult)
            if not self.nominal_step:
                return step
            momenta, (second_moment,), *_ = block.moments
            adam = momenta.mean(0) * jax.lax.rsqrt(second_moment + 1e-6)
            return step + self.nominal_step * jnp.exp(self.exp_mult * outputs[2]) * adam

        def one(param: jax.Array, grad: jax.Array, moments: Moments, is_hidden: jax.Array) -> Any:
            moments = moments.updated(grad, decays)
            entries = AdafactorInputs.of(param, grad, moments)
            step, _ = apply_mlp(layers, entries, lambda block: block.channels(extended=False), head)
            if self.width_aware and param.ndim > 1:
                step = step / jnp.where(is_hidden, math.prod(param.shape[:-1]), 1)
            return step, moments

        outer_layers = [text for text in (self.input_layers, self.output_layers) if text]
        stacks = inputs.stacks
        is_hidden = stacks.describe(lambda path, _: not any(text in path for text in outer_layers))
        return stacks.map(one, inputs.params, inputs.grads, state, stacks.split_rows(is_hidden))

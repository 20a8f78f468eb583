"""NorMuon: Muon, with a rate for each neuron."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax

from metaopt._util.limits import Decay
from metaopt._util.trees import Tree
from metaopt.baselines import roles
from metaopt.baselines.baseline import TINY
from metaopt.baselines.muon import _ADAM_UPDATE_RMS, Muon
from metaopt.baselines.spaces import SECOND_MOMENT
from metaopt.layout import read

_EPSILON = 1e-10

_Moments = list[jax.Array]
"""For each tensor v, of shape (stack, 1, outputs)."""


def _normalised(x: jax.Array, mean_square: jax.Array) -> jax.Array:
    return x / (jnp.sqrt(mean_square + TINY) + _EPSILON)


@dataclass(frozen=True)
class NorMuon(Muon):
    """Muon's direction O, with each output neuron divided by its running size.

        v <- neuron_beta v + (1 - neuron_beta) mean over inputs of O^2
        d = O / sqrt(v)
        p <- p - lr (0.2 d / rms(d) + weight_decay p)

    The momentum is Nesterov's, as in the authors' code. The layout says what the matrices are, and
    which side holds the neurons. Vectors take Adam with Nesterov momentum.

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        momentum: The decay of a matrix's momentum.
        weight_decay: The share of the weights taken off, per unit of learning rate. With a layout,
            vectors are spared.
        ns_steps: The number of Newton-Schulz steps.
        b1: Adam's decay of the average gradient.
        b2: Adam's decay of the average squared gradient.
        eps: Added to Adam's denominator, and to a matrix's norm.
        embedding_rate_factor: If given, embeddings and heads take Adam at this multiple of the
            rate.
        neuron_beta: The decay of v.
        outer_rate_factor: If given, embeddings, heads and vectors step this many times as far.

    Examples:
        >>> import jax.numpy as jnp
        >>> from metaopt.baselines import NorMuon
        >>> opt = NorMuon(1.0)
        >>> state = opt.update(opt.init(jnp.ones((1, 2))), jnp.array([[1.0, 9.0]]))
        >>> print("{:.1f} {:.1f}".format(*state.params[0]))  # both neurons move as far
        0.8 0.8

    References:
        Li et al., NorMuon: Making Muon More Efficient and Scalable, 2025. arXiv:2510.05491.
    """

    neuron_beta: Decay = 0.95

    space = Muon.space | {"neuron_beta": SECOND_MOMENT}

    def _by_neuron(self) -> optax.GradientTransformation:
        def init(params: Tree) -> _Moments:
            pairs = zip(jax.tree.leaves(params), read(self.layout, params), strict=True)
            return [jnp.zeros((view.stack, 1, view.outputs), p.dtype) for p, view in pairs]

        def update(steps: Tree, state: _Moments, params: Tree = None) -> tuple[Tree, _Moments]:
            leaves, structure = jax.tree.flatten(steps)
            sized, moments = [], []
            for leaf, view, old in zip(leaves, read(self.layout, steps), state, strict=True):
                step = view.to_matrices(leaf)
                mean_square = jnp.mean(step**2, 1, keepdims=True)
                moment = optax.tree.update_moment(mean_square, old, self.neuron_beta, 1)
                step = _normalised(step, moment)
                step = _normalised(step, jnp.mean(step**2, (1, 2), keepdims=True))
                sized.append(view.from_matrices(_ADAM_UPDATE_RMS * step))
                moments.append(moment)
            return jax.tree.unflatten(structure, sized), moments

        return optax.GradientTransformation(init, update)

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        muon = Muon(1.0, **self._others("weight_decay", "neuron_beta", "outer_rate_factor"))
        rules = {"matrix": self._by_neuron(), "vector": optax.identity()}
        if self.embedding_rate_factor is not None:
            rules["embedding"] = optax.identity()
        return optax.chain(
            muon.as_optax(None, self.layout, self.facts),
            optax.scale(-1.0),  # from a step at rate 1 to its direction
            roles.partition(self.layout, rules, vector="vector", matrix="matrix"),
            *roles.scale_outer(self.layout, self.outer_rate_factor),
            optax.add_decayed_weights(self.weight_decay, roles.decayed(self.layout)),
            optax.scale_by_learning_rate(rate),
        )

"""Muon and NorMuon, which orthogonalise a matrix's momentum."""

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import optax

from metaopt._rules import newton_schulz
from metaopt._rules.buckets import Buckets, Leaf
from metaopt._util.limits import Count, Decay, NonNegative
from metaopt._util.trees import Tree
from metaopt.baselines import roles
from metaopt.baselines.baseline import TINY, Baseline, norm
from metaopt.baselines.schedules import Rate
from metaopt.baselines.spaces import MOMENTUM, SECOND_MOMENT, WEIGHT_DECAY, around
from metaopt.layout import read

_ADAM_UPDATE_RMS = 0.2
_NEURON_EPSILON = 1e-10

_Moments = list[jax.Array]
"""NorMuon's v for each tensor, with the shape (stack, 1, outputs)."""


@dataclass(frozen=True)
class Muon(Baseline):
    """Orthogonalised Nesterov momentum, sized like Adam's update.

        U S V' = the Nesterov momentum of a matrix
        p <- p - lr (0.2 sqrt(max(inputs, outputs)) U V' + weight_decay p)

    A Newton-Schulz iteration approximates U V'. The layout says what the matrices are. Vectors take
    Adam with Nesterov momentum, and no weight decay.

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        momentum: The decay of a matrix's momentum.
        weight_decay: The share of a matrix taken off, per unit of learning rate.
        ns_steps: The number of Newton-Schulz steps.
        b1: Adam's decay of the average gradient.
        b2: Adam's decay of the average squared gradient.
        eps: Added to Adam's denominator, and to a matrix's norm.
        embedding_rate_factor: If given, embeddings and heads take Adam at this multiple of the
            rate.
        outer_rate_factor: If given, embeddings, heads and vectors step this many times as far.

    Examples:
        >>> import jax.numpy as jnp
        >>> from metaopt.baselines import Muon
        >>> opt = Muon(0.5)
        >>> state = opt.init(jnp.diag(jnp.array([1.0, 9.0])))
        >>> for _ in range(2):  # both directions move about as far
        ...     state = opt.update(state, 2 * state.params)
        >>> print("{:.1f} {:.1f}".format(*state.params.diagonal()))
        0.8 8.8

    References:
        Jordan et al., Muon: An Optimizer for Hidden Layers in Neural Networks, 2024.
        Liu et al., Muon is Scalable for LLM Training, 2025.
    """

    learning_rate: Rate
    momentum: Decay = 0.95
    weight_decay: NonNegative = 0.0
    ns_steps: Count = 5
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    embedding_rate_factor: NonNegative | None = None
    outer_rate_factor: NonNegative | None = field(default=None, kw_only=True)

    space = around(0.02, momentum=MOMENTUM, weight_decay=WEIGHT_DECAY)

    def _direction(self, tensor: jax.Array) -> jax.Array:
        """Brings a matrix's singular values near 1, and then sizes it like Adam's update."""
        matrix = tensor.reshape(-1, tensor.shape[-1])
        orthogonal = newton_schulz.iterate(matrix / (norm(matrix) + self.eps), self.ns_steps)
        return _ADAM_UPDATE_RMS * math.sqrt(max(matrix.shape)) * orthogonal.reshape(tensor.shape)

    def _directions(self, tree: Tree) -> Tree:
        buckets = Buckets(tree, [Leaf(view, True, None) for view in read(self.layout, tree)])
        return buckets.distribute(buckets.map(self._direction, buckets.collect(tree)))

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        beta, corrected = self.momentum, optax.tree.bias_correction

        def update(
            grads: Tree, state: optax.contrib.MuonState, params: Tree = None
        ) -> tuple[Tree, optax.contrib.MuonState]:
            count = optax.safe_increment(state.count)
            mu = optax.tree.update_moment(grads, state.mu, beta, 1)
            ahead = corrected(mu, beta, optax.safe_increment(count))
            nesterov = optax.tree.update_moment(corrected(grads, beta, count), ahead, beta, 1)
            return self._directions(nesterov), state._replace(count=count, mu=mu)

        outer = roles.scale_outer(self.layout, self.outer_rate_factor)
        adam = optax.nadamw(rate, self.b1, self.b2, self.eps, weight_decay=0.0)
        rules = {
            "muon": optax.chain(
                optax.GradientTransformation(optax.contrib.scale_by_muon().init, update),
                optax.identity(),  # With it, the state has the structure of optax.contrib.muon's.
                *outer,
                optax.add_decayed_weights(self.weight_decay),
                optax.scale_by_learning_rate(rate),
            ),
            "adam": optax.chain(adam, *outer) if outer else adam,
        }
        if self.embedding_rate_factor is not None:
            rules["embedding"] = optax.chain(
                optax.scale_by_adam(self.b1, self.b2, self.eps, nesterov=True),
                optax.scale(self.embedding_rate_factor),
                *outer,
                optax.add_decayed_weights(self.weight_decay),
                optax.scale_by_learning_rate(rate),
            )
        return roles.partition(self.layout, rules, vector="adam", matrix="muon")


def _normalised(x: jax.Array, mean_square: jax.Array) -> jax.Array:
    return x / (jnp.sqrt(mean_square + TINY) + _NEURON_EPSILON)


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
            optax.scale(-1.0),  # This turns a step at rate 1 into its direction.
            roles.partition(self.layout, rules, vector="vector", matrix="matrix"),
            *roles.scale_outer(self.layout, self.outer_rate_factor),
            optax.add_decayed_weights(self.weight_decay, roles.decayed(self.layout)),
            optax.scale_by_learning_rate(rate),
        )

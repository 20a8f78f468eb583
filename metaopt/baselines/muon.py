"""Muon: momentum, orthogonalised by a Newton-Schulz iteration."""

import collections
import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import optax

from metaopt._util.limits import Count, Decay, NonNegative
from metaopt._util.trees import Tree
from metaopt.baselines import roles
from metaopt.baselines.baseline import Baseline, norm
from metaopt.baselines.schedules import Rate
from metaopt.baselines.spaces import MOMENTUM, WEIGHT_DECAY, around
from metaopt.layout import read

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ADAM_UPDATE_RMS = 0.2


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

    def _direction(self, x: jax.Array) -> jax.Array:
        """One matrix with its singular values brought near 1, then sized like Adam's update."""
        if x.shape[0] > x.shape[1]:
            return self._direction(x.T).T
        a, b, c = _NEWTON_SCHULZ

        def iterate(_: int, x: jax.Array) -> jax.Array:
            gram = x @ x.T
            return a * x + (b * gram + c * gram @ gram) @ x

        x = x / (norm(x) + self.eps)
        x = jax.lax.fori_loop(0, self.ns_steps, iterate, x)
        return _ADAM_UPDATE_RMS * math.sqrt(max(x.shape)) * x

    def _directions(self, tree: Tree) -> Tree:
        """Matrices of one shape are one batch, so that a deep model compiles like a shallow one."""
        leaves, structure = jax.tree.flatten(tree)
        views, by_shape = read(self.layout, tree), collections.defaultdict(list)
        for place, view in enumerate(views):
            by_shape[view.inputs, view.outputs].append(place)
        for places in by_shape.values():
            batch = jnp.concatenate([views[n].to_matrices(leaves[n]) for n in places])
            ends = np.cumsum([views[n].stack for n in places])
            parts = jnp.split(jax.vmap(self._direction)(batch), ends[:-1])
            for n, part in zip(places, parts, strict=True):
                leaves[n] = views[n].from_matrices(part)
        return jax.tree.unflatten(structure, leaves)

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
                optax.identity(),  # keeps the state's structure that of optax.contrib.muon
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

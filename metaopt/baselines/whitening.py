"""KL-Shampoo and SPlus, which whiten a matrix's momentum in an eigenbasis of each side."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax

from metaopt._cpu.linalg import decompose
from metaopt._util.control import only_when
from metaopt._util.limits import Count, Decay, NonNegative, Positive
from metaopt._util.trees import Tree
from metaopt.baselines import roles
from metaopt.baselines.kronecker import _Block, _Kronecker, eigenvectors, grams, rotate, unrotate
from metaopt.baselines.spaces import MOMENTUM, SECOND_MOMENT, Range, around

_LEAST_EIGENVALUE = 1e-8


def _floored(eigenvalues: jax.Array) -> jax.Array:
    """Bounds the eigenvalues from below, since each side is divided by those of the other.

    The authors' bound is 1 / n^2. Here it shrinks with a largest eigenvalue below 1, or it would
    shorten every step when the gradients are small.
    """
    bound = jnp.minimum(eigenvalues.max(), 1) / min(max(len(eigenvalues), 10), 4000) ** 2
    return jnp.maximum(eigenvalues, jnp.maximum(bound, _LEAST_EIGENVALUE))


@dataclass(frozen=True)
class KLShampoo(_Kronecker):
    """Shampoo whose factors fit the gradient's second moment in KL divergence, with no grafting.

        L, R = moving averages of G R^-1 G' / outputs and G' L^-1 G / inputs
        p <- p - lr (L^(-1/2) m R^(-1/2) + weight_decay p)

    Powers of L and R use an eigenbasis, refreshed by one step of orthogonal iteration, and
    eigenvalues that are moving averages in that basis, updated at every step. The layout says what
    the matrices are. Vectors take Adam.

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        b1: The decay of m, the average gradient.
        b2: Adam's decay of the average squared gradient.
        eps: Added to the denominator.
        weight_decay: The share of the weights taken off, per unit of learning rate. With a layout,
            vectors are spared.
        shampoo_beta: The decay of L, R and their eigenvalues.
        update_every: The number of steps between refreshes of the basis. Each of the first
            `update_every` steps has one too.
        block_size: Longer sides are cut into blocks of at most this length.
        embedding_rate_factor: If given, embeddings and heads take Adam at this multiple of the
            rate.
        initial_eigenvalue: The value at which the eigenvalues start. As in the authors' code, it
            acts as a warm-up when the gradient's entries are far smaller.
        outer_rate_factor: If given, embeddings, heads and vectors step this many times as far.
        one_sided_embeddings: An embedding or a head that is longer than `block_size` is not cut,
            and is preconditioned only on its shorter side.

    Examples:
        >>> import jax.numpy as jnp
        >>> from metaopt.baselines import KLShampoo
        >>> opt = KLShampoo(1.0)
        >>> state = opt.init(jnp.zeros((1, 1)))
        >>> state = opt.update(state, jnp.full((1, 1), 0.1))
        >>> print(f"{state.params[0, 0]:.2f}")
        -0.10

    References:
        Lin et al., Understanding and Improving Shampoo and SOAP via Kullback-Leibler Minimization,
        2025. arXiv:2509.03378.
    """

    block_size: Count = 1024
    initial_eigenvalue: Positive = 0.1

    space = _Kronecker.space | {"initial_eigenvalue": Range(1e-3, 1.0)}

    def _second_moment_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        """The state holds L's eigenvalues here, and then R's."""
        return (rows + columns,)

    def _step(self, grad: jax.Array, block: _Block, count: jax.Array) -> tuple[jax.Array, _Block]:
        (rows, columns), beta = grad.shape, self.shampoo_beta
        momentum = optax.tree.update_moment(grad, block.momentum, self.b1, 1)
        left, right = only_when(
            count == 1, lambda _: eigenvectors(grams(grad, grad.T, block.factors)), block.factors
        )
        values = jnp.where(count == 1, self.initial_eigenvalue, block.second_moment)
        left_values, right_values = map(_floored, jnp.split(values, [rows]))

        # Each side sees the gradient whitened by the other.
        for_left = rotate(None, grad, right) / jnp.sqrt(columns * right_values)[None]
        for_right = rotate(None, grad.T, left) / jnp.sqrt(rows * left_values)[None]
        products = grams(for_left, for_right, block.factors)
        statistics = optax.tree.update_moment(products, block.statistics, beta, 1)
        diagonals = (
            jnp.sum(rotate(left, for_left, None) ** 2, 1),
            jnp.sum(rotate(right, for_right, None) ** 2, 1),
        )
        left_values, right_values = map(
            _floored, optax.tree.update_moment(diagonals, (left_values, right_values), beta, 1)
        )

        def iterate(statistic: jax.Array, basis: jax.Array) -> jax.Array:
            return decompose(jnp.linalg.qr, statistic @ basis)[0]

        left, right = only_when(
            (count > 1) & self._is_refresh(count),
            lambda bases: jax.tree.map(iterate, statistics, bases),
            (left, right),
        )
        scale = jnp.outer(jnp.sqrt(left_values), jnp.sqrt(right_values)) + self.eps
        step = unrotate(left, rotate(left, momentum, right) / scale, right)
        values = jnp.concatenate([left_values, right_values])
        return step, _Block(momentum, values, statistics, (left, right))


@dataclass(frozen=True)
class SPlus(_Kronecker):
    """The sign of the momentum in Shampoo's eigenbasis, evaluated at an average of the weights.

        Q_L, Q_R = eigenvectors of the moving averages L of G G' and R of G' G, before this step
        p <- p - lr (2 / (inputs + outputs) Q_L sign(Q_L' m Q_R) Q_R' + weight_decay p)

    The rate is about Adam's times the width. The layout says what the matrices are. Vectors move by
    the sign of their momentum. Evaluate at `get_eval_params`.

    The defaults suit short runs of narrow models. For long runs of wide ones, the authors take
    `shampoo_beta=0.999, update_every=100, vector_rate_factor=0.001, average_decay=0.999`. Their
    code also multiplies weight decay by each tensor's factor.

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        b1: The decay of m, the average gradient.
        b2: Adam's decay of the average squared gradient, for `embedding_rate_factor`.
        eps: Added to Adam's denominator.
        weight_decay: The share of the weights taken off, per unit of learning rate. With a layout,
            vectors are spared.
        shampoo_beta: The decay of L and R.
        update_every: The number of steps between decompositions of L and R. Each of the first
            `update_every` steps has one too.
        block_size: Longer sides are cut into blocks of at most this length.
        embedding_rate_factor: If given, embeddings and heads take Adam at this multiple of the
            vectors' rate.
        vector_rate_factor: Vectors move at this multiple of the rate.
        average_decay: The decay of the average of the weights, which is corrected for its start.
        outer_rate_factor: If given, embeddings, heads and vectors step this many times as far.
        one_sided_embeddings: An embedding or a head that is longer than `block_size` is not cut,
            and is preconditioned only on its shorter side.

    Examples:
        >>> import jax.numpy as jnp
        >>> from metaopt.baselines import SPlus
        >>> opt = SPlus(0.2, average_decay=0.5)
        >>> state = opt.update(opt.init(jnp.ones((2, 2))), jnp.eye(2))
        >>> print(f"{state.params[0, 0]:.2f} {opt.get_eval_params(state)[0, 0]:.2f}")
        0.90 0.93

    References:
        Frans et al., A Stable Whitening Optimizer for Efficient Neural Network Training, 2025.
        arXiv:2506.07254.
    """

    block_size: Count = 1024
    vector_rate_factor: NonNegative = 0.01
    average_decay: Decay = 0.9

    averages_params = True
    space = around(
        1.0,
        b1=MOMENTUM,
        shampoo_beta=SECOND_MOMENT,
        weight_decay=Range(1e-6, 1e-2),
        average_decay=Range(0.5, 0.999, is_decay=True),
    )

    def _second_moment_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        """The sign needs none, so this is a placeholder."""
        return ()

    def _step(self, grad: jax.Array, block: _Block, count: jax.Array) -> tuple[jax.Array, _Block]:
        momentum = optax.tree.update_moment(grad, block.momentum, self.b1, 1)
        left, right = block.factors
        signs = unrotate(left, jnp.sign(rotate(left, momentum, right)), right)
        step = 2 / sum(grad.shape) * jnp.where(count == 1, jnp.sign(momentum), signs)
        statistics = self._statistics(grad, block)
        bases = only_when(
            self._is_refresh(count), lambda _: eigenvectors(statistics), block.factors
        )
        return step, block._replace(momentum=momentum, statistics=statistics, factors=bases)

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        average = optax.ema(self.average_decay, debias=False)

        # The average is of the weights that the rule is shown, so it follows a wrapper's changes.
        def record(grads: Tree, state: optax.OptState, params: Tree = None) -> tuple[Tree, Tree]:
            return grads, average.update(params, state)[1]

        signs = optax.ema(self.b1, debias=False), optax.scale_by_sign()
        rules = {
            "matrix": self._on_matrices(),
            "vector": optax.chain(*signs, optax.scale(self.vector_rate_factor)),
        }
        if self.embedding_rate_factor is not None:
            rules["embedding"] = optax.chain(
                optax.scale_by_adam(self.b1, self.b2, self.eps),
                optax.scale(self.vector_rate_factor * self.embedding_rate_factor),
            )
        return optax.chain(
            optax.GradientTransformation(average.init, record),
            roles.partition(self.layout, rules, vector="vector", matrix="matrix"),
            *roles.scale_outer(self.layout, self.outer_rate_factor),
            optax.add_decayed_weights(self.weight_decay, roles.decayed(self.layout)),
            optax.scale_by_learning_rate(rate),
        )

    def eval_params(self, rule_state: optax.OptState, params: Tree) -> Tree:
        return optax.ema(self.average_decay).update(params, rule_state[0])[0]

"""A small MLP that is applied to every entry of a tensor."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from metaopt._cpu import entrywise
from metaopt._util.errors import MetaoptError
from metaopt._util.trees import Tree
from metaopt.learned import networks


@dataclasses.dataclass(frozen=True)
class EntrywiseMLP:
    """A ReLU MLP from each entry's features to its step, in little memory.

    Each feature is first divided by its RMS over the tensor. A large tensor may be cut into blocks,
    so `features` and `head` get their arrays as an argument, `entries`, and must work entry by
    entry. `entries` is any tree whose first array has the tensor's shape, and whose others end in
    axes that broadcast to it.

    Args:
        features: A function from `entries` to a list of arrays that broadcast to the tensor. An
            array with one axis more than the tensor holds several features, on its first axis.
        head: A function from the list of the network's outputs, and `entries`, to the step.
        eps: The number that is added to each feature's mean square.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from metaopt.learned import EntrywiseMLP
        >>> mlp = EntrywiseMLP(lambda g: [g, jnp.sign(g)], lambda outputs, g: 0.01 * outputs[0])
        >>> grad = jnp.ones((5, 3))
        >>> theta = mlp.init(jax.random.key(0), grad, sizes=[4, 1])
        >>> jax.jit(mlp.apply)(theta, grad).shape
        (5, 3)

    References:
        Metz et al., Understanding and correcting pathologies in the training of learned
        optimizers, 2019.
    """

    features: entrywise.Features
    head: entrywise.Head
    eps: float = 1e-5

    def init(
        self, key: jax.Array, entries: Tree, sizes: Sequence[int], shared: jax.Array | None = None
    ) -> Tree:
        """Returns haiku's parameters for layers of `sizes`, given examples of `apply`'s inputs."""
        if len(sizes) < 2:
            raise MetaoptError(f"sizes must list a hidden layer and the outputs; got {sizes}.")
        width = sum(map(len, jax.eval_shape(self._channels, entries)))
        return networks.init_mlp(key, [width + (0 if shared is None else len(shared)), *sizes])

    def apply(self, params: Tree, entries: Tree, shared: jax.Array | None = None) -> jax.Array:
        """Returns the step. `shared` is a vector of unscaled inputs that all entries share."""
        return self.apply_layers(networks.mlp_layers(params), entries, shared)[0]

    def apply_layers(
        self, layers: entrywise.Layers, entries: Tree, shared: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the step and the last hidden layer's mean, given weights and biases."""
        if shared is not None:
            (weights, bias), count = layers[0], len(shared)
            layers = [(weights[:-count], bias + shared @ weights[-count:]), *layers[1:]]
        with jax.numpy_rank_promotion("allow"):  # `entries` broadcast to the tensor by contract
            return entrywise.apply_mlp(layers, entries, self._channels, self.head, self.eps)

    def _channels(self, entries: Tree) -> list[jax.Array]:
        rank = jax.tree.leaves(entries)[0].ndim
        return [jnp.array(x, copy=False, ndmin=rank + 1) for x in self.features(entries)]

"""A tensor as a rule sees it, whichever way it is stored."""

import dataclasses
import math
from typing import Literal

import chex
import jax
import jax.numpy as jnp
import numpy as np

Shape = tuple[int, ...]
Role = Literal["vector", "matrix", "convolution", "embedding", "head"]
Source = Literal["declared", "inferred", "rank"]

AXIS_LETTERS = "swio"
"""The letters for stack, window, inputs and outputs, in the order of a canonical tensor's axes."""


@dataclasses.dataclass(frozen=True)
class View:
    """One tensor as a rule sees it: a stack of vectors, matrices or convolution kernels.

    Args:
        path: The tensor's place in the tree, such as `mlp/linear_0/w`.
        role: What the tensor is: `vector`, `matrix`, `convolution`, `embedding` or `head`.
        shape: The shape in which the tensor is stored.
        axes: A letter for each stored axis: `s` stack, `w` window, `i` inputs, `o` outputs.
        source: How the reading was decided: `declared`, `inferred` from names and shapes, or by
            the `rank` alone.

    Examples:
        >>> import numpy as np
        >>> from metaopt.layout import Layout, read
        >>> kernel = np.zeros((16, 8, 3, 3))
        >>> (view,) = read(Layout(outputs_first=True), {"conv": kernel})
        >>> view.to_canonical(kernel).shape, view.to_matrices(kernel).shape
        ((1, 3, 3, 8, 16), (1, 72, 16))
    """

    path: str
    role: Role
    shape: Shape
    axes: str
    source: Source

    def _lengths(self, letters: str) -> list[int]:
        return [n for n, letter in zip(self.shape, self.axes, strict=True) if letter in letters]

    @property
    def recognised(self) -> bool:
        """Whether a declaration or a naming convention decided the reading, not the rank alone."""
        return self.source != "rank"

    @property
    def stack(self) -> int:
        """The number of members: the separate layers or experts that the tensor holds."""
        return math.prod(self._lengths("s"))

    @property
    def inputs(self) -> int:
        """The fan-in of a member, window included. It is 1 for a vector."""
        return math.prod(self._lengths("wi"))

    @property
    def outputs(self) -> int:
        """The fan-out of a member, or the length of a vector."""
        return math.prod(self._lengths("o"))

    @property
    def canonical_shape(self) -> Shape:
        """The shape of a member: (n,), (inputs, outputs) or (*window, in, out channels)."""
        if self.role == "vector":
            return (self.outputs,)
        return (*self._lengths("w"), math.prod(self._lengths("i")), self.outputs)

    @property
    def _order(self) -> list[int]:
        return sorted(range(len(self.axes)), key=lambda n: AXIS_LETTERS.index(self.axes[n]))

    def to_canonical(self, tensor: jax.Array) -> jax.Array:
        """Rearranges the stored tensor as (stack, *canonical_shape)."""
        chex.assert_shape(tensor, self.shape)
        return jnp.transpose(tensor, self._order).reshape(self.stack, *self.canonical_shape)

    def from_canonical(self, members: jax.Array) -> jax.Array:
        """Inverts `to_canonical`."""
        chex.assert_shape(members, (self.stack, *self.canonical_shape))
        ordered = members.reshape([self.shape[axis] for axis in self._order])
        return jnp.transpose(ordered, np.argsort(self._order).tolist())

    def to_matrices(self, tensor: jax.Array) -> jax.Array:
        """Rearranges the stored tensor as (stack, inputs, outputs)."""
        return self.to_canonical(tensor).reshape(self.stack, self.inputs, self.outputs)

    def from_matrices(self, matrices: jax.Array) -> jax.Array:
        """Inverts `to_matrices`."""
        chex.assert_shape(matrices, (self.stack, self.inputs, self.outputs))
        return self.from_canonical(matrices.reshape(self.stack, *self.canonical_shape))

"""Splits an Equinox or NNX module into parameters and the rest, and puts it together again.

Neither library is imported here: if the user's model is one of theirs, it has been already.
"""

import sys
from collections.abc import Callable
from typing import Any

import jax

from metaopt._util.errors import MetaoptError
from metaopt._util.trees import Tree


class Plain:
    """A model that is a tree of parameters and nothing else."""

    library = ""

    def split(self, model: Any) -> tuple[Tree, Tree]:
        """Returns the parameters, and the other arrays, such as counters and batch statistics."""
        return model, None

    def merge(self, params: Tree, others: Tree, training: bool) -> Any:
        """Returns the model that `split` took apart, in training or evaluation mode."""
        return params


class _Equinox(Plain):
    library = "Equinox"

    def __init__(self, model: Any) -> None:
        self._eqx = eqx = sys.modules["equinox"]
        self._static = eqx.filter(model, eqx.is_array, inverse=True)
        self._structure = jax.tree.structure(model, is_leaf=lambda leaf: leaf is None)

    def split(self, model: Any) -> tuple[Tree, Tree]:
        # The first model's structure is used, since a static field may hold a new lambda each time.
        leaves = jax.tree.leaves(model, is_leaf=lambda leaf: leaf is None)
        arrays = self._eqx.filter(jax.tree.unflatten(self._structure, leaves), self._eqx.is_array)
        params, others = self._eqx.partition(arrays, self._eqx.is_inexact_array)
        return params, others if jax.tree.leaves(others) else None

    def merge(self, params: Tree, others: Tree, training: bool) -> Any:
        parts = [part for part in (params, others, self._static) if part is not None]
        model = self._eqx.combine(*parts)
        return model if training else self._eqx.nn.inference_mode(model)


class _NNX(Plain):
    library = "NNX"

    def __init__(self, model: Any) -> None:
        self._nnx = sys.modules["flax.nnx"]
        self._graph = self._nnx.graphdef(model)

    def split(self, model: Any) -> tuple[Tree, Tree]:
        return self._nnx.state(model, self._nnx.Param, ...)

    def merge(self, params: Tree, others: Tree, training: bool) -> Any:
        # The model gets new variables, which it may change in this trace.
        model = self._nnx.merge(self._graph, *jax.tree.map(lambda leaf: leaf, (params, others)))
        if not training:
            model.eval()
        return model


def _is_module(node: Any, library: str) -> bool:
    return isinstance(node, getattr(sys.modules.get(library), "Module", ()))


def splitter(init: Callable[[jax.Array], Any], has_state: bool) -> Plain:
    """Returns the way to take apart what `init` makes. It traces `init` and computes nothing."""
    if not callable(init) or _is_module(init, "equinox") or _is_module(init, "flax.nnx"):
        raise MetaoptError(
            f"init must be a function of a key, as in init=lambda key: Model(key); got a "
            f"{type(init).__name__}."
        )
    found = [Plain()]

    def look(key: jax.Array) -> None:
        model = init(key)[0] if has_state else init(key)
        nodes = jax.tree.leaves(model, is_leaf=lambda node: _is_module(node, "equinox"))
        if _is_module(model, "torch.nn"):
            raise MetaoptError("A task's model runs in JAX, and init gave a PyTorch module.")
        if _is_module(model, "flax.nnx"):
            found.append(_NNX(model))
        elif any(_is_module(node, "equinox") for node in nodes):
            found.append(_Equinox(model))

    jax.eval_shape(look, jax.eval_shape(jax.random.key, 0))
    return found[-1]

"""Work that a CPU skips, and that an accelerator does and discards.

On a GPU a branch waits for the host, and under `vmap` both of its sides run anyway.
"""

from collections.abc import Callable

import jax

from metaopt._cpu import route
from metaopt._util import trees
from metaopt._util.trees import Tree


def unless(flag: jax.Array, change: Callable[[Tree], Tree], value: Tree) -> Tree:
    """Returns `change(value) if flag else value`."""
    return route.choose(
        plain=lambda: trees.select(flag, change(value), value),
        shortcut=lambda: jax.lax.cond(flag, change, lambda same: same, value),
    )

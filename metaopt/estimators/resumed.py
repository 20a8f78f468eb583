"""Episodes that go on from a stored state, so that the late part of a long one comes cheap."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from metaopt._util import trees
from metaopt._util.errors import check_decay
from metaopt._util.packed import Packed
from metaopt._util.trees import Tree
from metaopt.estimators.base import Estimate, Unroll
from metaopt.estimators.evolution import NRES, Pair


class StoringPair(NamedTuple):
    """A particle: a pair, and a state that one of its runs passed through."""

    pair: Pair
    """The two runs."""
    stored: Packed
    """The state from which a later episode may resume."""
    has_stored: jax.Array
    """Whether `stored` holds a state yet."""
    windows: jax.Array
    """The number of windows in this episode so far."""


@dataclasses.dataclass(frozen=True)
class ResumedES(NRES):
    """`NRES`, in which a `share` of the episodes start from a random point of the one before.

    Both sides start from that state, with new noise. So those episodes ignore what theta did before
    it, which is a bias. After ELO's resume buffer (https://arxiv.org/abs/2607.06772).
    """

    share: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_decay("share", self.share)

    def init(self, unroll: Unroll, theta: Tree, key: jax.Array) -> Tree:
        pair = super().init(unroll, theta, key)
        return StoringPair(pair, _first_side(pair), jnp.bool(False), jnp.int32(0))

    def step(
        self, unroll: Unroll, theta: Tree, particle: Tree, key: jax.Array
    ) -> tuple[Tree, Estimate]:
        key, choice_key = jax.random.split(key)
        to_resume, to_store = jax.random.uniform(choice_key, (2,))
        resumes = particle.has_stored & (to_resume < self.share)

        def init(theta: Tree, key: jax.Array) -> Tree:
            fresh = jax.tree.map(jnp.asarray, unroll.init(theta, key))
            return trees.select(resumes, particle.stored.unpack(fresh), fresh)

        pair, estimate = super().step(unroll._replace(init=init), theta, particle.pair, key)
        windows = jnp.where(particle.pair.clock.restart, 1, particle.windows + 1)
        # Reservoir sampling: each window's end is as likely to be the one that stays.
        stores = jnp.logical_not(estimate.episodes) & (to_store * windows < 1)
        stored = trees.select(stores, _first_side(pair), particle.stored)
        return StoringPair(pair, stored, particle.has_stored | stores, windows), estimate


def _first_side(pair: Pair) -> Packed:
    return jax.tree.map(lambda sides: sides[0], pair.sides)

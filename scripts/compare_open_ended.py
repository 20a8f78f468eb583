"""Benchmarks the shipped optimizer with nothing stated, not even `num_steps`.

    python scripts/compare_open_ended.py baselines/real_test_2.toml runs/open_ended

It reads each run after a quarter, a half and all of its steps, and prints the speed-up over Muon
with its rate and schedule tuned for that length. Task names after the folder replace the suite.
"""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import optax

import metaopt
from metaopt import base
from metaopt._util.trees import Tree
from metaopt.benchmark.scoring import Speedup

SHARES = 0.25, 0.5, 1.0
SHIPPED = metaopt.pretrained()


@dataclasses.dataclass(frozen=True)
class Stopped(base.Optimizer):
    """The shipped optimizer, which is never told the length, and is frozen after a share of it."""

    share: float
    needs_num_steps = averages_params = True

    @property
    def name(self) -> str:
        return f"read at {self.share:g}"

    def rule(self, num_steps: base.Scalar) -> optax.GradientTransformation:
        inner = SHIPPED.as_optax(facts=metaopt.tasks.Facts())

        def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
            count, before = state
            moved = inner.update(grads, before, params)
            frozen = jax.tree.map(jnp.zeros_like, moved[0]), before
            is_running = count < self.share * num_steps
            steps, after = jax.tree.map(lambda *xs: jnp.where(is_running, *xs), moved, frozen)
            return steps, (count + 1, after)

        return optax.GradientTransformation(lambda w: (jnp.int32(0), inner.init(w)), update)

    def eval_params(self, rule_state: Tree, params: Tree) -> Tree:
        return SHIPPED.with_defaults(self.layout).eval_params(rule_state[1], params)


def speedups(settings: str, out: str, *tasks: str) -> dict[float, dict[str, Speedup]]:
    """Returns, for each share, the speed-up on each task and then their geometric mean."""
    entrants = [Stopped(share) for share in SHARES]
    results = metaopt.benchmark.run(
        settings,
        optimizers=entrants,
        untuned=[],
        untuned_from=None,
        max_budget=8,
        out=out,
        tasks=tasks or metaopt.benchmark.Settings.read(settings).tasks,
    )
    columns = {}
    for one in entrants:
        standing = results.standing(one.name)
        found = standing.by_task | {"mean": Speedup(standing.speedup, standing.bound)}
        columns[one.share] = {
            row: Speedup(x.value / one.share, x.bound) for row, x in found.items()
        }
    return columns


if __name__ == "__main__":
    metaopt.devices.configure()
    columns = speedups(*sys.argv[1:]).values()
    print("task", *SHARES, sep=" | ")
    for name in next(iter(columns)):
        print(name, *(column[name] for column in columns), sep=" | ")

"""What an optimizer has learned: where its weights came from, and how far it moves each tensor."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt import benchmark
from metaopt._config import specs
from metaopt._run.inner import start, step_keys, train_step
from metaopt._util import files, ownership, page, trees
from metaopt._util.errors import MetaoptError, check_count
from metaopt._util.page import Section
from metaopt._util.trees import Tree
from metaopt.base import Optimizer, OptState
from metaopt.learned import resolve
from metaopt.outer_train.history import Verdict
from metaopt.tasks import TaskFamily, describe
from metaopt.tasks.resolve import families_of

FILE_NAME = "inspection.html"
_DEFAULT_STEPS = 200
_MOST_STEPS = 10**6
_MOST_PANELS = 47
_PARTS = ("first", "middle", "last")


class Trace(NamedTuple):
    """One training run. Each array has an entry for each step."""

    losses: np.ndarray
    """The training losses."""
    step_sizes: dict[str, np.ndarray]
    """The RMS of each tensor's change, by its path."""


@dataclasses.dataclass(frozen=True)
class Inspection:
    """What `inspect` returns. Its `str` is what `metaopt inspect` prints.

    Examples:
        >>> from metaopt import outer_train
        >>> found = outer_train.inspect("pretrained")  # doctest: +SKIP
        >>> found.learned.step_sizes.keys() == found.baseline.step_sizes.keys()  # doctest: +SKIP
        True
    """

    provenance: dict[str, str]
    """The architecture, and how its weights were made."""
    task: str
    """A line on the task."""
    learned: Trace
    """The `losses` and each tensor's `step_sizes` (the RMS of its change), step by step."""
    baseline: Trace
    """The baseline's run, from the same first weights and batches."""
    baseline_name: str
    """The baseline's name, with its tuned values."""

    def table(self) -> list[list[str]]:
        """Lists each tensor's mean step size in each third of the run."""
        rows = [["tensor", *(f"{part} third" for part in _PARTS)]]
        for path, own in self.learned.step_sizes.items():
            other = self.baseline.step_sizes[path]
            thirds = zip(*(np.array_split(x, len(_PARTS)) for x in (own, other)), strict=True)
            rows.append([path, *(f"{a.mean():.1e} / {b.mean():.1e}" for a, b in thirds)])
        return rows

    @property
    def caption(self) -> str:
        return (
            f"The RMS of a step, learned / baseline, over {len(self.learned.losses):,} steps. The "
            f"baseline is {self.baseline_name}."
        )

    def __str__(self) -> str:
        provenance = page.plain_table(list(map(list, self.provenance.items())))
        return "\n\n".join(
            [provenance, f"{self.task}\n{self.caption}", page.plain_table(self.table())]
        )


def inspect(
    weights: files.PathLike,
    task: files.PathLike | TaskFamily = "digits_mlp",
    *,
    baseline: str | Optimizer = "adamw",
    steps: int | None = None,
    out: files.PathLike = "runs/inspect",
) -> Inspection:
    """Trains one model with a learned optimizer and with a baseline, and compares their steps.

    Args:
        weights: A weight file, a run's folder or `pretrained`, as a SPEC.
        task: One task, or its SPEC.
        baseline: An optimizer, or its SPEC. Its rate is tuned first, unless the SPEC gives one.
        steps: The length of the run. Default: the task's own, else 200.
        out: The folder for `inspection.html`, and for the baseline's tuning.

    Examples:
        >>> from metaopt import outer_train
        >>> print(outer_train.inspect("pretrained", "wine_mlp"))  # doctest: +SKIP
    """
    stored = resolve.stored_weights(specs.parse(str(weights)))
    family, *others = families_of([task])
    if others:
        raise MetaoptError(f"{task} is {len(others) + 1} tasks. Name one, such as {family.name}.")
    steps = (family.num_steps or _DEFAULT_STEPS) if steps is None else steps
    check_count("steps (--steps)", steps, _MOST_STEPS)
    if steps < len(_PARTS):
        raise MetaoptError(f"steps (--steps) must be {len(_PARTS)} or more; got {steps}.")
    with ownership.claim(out, "inspect", [FILE_NAME], _recognise) as folder:
        other, size = _tuned(baseline, family, steps, folder.path), trees.size(stored.theta)
        found = Inspection(
            {"architecture": f"{stored.architecture.name}, {size:,} meta-parameters"}
            | _in_words(stored.provenance),
            describe(family),
            _trace(stored.optimizer(), family, steps),
            _trace(other, family, steps),
            other.name,
        )
        folder.write(FILE_NAME, _render(str(weights), found))
    return found


def _recognise(folder: Path) -> list[str]:
    file = folder / FILE_NAME
    return [FILE_NAME] if file.is_file() and b"<title>Inspection: " in file.read_bytes() else []


def _tuned(source: str | Optimizer, family: TaskFamily, steps: int, folder: Path) -> Optimizer:
    named = resolve.optimizer(source)
    if named.name is None:
        return named.build()
    results = benchmark.run(
        out=folder / "tuning",
        optimizers=source,
        references=source,
        tasks=[family],
        steps=steps,
        search="grid",
        max_budget=1,
        progress=False,
    )
    return results.optimizer(named.label, task=family.name)


def _trace(optimizer: Optimizer, family: TaskFamily, steps: int) -> Trace:
    task = family.representative()
    init_key, run_key = jax.random.split(jax.random.key(0))

    def run(data: Tree) -> Trace:
        def step(state: OptState, key: jax.Array) -> tuple[OptState, Trace]:
            moved, loss = train_step(task, optimizer, state, data, step_keys(key))
            changes = trees.by_path(jax.tree.map(jnp.subtract, moved.params, state.params))
            sizes = {k: jnp.sqrt(jnp.mean(jnp.float32(abs(x)) ** 2)) for k, x in changes.items()}
            return moved, Trace(jnp.float32(loss), sizes)  # type: ignore[arg-type]

        first = start(task, optimizer, task.init(init_key), steps)
        return jax.lax.scan(step, first, jax.random.split(run_key, steps))[1]

    return jax.device_get(jax.jit(run)(family.data))


def _in_words(provenance: dict[str, Any]) -> dict[str, str]:
    def text(value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{key}={text(inner)}" for key, inner in value.items())
        return value if isinstance(value, str) else json.dumps(value)

    words = {key: text(value) for key, value in provenance.items() if value is not None}
    if isinstance(stored := provenance.get("verdict"), dict) and "last_step" in stored:
        verdict = Verdict(**stored)
        words["verdict"] = f"{verdict.headline}. {verdict.summary}"
    return words


def _render(title: str, found: Inspection) -> str:
    paths = list(found.learned.step_sizes)
    shown = paths[:: -(-len(paths) // _MOST_PANELS)]
    figure = page.panels(len(shown) + 1, 3, 2.2)
    runs = ("learned", found.learned, page.BLUE), ("baseline", found.baseline, page.ORANGE)
    for label, trace, colour in runs:
        curves = {"training loss": trace.losses} | {name: trace.step_sizes[name] for name in shown}
        for axes, (name, curve) in zip(figure.axes, curves.items(), strict=True):
            axes.plot(np.arange(1, len(curve) + 1), curve, color=colour, label=label, linewidth=1)
            axes.set_title(name, fontsize=10)
            axes.set_xlabel("step")
    for axes in figure.axes:
        if axes.dataLim.ymin >= 0 and axes.dataLim.ymax > 0:
            axes.set_yscale("log", nonpositive="mask")
    figure.axes[0].legend(frameon=False)
    provenance = [["key", "value"], *map(list, found.provenance.items())]
    sections = [
        Section("Step sizes", (found.task, found.caption), figure, found.table()),
        Section("Provenance", table=provenance),
    ]
    return page.render(f"Inspection: {title}", sections)

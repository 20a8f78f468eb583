"""Rewrites docs/leaderboard.md and the README's table from the results in baselines/."""

import re
from pathlib import Path

from metaopt.benchmark import Results, records
from metaopt.benchmark.report import plots, tables
from metaopt.benchmark.report.markup import Table, markdown
from metaopt.learned import versions

ROOT = Path(__file__).parent.parent
README_TABLE = re.compile(r"(?<=<!-- leaderboard -->\n).*?(?=\n<!-- /leaderboard -->)", re.DOTALL)
SUITES = {"real_test_2": "real_test@2", "real_valid_2": "real_valid@2", "ladder": "ladder"}

INTRODUCTION = """\
# Leaderboards

`scripts/write_leaderboard.py` writes this page from the results in [`baselines/`](../baselines).
[Benchmark my optimizer](benchmarking.md#reading-the-result) explains the columns, and
[Real tasks](real_tasks.md) describes the tasks. A loss ratio below 1 beats tuned Muon, and so does
a speed-up above 1. "Compute with tuning" is the time of all trials and one final run, over
Muon's. The row "its loops alone" is version 3 without hints, with its network's outputs at zero.
With "learned constants", those outputs are constants that had as much meta-training as the network.
The untuned rivals' settings were chosen on `real_valid@2`, with a hidden layer declared as the head
in four of its tasks."""

CHECKS = {
    "large_fine_tuning": "Published models",
    "held_out": "Small tasks, by training loss",
    "left_out": "A kind of training that was left out",
}

SHORT_RUNS = """\
## More rivals on short supervised runs

`baselines/real_valid` and `baselines/real_test` hold the suites `real_valid@1` and `real_test@1`,
with more hand-designed rivals and Celo2. `metaopt report` shows them. Their baselines had a weaker
search than the default: it did not rerun its best trials, kept momentum at 0.5 or more, and fixed
SOAP's and KL-Shampoo's second-moment decay away from their authors' values. Schedule-free AdamW's
batch statistics were not refreshed. `mnist_convnet`, `fashion_low_rank` and `ames_mlp` declared a
hidden layer as their head. Both suites were seen while version 2 was designed.

`celo2` has its authors' weights, from [PyLO](https://github.com/Belilovsky-Lab/pylo) (branch
`celo2`, commit faf6fcb), transposed to the Flax layout. Its rate, its decay and its rate on
vectors were tuned."""


def read(name: str) -> Results:
    return Results.read(ROOT / "baselines" / name / records.FILE_NAME)


def shipped(results: Results) -> str:
    """Names the newest version of the shipped optimizer that the results hold."""
    names = (f"pretrained@{version}" for version in sorted(versions.FILES, reverse=True))
    return next(name for name in names if name in results.optimizers)


def summary(results: Results, names: list[str]) -> Table:
    """Makes a table with a row for each of these optimizers."""
    ranking = tables.ranking(results, results.record.references[0])
    compute = {row[0]: row[-1] for row in tables.compute(results).rows}
    rows = []
    for row in (dict(zip(ranking.header, row, strict=True)) for row in ranking.rows):
        if (name := row["optimizer"]) in names:
            speed = row["in steps"], row["IQM (95% CI)"], row["in time"]
            gap = tables.gap_text(results.standing(name).gap)
            rows.append([name, row["trials"], *speed, gap, compute[name]])
    header = ["optimizer", "trials", "speed-up in steps", "IQM (95% CI)", "in time"]
    header += ["loss ratio (95% CI)", "compute with tuning"]
    title = f"Against tuned Muon, as geometric means over {len(results.tasks())} tasks"
    return Table(title, header, rows)


def by_task(results: Results) -> Table:
    """Makes a table with a row for each task."""
    ours, rows = shipped(results), []
    shown = [name for name in results.optimizers if name.startswith("pretrained")]
    shown += [name for name in ("adamw", "soap") if name in results.optimizers]
    for task in results.tasks():
        speedup = results.standing(ours).by_task[task.name]
        gaps = (results.standing(name).gap_by_task[task.name] for name in shown)
        muon = tables.final(results.cell("muon", task.name), task.curve)
        ratios = [tables.gap_text(gap).partition(" ")[0] for gap in gaps]
        rows.append([task.name, f"{task.steps:,}", muon, *ratios, str(speedup)])
    header = ["task", "steps", "Muon's score", *shown, f"speed-up of {ours}"]
    note = " ".join(tables.on_the_reference(results, "muon"))
    return Table("Each task's validation score, as a ratio to Muon's", header, rows, note)


def by_rung(results: Results) -> Table:
    """Makes a table with a row for each place on each axis of the ladder."""
    shown = [standing for standing in results.ranking() if standing.optimizer != "muon"]
    rows = []
    for axis, tasks in plots.scale_axes(results).items():
        for task in tasks:
            muon = tables.final(results.cell("muon", task.name), task.curve)
            speedups = (str(standing.by_task[task.name]) for standing in shown)
            rows.append([f"{axis} {task.scale_axes[axis]:,g}", muon, *speedups])
    header = ["rung", "Muon's score", *(standing.optimizer for standing in shown)]
    note = " ".join(tables.on_the_reference(results, "muon"))
    return Table("The speed-up in steps over Muon, along each axis", header, rows, note)


def section(results: Results, folder: str) -> list[str]:
    """Writes the tables of one suite, and says how to get its full report."""
    record = results.record
    machine = "{devices} x {kind} with JAX {jax}".format(**record.hardware, **record.versions)
    return [
        markdown(summary(results, results.optimizers)),
        markdown(by_rung(results) if plots.scale_axes(results) else by_task(results)),
        f"Each figure rests on {record.settings.seeds} fresh seeds, on {machine}.\n"
        "The full report has every optimizer, interval, curve and chosen setting:",
        f"```console\n$ metaopt report baselines/{folder} --out runs/{folder}\n```",
    ]


def check(folder: str) -> list[str]:
    """Writes the ratios of a smaller benchmark."""
    results = read(folder)
    return [
        markdown(tables.gaps(results)),
        f"Each figure rests on {results.settings.seeds} fresh seeds. "
        f"[`{folder}.toml`](../baselines/{folder}.toml) has the settings.",
    ]


def page() -> str:
    """Returns the text of docs/leaderboard.md."""
    parts = [INTRODUCTION]
    for name, suite in SUITES.items():
        results = read(name)
        parts += [f"## {suite}", *section(results, name)]
        budget = results.record.settings.max_budget
        parts.append(
            f"Muon ran at 1/{budget} to {budget} times each task's steps, so speed-ups beyond that "
            "are bounds.\nA ratio of returns, as in reinforcement learning, is better above 1."
        )
        cells = [c for c in results.record.cells if c.outcome and c.outcome.on_edge]
        if edges := ", ".join(f"{cell.optimizer} on {cell.task}" for cell in cells):
            parts.append(f"These winners have a setting at the edge of its range: {edges}.")
    for name, title in CHECKS.items():
        parts += [f"## {title}", *check(name)]
    return "\n\n".join([*parts, SHORT_RUNS]) + "\n"


def readme_table() -> str:
    """Returns what stands between the README's two leaderboard comments."""
    results = read("real_test_2")
    names = [name for name in results.optimizers if name.startswith("pretrained")]
    names += ["soap", "muon", "adamw", *results.record.untuned]
    return markdown(summary(results, names))


def main() -> None:
    (ROOT / "docs/leaderboard.md").write_text(page(), "utf-8")
    readme = ROOT / "README.md"
    readme.write_text(
        README_TABLE.sub(lambda _: readme_table(), readme.read_text("utf-8")), "utf-8"
    )


if __name__ == "__main__":
    main()

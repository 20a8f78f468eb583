"""Rewrites docs/leaderboard.md and its plot from the results in baselines/."""

from pathlib import Path

from metaopt.benchmark import Results
from metaopt.benchmark.report import tables
from metaopt.benchmark.report.plots import Plots
from metaopt.benchmark.results import merge

ROOT = Path(__file__).parent.parent


def markdown(table: tables.Table) -> str:
    rows = [table.header, ["---"] * len(table.header), *table.rows]
    return f"**{table.title}**\n\n" + "\n".join(f"| {' | '.join(row)} |" for row in rows)


def by_task(results: Results, optimizer: str) -> tables.Table:
    references = results.record.references
    standings = [results.standing(optimizer, reference) for reference in references]
    rows = []
    for task in results.tasks():
        row = [task.name, f"{task.parameters:,}", *(str(s.by_task[task.name]) for s in standings)]
        row.append(f"{standings[0].wall_clock[task.name]:.2f}")
        for split in ("train/loss", "valid/loss"):
            cells = (results.cell(name, task.name) for name in (optimizer, *references))
            row.append(" / ".join(tables.final(cell, split) for cell in cells))
        rows.append(row)
    order = " / ".join([optimizer, *references])
    header = ["task", "parameters", *(f"over {reference}" for reference in references)]
    header += [f"in time, over {references[0]}", "training loss", "validation loss"]
    return tables.Table(f"{optimizer} on each task (losses: {order})", header, rows)


def by_size(results: Results, optimizer: str) -> tables.Table:
    """Every variant of every task, against the first reference."""
    reference, rows = results.record.references[0], []
    for task in results.record.tasks:
        cells = [results.cell(name, task.name) for name in (optimizer, reference)]
        row = [task.name, f"{task.parameters:,}", f"{task.steps:,}"]
        if tables.has_speedups(results):
            row.append(str(results.standing(optimizer, variant=task.variant).by_task[task.name]))
        row.append(tables.score_ratio(results, optimizer, reference, [task]))
        row.append(" / ".join(f"{1e3 * c.timing.step_seconds:.3g}" for c in cells if c.timing))
        for split in ("train/loss", "valid/loss"):
            row.append(" / ".join(tables.final(cell, split) for cell in cells))
        rows.append(row)
    header = ["task", "parameters", "steps"]
    header += [f"over {reference}"] if tables.has_speedups(results) else []
    header += [f"{tables.score_label(results)} ratio", "ms a step"]
    header += ["training loss", "validation loss"]
    return tables.Table(
        f"{optimizer} on each task (pairs: {optimizer} / {reference})", header, rows
    )


def read(name: str) -> Results:
    return Results.read(ROOT / "baselines" / name)


def section(title: str, names: list[str], content: list[tables.Table]) -> str:
    record = read(names[0]).record
    commands = (f"$ metaopt benchmark baselines/{n}.toml --out baselines/{n}" for n in names)
    links = (f"[{n}](../baselines/{n}/results.csv)" for n in names)
    return "\n\n".join(
        [
            f"## {title}",
            "\n".join(["```console", *commands, "```"]),
            f"{record.hardware['devices']} x {record.hardware['kind']}, JAX "
            f"{record.versions['jax']}, Python {record.versions['python']}. "
            f"Results: {', '.join(links)}.",
            *map(markdown, content),
        ]
    )


held_out = merge([ROOT / "baselines/held_out", ROOT / "baselines/celo"])
page = [
    "# Leaderboards",
    "[Benchmarking](benchmarking.md#method) explains the columns. `metaopt report baselines/NAME` "
    "gives\nthe full report, and `scripts/write_leaderboard.py` rewrites this page.",
    "These figures were measured with version 0.1.0's scoring, which samples its evaluation "
    "batches.\nA new run scores each validation and test row once, so those losses will differ.\n"
    "That version also averaged schedule-free AdamW wrongly during its warm-up.",
    section(
        "Held-out tasks",
        ["held_out", "celo"],
        [*tables.rankings(held_out), by_task(held_out, "pretrained")],
    ),
    section("Other horizons", ["long"], [by_size(read("long"), "pretrained")]),
    "The reference ran at one budget only, so there is no speed-up. The ratio is `pretrained`'s "
    "final\ntraining loss over AdamW's: below 1, `pretrained` is ahead.",
    section("Eight times the width", ["wide"], [by_size(read("wide"), "pretrained")]),
    "`>2.00` means that AdamW was still behind after twice the steps, the most that it was given.",
    section("Every optimizer, on `quick`", ["zoo"], tables.rankings(read("zoo"))),
    "`pretrained` was meta-trained on two of the three `quick` tasks, so its row is no "
    "test\nof generalisation. The others run at their default betas, with only the rate tuned.",
]
(ROOT / "docs/leaderboard.md").write_text("\n\n".join(page) + "\n")
(ROOT / "docs/held_out.svg").write_text(Plots(held_out).ranking(held_out.record.references[0]))

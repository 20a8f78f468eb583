"""Rewrites docs/leaderboard.md and the README's table from the results in baselines/."""

from pathlib import Path

from metaopt.benchmark import Results
from metaopt.benchmark.report import comparisons, tables
from metaopt.benchmark.report.markup import markdown
from metaopt.benchmark.results import merge

ROOT = Path(__file__).parent.parent
SHIPPED = "pretrained@2", "pretrained@1"


def headline(results: Results) -> tables.Table:
    reference = results.record.references[0]
    compute = {row[0]: row[-1] for row in comparisons.compute(results).rows}
    ranking = tables.ranking(results, reference)
    speedups = {row[0]: dict(zip(ranking.header, row, strict=True)) for row in ranking.rows}
    rows = []
    for one in results.ranking():
        own, worst = speedups[one.optimizer], max(gap.ratio for gap in one.gap_by_task.values())
        low, high = map(tables.ratio_text, one.gap.interval)
        loss = f"{own['loss ratio']} ({low}-{high})", tables.ratio_text(worst)
        speed = own["in steps"], own["in time"]
        rows.append([one.optimizer, own["trials"], *loss, *speed, compute[one.optimizer]])
    header = ["optimizer", "trials", "validation loss (95% CI)", "on its worst task"]
    header += ["speed-up in steps", "in time", "compute, with tuning"]
    title = f"Against fully tuned Muon, as geometric means over {len(results.tasks())} tasks"
    return tables.Table(title, header, rows, ranking.note)


def losses(results: Results) -> tables.Table:
    """A row for each task."""
    table = tables.final_scores(results)
    header, *rows = map(list, zip(table.header, *table.rows, strict=True))
    return tables.Table(table.title, ["task", *header[1:]], rows)


def real(results: Results) -> list[tables.Table]:
    return [*tables.rankings(results), losses(results), *comparisons.summaries(results)]


def by_budget(*runs: Results) -> tables.Table:
    """The last run's optimizers on its task."""
    task, names = runs[-1].tasks()[0].name, runs[-1].optimizers
    rows = [
        [name, *(tables.final(run.cell(name, task), "valid/loss", spread=True) for run in runs)]
        for name in names
    ]
    header = ["optimizer", *(f"{run.settings.trials} trials" for run in runs)]
    return tables.Table(f"Final validation loss on {task}, over 3 fresh seeds", header, rows)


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
    results = Results.read(ROOT / "baselines" / name)
    for cell in results.record.cells:
        cell.reused_from = None  # the page says so once
    return results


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
valid, test = read("real_valid"), read("real_test")
page = [
    "# Leaderboards",
    "[Benchmarking](benchmarking.md#method) explains the columns, and [Real tasks](real_tasks.md) "
    "the suites.\n`metaopt report baselines/NAME` gives the full report, with every winner's "
    "settings.\n`scripts/write_leaderboard.py` rewrites this page.",
    "`celo2` has its authors' trained weights, as [PyLO](https://github.com/Belilovsky-Lab/pylo) "
    "distributes them\n(branch `celo2`, commit faf6fcb), transposed to the published Flax layout "
    "and [imported](learned.md#published-weights).\nIts rate, decay and AdamW's rate on vectors "
    "are tuned, on the same budget as the baselines.",
    "On the real tasks, each step is timed in turns with Muon's. That of `pretrained@2`, and "
    "AdamW's on `real_test`,\nwas timed on another EPYC than the rest: compare their ratios, and "
    "not their seconds.",
    section("Real tasks, for final figures", ["real_test"], real(test)),
    section("Real tasks, for choosing designs", ["real_valid"], real(valid)),
    "Of NorMuon, KL-Shampoo and SPlus, the one with the lowest loss here goes on to `real_test`.",
    section("What the network adds", ["ablation"], tables.rankings(read("ablation"))),
    "`constants` is the shipped rule with a meta-trained constant for each setting and role. It "
    "had 4.0M inner steps, in one\nrun, and the same constants serve every regime.",
    section("Is the budget enough?", ["double_budget"], [by_budget(valid, read("double_budget"))]),
    "Where a model overfits, 16 trials on one seed can leave more. Retuned for half or twice the "
    "steps,\nMuon does 1% to 2% better on `movielens_factors`, and 8% to 9% better on `ames_mlp`. "
    "The latter\nflatters every other optimizer's mean on `real_test` by about 1%.",
    section("Other horizons", ["long"], [by_size(read("long"), name) for name in SHIPPED]),
    "AdamW has only its rate tuned. It ran at one budget only, so there is no speed-up. The ratio "
    "is of\nfinal training losses: below 1, the shipped optimizer is ahead.",
    section("Eight times the width", ["wide"], [by_size(read("wide"), name) for name in SHIPPED]),
    "AdamW has only its rate tuned. `>2.00` means that it was still behind after twice the steps, "
    "the most that it was given.",
    section("Small tasks", ["held_out_2"], [by_size(read("held_out_2"), SHIPPED[0])]),
    "AdamW has only its rate tuned, by training loss.",
    "## Version 1, by training loss",
    "Below, **`pretrained` is version 1**, which the commands now need as `pretrained@1`. "
    "Baselines have only\ntheir rate tuned, which flatters it. metaopt 0.1.0 measured these. It "
    "sampled its evaluation batches, so a\nnew run's validation losses will differ. It also "
    "averaged schedule-free AdamW wrongly during its warm-up.",
    section(
        "Held-out tasks",
        ["held_out", "celo"],
        [*tables.rankings(held_out), by_task(held_out, "pretrained")],
    ),
    section("Every optimizer, on `quick`", ["zoo"], tables.rankings(read("zoo"))),
    "`pretrained` was meta-trained on two of the three `quick` tasks, so its row is no "
    "test\nof generalisation. The others run at their default betas, with only the rate tuned.",
]
(ROOT / "docs/leaderboard.md").write_text("\n\n".join(page) + "\n")
readme = ROOT / "README.md"
text, table = readme.read_text(), markdown(headline(test))
before, after = text.index("**Against fully tuned"), text.index("\n\nA loss below 1")
readme.write_text(text[:before] + table + text[after:])

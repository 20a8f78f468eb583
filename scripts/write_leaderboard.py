"""Rewrites docs/leaderboard.md and its plot from the results in baselines/."""

from pathlib import Path

from metaopt.benchmark import Results, tables
from metaopt.benchmark.plots import Plots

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


def section(name: str, title: str, *extra: tables.Table) -> str:
    results = Results.read(ROOT / "baselines" / name)
    record = results.record
    return "\n\n".join(
        [
            f"## {title}",
            f"```console\n$ metaopt benchmark baselines/{name}.toml --out baselines/{name}\n```",
            f"{record.hardware['devices']} x {record.hardware['kind']}, JAX "
            f"{record.versions['jax']}, Python {record.versions['python']}. "
            f"[Settings](../baselines/{name}.toml), [results](../baselines/{name}/results.csv).",
            *map(markdown, [*tables.rankings(results), *extra]),
        ]
    )


held_out = Results.read(ROOT / "baselines/held_out")
page = [
    "# Leaderboards",
    "[Benchmarking](benchmarking.md#method) explains the columns. `metaopt report baselines/NAME` "
    "gives\nthe full report, and `scripts/write_leaderboard.py` rewrites this page.",
    "These runs had `XLA_FLAGS=--xla_cpu_use_fusion_emitters=false`, which on JAX 0.10 compiles "
    "sooner\nand steps a little slower. Step times on this machine vary by about 30%.",
    section("held_out", "Held-out tasks", by_task(held_out, "pretrained")),
    section("zoo", "Every optimizer, on `quick`"),
    "The `quick` tasks are among those that `pretrained` was meta-trained on, so its row is no "
    "test\nof generalisation. The others run at their default betas, with only the rate tuned.",
]
(ROOT / "docs/leaderboard.md").write_text("\n\n".join(page) + "\n")
(ROOT / "docs/held_out.svg").write_text(Plots(held_out).ranking(held_out.record.references[0]))

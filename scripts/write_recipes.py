"""Rewrites the table and the figure of docs/recipes.md, from the committed curves and scores."""

from pathlib import Path

from metaopt._util import page
from metaopt.benchmark import Results
from metaopt.benchmark.report import tables
from metaopt.benchmark.report.markup import markdown
from metaopt.outer_train import report
from metaopt.outer_train.history import History

ROOT = Path(__file__).parent.parent
TITLE = "Each recipe on its training tasks, against fully tuned AdamW"


def table(histories: dict[str, History], benchmarks: list[Results]) -> tables.Table:
    rows = []
    for results in benchmarks:
        ranking = tables.ranking(results, "adamw")
        gaps = tables.gaps(results)
        by_row = {row[0]: dict(zip(gaps.header, row, strict=True)) for row in gaps.rows}
        for row in ranking.rows:
            name, own = row[0], dict(zip(ranking.header, row, strict=True))
            if name not in histories:
                continue
            verdict, last = histories[name].verdict, histories[name].evaluations[-1]
            assert verdict is not None
            rows.append(
                [
                    name,
                    f"{last.seconds / 60:.1f}",
                    f"{verdict.gain.mean:+.2f} ± {verdict.gain.high - verdict.gain.mean:.2f}",
                    f"{own['in steps']} ({own['95% CI']})",
                    by_row["geometric mean"][name],
                    by_row["on test data"][name],
                ]
            )
    header = ["recipe", "minutes", "gain over its start", "speed-up in steps"]
    return tables.Table(TITLE, [*header, "validation loss ratio", "test loss ratio"], rows)


def draw(histories: dict[str, History], path: Path) -> None:
    figure = page.panels(len(histories), 4, 2.0)
    for axes, (name, history) in zip(figure.axes, histories.items(), strict=True):
        report.plot_gains(axes, name, {point.step: point.gain for point in history.evaluations})
    figure.supylabel("gain over the start")
    figure.savefig(path, dpi=90, metadata={"Software": None})


def main() -> None:
    paths = sorted((ROOT / "outer_train/curves").glob("*.json"))
    histories = {path.stem: History.read(path) for path in paths}
    benchmarks = [Results.read(ROOT / "baselines" / name) for name in ("recipes", "mulo")]
    draw(histories, ROOT / "docs/recipes.png")
    manual = ROOT / "docs/recipes.md"
    text = manual.read_text()
    before, after = text.index(f"**{TITLE}"), text.index("\n\n![")
    manual.write_text(text[:before] + markdown(table(histories, benchmarks)) + text[after:])


if __name__ == "__main__":
    main()

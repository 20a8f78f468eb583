"""One HTML file that opens offline: headings, text, tables and figures."""

import base64
import io
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jinja2

from metaopt._util import files

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#666666"


class Section(NamedTuple):
    heading: str
    paragraphs: tuple[str, ...] = ()
    figure: "Figure | None" = None
    table: list[list[str]] | None = None
    """Its first row is the header."""


def panels(count: int, most_columns: int, height: float) -> "Figure":
    """A figure as wide as the page, with that many axes."""
    from matplotlib.figure import Figure  # slow to import

    columns = min(count, most_columns)
    rows = -(-count // columns)
    figure = Figure((10, height * rows), layout="constrained")
    for place in range(count):
        axes = figure.add_subplot(rows, columns, place + 1)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
        axes.title.set_parse_math(False)
    return figure


def write(path: Path, title: str, sections: list[Section]) -> None:
    source = Path(__file__).with_name("page.html.jinja").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True)
    files.write_atomically(path, template.render(title=title, sections=sections, embed=_embed))


def plain_table(rows: list[list[str]]) -> str:
    """For a terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _embed(figure: "Figure") -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()

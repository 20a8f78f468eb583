"""One HTML file that opens offline: headings, text, tables and figures."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2
import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# This is Okabe and Ito's palette, which colour-blind readers can tell apart, without its yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
BLUE, ORANGE, GREY = *COLOURS[:2], "#666666"


class Section(NamedTuple):
    """A part of a page. Its fields are shown in this order, and all text is escaped."""

    heading: str
    """The heading, which may be empty."""
    paragraphs: tuple[str, ...] = ()
    """The text under the heading."""
    figure: "Figure | None" = None
    """A figure, which is embedded as SVG."""
    table: list[list[str]] | None = None
    """The rows of a table, of which the first is the header."""
    note: str = ""
    """A remark in small type."""
    code: str = ""
    """Code to paste, which is folded away until the reader asks for it."""
    level: int = 2
    """The depth of the heading. The page's title is at level 1."""


def render(title: str, sections: Sequence[Section]) -> str:
    """Returns the page's HTML."""
    source = Path(__file__).with_name("page.html.jinja").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True)
    return template.render(title=title, sections=sections, embed=_embed)


def plain_table(rows: list[list[str]]) -> str:
    """Aligns the rows of a table for a terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def panels(count: int, most_columns: int, height: float) -> "Figure":
    """Makes a figure that is as wide as the page, with `count` axes."""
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


def logarithmic(axes: "Axes", which: str, base: int = 10) -> None:
    """Puts the axis "x" or "y" on a log scale that has a few round ticks, whatever its span."""
    from matplotlib import ticker

    choices = [ticker.LogLocator(base, numticks=8 if base == 2 or which == "y" else 5)]
    choices += [ticker.LogLocator(10, subs, numticks=99) for subs in ((1, 3), (1, 2, 5))]

    class RoundTicks(ticker.Locator):
        def __call__(self) -> Any:
            low, high = sorted(axis.get_view_interval())
            for choice in [*choices, ticker.MaxNLocator(5)]:
                ticks = np.asarray(choice.tick_values(low, high))
                if len(ticks := ticks[(ticks >= low) & (ticks <= high)]) >= 3:
                    break
            return ticks

    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_major_locator(RoundTicks())
    axis.set_major_formatter(lambda value, _: f"{value:g}".replace("e-0", "e-"))
    axis.set_minor_locator(ticker.NullLocator())


def _embed(figure: "Figure") -> str:
    import matplotlib

    with matplotlib.rc_context({"svg.hashsalt": "metaopt", "svg.fonttype": "none"}):
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()

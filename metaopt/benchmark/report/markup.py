"""Writes a table as Markdown, LaTeX or CSV. Whatever a name holds, it stays text."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# Every dialect of Markdown reads these backslashes and entities alike.
_MARKDOWN = str.maketrans({sign: f"\\{sign}" for sign in "\\|*`["} | {"&": "&amp;", "$": "&#36;"})
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {sign: f"${sign}$" for sign in "<>|"}
    | {sign: f"{{{sign}}}" for sign in "[*"}  # either would continue the `\\` before it
    | {"\\": r"\textbackslash{}", "~": r"$\sim$", "^": r"\^{}", "`": r"\`{}", "±": r"$\pm$"}
)


class Table(NamedTuple):
    """A table of text."""

    title: str
    """The caption."""
    header: list[str]
    """The name of each column."""
    rows: list[list[str]]
    """The rows under the header."""
    note: str = ""
    """A remark under the table."""


def printable(text: str) -> str:
    """Spells out line breaks and control characters, as in `\\n`."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def markdown(table: Table) -> str:
    """Writes the title in bold, then the table and its note."""

    def escaped(text: str) -> str:
        # An underscore within a word, a bound such as <0.5 and a lone tilde are plain text already.
        text = re.sub(r"(?<![^\W_])_|_(?![^\W_])", r"\\_", printable(text).translate(_MARKDOWN))
        text = re.sub(r"<(?!\d[^>]*$)", "&lt;", text)
        return text.replace("~", "&#126;") if text.count("~") > 1 else text

    header, *rows = ([*map(escaped, row)] for row in [table.header, *table.rows])
    rule = ["---", *["---:"] * (len(header) - 1)]
    lines = "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])
    return "\n\n".join(filter(None, [f"**{escaped(table.title)}**", lines, escaped(table.note)]))


def latex(table: Table) -> str:
    """Writes a table that needs the package `booktabs`."""

    def escaped(text: str) -> str:
        return re.sub("-(?=-)", "-{}", printable(text).translate(_LATEX))

    header, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in [table.header, *table.rows])
    caption = escaped(f"{table.title}. {table.note}".strip())
    return "\n".join(
        [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{caption}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}",
            r"\end{table}",
        ]
    )


def spreadsheet(rows: Sequence[Mapping[str, Any]]) -> str:
    """Writes CSV. Text that starts like a formula gets a leading apostrophe."""

    def escaped(value: Any) -> Any:
        is_formula = isinstance(value, str) and re.match(r"[\t\r]|\s*[-=+@]", value)
        return f"'{value}" if is_formula else value

    header, text = list(dict.fromkeys(key for row in rows for key in row)), io.StringIO()
    lines: list[list[Any]] = [header, *([row.get(key) for key in header] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(escaped, line) for line in lines)
    return text.getvalue()

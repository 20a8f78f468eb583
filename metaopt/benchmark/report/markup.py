"""A table as Markdown and as LaTeX."""

from metaopt.benchmark.report.tables import Table

_MARKDOWN = str.maketrans({sign: f"\\{sign}" for sign in "\\|*`[<$"} | {"\n": " "})
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {sign: f"${sign}$" for sign in "<>|"}
    | {"\\": r"\textbackslash{}", "~": r"$\sim$", "^": r"\^{}", "[": "{[}", "\n": " "}
)


def markdown(table: Table) -> str:
    def escaped(text: str) -> str:
        return text.translate(_MARKDOWN).replace("+/-", "±")

    header, *rows = ([*map(escaped, row)] for row in [table.header, *table.rows])
    rule = ["---", *["---:"] * (len(header) - 1)]
    lines = "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])
    return "\n\n".join(filter(None, [f"**{escaped(table.title)}**", lines, escaped(table.note)]))


def latex(table: Table) -> str:
    """It needs the package `booktabs`."""

    def escaped(text: str) -> str:
        return text.translate(_LATEX).replace("+/-", r"$\pm$")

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

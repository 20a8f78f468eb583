"""Runs docs/tutorial.md as a notebook, saves that, and renews the page's plots and output."""

import base64
import re
import tempfile
from pathlib import Path

import nbclient
import nbformat
from nbformat import NotebookNode, v4

PAGE = Path(__file__).parent.parent / "docs" / "tutorial.md"
_CODE = re.compile(r"^```python\n(.*?)\n```$", re.M | re.S)
_PRINTED = re.compile(r"^```text\n.*?^```\n", re.M | re.S)
_PLOT = re.compile(r"^!\[.*\]\((.*\.png)\)\n", re.M)


def notebook(page: str) -> NotebookNode:
    """The page's prose and code, without what the code prints and plots."""
    parts = _CODE.split(_PLOT.sub("", _PRINTED.sub("", page)))
    kinds = v4.new_markdown_cell, v4.new_code_cell
    cells = [kinds[i % 2](text.strip(), id=str(i)) for i, text in enumerate(parts) if text.strip()]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})


def _outputs(executed: NotebookNode) -> list[NotebookNode]:
    return [output for cell in executed.cells for output in cell.get("outputs", [])]


def with_outputs(page: str, executed: NotebookNode) -> str:
    """Each `text` block holds what one cell printed."""
    printed = (output.text for output in _outputs(executed) if output.get("name") == "stdout")
    return _PRINTED.sub(lambda _: f"```text\n{next(printed)}```\n", page)


def main() -> None:
    page = PAGE.read_text()
    with tempfile.TemporaryDirectory() as folder:
        executed = nbclient.execute(
            notebook(page), cwd=folder, record_timing=False, coalesce_streams=True
        )
    for cell in executed.cells:
        if cell.cell_type == "code":  # without progress, which goes to standard error
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    nbformat.write(executed, PAGE.with_suffix(".ipynb"))
    PAGE.write_text(with_outputs(page, executed))
    plots = [o.data["image/png"] for o in _outputs(executed) if "image/png" in o.get("data", {})]
    for name, plot in zip(_PLOT.findall(page), plots, strict=True):
        (PAGE.parent / name).write_bytes(base64.b64decode(plot))


if __name__ == "__main__":
    main()

"""Progress with an ETA, on standard error: a bar on a terminal, occasional lines in a log."""

import contextlib
import datetime
import os
import sys
import time
from collections.abc import Callable, Iterator

import rich.console
import rich.progress

from metaopt._util import processes

_SECONDS_BETWEEN_LINES = 15

Report = Callable[[float, str], None]


def _interrupt() -> None:
    raise KeyboardInterrupt


@contextlib.contextmanager
def track(
    title: str,
    total: int,
    done: int = 0,
    show: bool = True,
    on_closed: Callable[[], None] = _interrupt,
) -> Iterator[Report]:
    """Yields `report(done, note)`. It calls `on_closed` if the reader has gone, as `head` does."""
    console = rich.console.Console(stderr=True, quiet=not (show and processes.is_main_process()))
    bar = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TextColumn("{task.fields[status]}", markup=False),
        console=console,
        disable=not console.is_terminal,
        refresh_per_second=2,
    )
    line = bar.add_task(title, total=total, completed=done, status="")
    first: list[tuple[float, float]] = []
    printed = -float("inf")

    def report(done: float, note: str) -> None:
        nonlocal printed
        now = time.monotonic()
        if not first:
            first.append((now, done))
        since, done_then = first[0]
        status = f"{int(done)}/{total}"
        if done_then < done < total:
            left = round((total - done) * (now - since) / (done - done_then))
            status += f"  ETA {datetime.timedelta(seconds=left)}"
        bar.update(line, completed=done, status=f"{status}  {note}")
        is_due = now - printed > _SECONDS_BETWEEN_LINES or done >= total
        if is_due and not (console.is_terminal or console.quiet):
            printed = now
            try:
                print(f"{title} {status}  {note}", file=sys.stderr, flush=True)
            except BrokenPipeError:
                with open(os.devnull, "w") as nowhere:  # so that later messages do not fail too
                    os.dup2(nowhere.fileno(), sys.stderr.fileno())
                on_closed()

    with bar:
        yield report

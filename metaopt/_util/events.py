"""TensorBoard event files."""

import contextlib
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from metaopt._util.errors import MetaoptError


class EventLog:
    """Writes without tensorboardX's background thread, so what is written is in the file.

    Points that earlier runs logged from `purge_step` on are superseded.
    """

    def __init__(self, folder: Path, purge_step: int = 0) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        # Files are named by the second and read in order of name: the count settles both.
        count = len(list(folder.glob("events.out.tfevents.*")))
        self._writer = EventsWriter(str(folder / "events"), f".{count:06d}")
        self._write([Event(step=purge_step, session_log=SessionLog(status=SessionLog.START))])

    def scalars(self, step: int, values: Mapping[str, Any]) -> None:
        points = [Summary.Value(tag=tag, simple_value=float(x)) for tag, x in values.items()]
        self._write([Event(step=step, summary=Summary(value=points))])

    def hparams(self, settings: Mapping[str, Any], metrics: Mapping[str, float]) -> None:
        self._write(Event(summary=part) for part in summary.hparams(dict(settings), dict(metrics)))

    def _write(self, events: Iterable[Event]) -> None:
        try:
            for event in events:
                event.wall_time = time.time()
                self._writer.write_event(event)
            self._writer.flush()
        except OSError as error:
            raise MetaoptError(
                f"Cannot write events in {self._folder}: {error.strerror}."
            ) from error

    def close(self) -> None:
        with contextlib.suppress(OSError):  # `_write` has flushed everything, or said why not
            self._writer.close()

"""A process's two logs: its events as JSON lines, and whatever else it prints.

They are separate files so that a library's half-drawn progress bar can't break an event's line.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from truetune.signals.event import Event
from truetune.storage.location import Location
from truetune.storage.log_shipper import LogShipper


class EventLog:
    def __init__(self, folder: Location, name: str) -> None:
        local = folder if isinstance(folder, Path) else Path(tempfile.mkdtemp(prefix="truetune-logs-"))
        local.mkdir(parents=True, exist_ok=True)
        self._files = events, self._printed = [local / f"{name}.jsonl", local / f"{name}.log"]
        self._events = events.open("ab")
        self._shipper = None
        if not isinstance(folder, Path):
            self._printed.touch()
            self._shipper = LogShipper(self._files, folder)

    def capture_output(self) -> None:
        """Sends the process's stdout and stderr, from native code too, into the log."""
        with self._printed.open("ab") as file:
            for stream, descriptor in ((sys.stdout, 1), (sys.stderr, 2)):
                stream.flush()
                os.dup2(file.fileno(), descriptor)

    def write(self, component: str, event_type: str, **data: Any) -> None:
        self._events.write(Event(time.time(), component, event_type, data).to_json().encode() + b"\n")
        self._events.flush()

    def flush_to_disk(self) -> None:
        """Returns once the events would survive the loss of this machine."""
        if self._shipper:
            self._shipper.ship()
        else:
            os.fsync(self._events.fileno())

    def close(self) -> None:
        self._events.close()
        if self._shipper:
            self._shipper.close()
            for file in self._files:
                file.unlink()
            self._printed.parent.rmdir()

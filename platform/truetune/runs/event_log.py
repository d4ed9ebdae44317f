"""A process's two logs: its events as JSON lines, and whatever else it prints.

They are separate files so that a library's half-drawn progress bar can't break an event's line.
"""

import os
import sys
import time
from pathlib import Path
from typing import Any

from truetune.signals.event import Event


class EventLog:
    def __init__(self, folder: Path, name: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._printed = folder / f"{name}.log"
        self._events = (folder / f"{name}.jsonl").open("ab")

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
        os.fsync(self._events.fileno())

    def close(self) -> None:
        self._events.close()

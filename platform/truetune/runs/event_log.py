"""A process's two logs: its events as JSON lines, and whatever else it prints.

They are separate files so that a library's half-drawn progress bar can't break an event's line.
"""

import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from truetune.signals.event import TRAIN_SAMPLE, Event
from truetune.storage.location import Location


class EventLog:
    def __init__(self, folder: Location, name: str, echo: Callable[[Event], None] = lambda event: None) -> None:
        """Opens the files `name`.jsonl and `name`.log in the folder. `echo` is also given each event."""
        self.folder, self._echo = folder, echo
        self._open = ExitStack()
        # `flush_to_disk` returns once the events would survive the loss of this machine.
        files, self.flush_to_disk = self._open.enter_context(folder.logs([f"{name}.jsonl", f"{name}.log"]))
        self._events, self._printed = self._open.enter_context(files[0].open("ab")), files[1]

    def capture_output(self) -> None:
        """Sends the process's stdout and stderr, from native code too, into the log until that is closed."""
        with self._printed.open("ab") as file:
            for stream, descriptor in ((sys.stdout, 1), (sys.stderr, 2)):
                stream.flush()
                self._open.callback(os.close, before := os.dup(descriptor))
                self._open.callback(os.dup2, before, descriptor)
                self._open.callback(stream.flush)
                os.dup2(file.fileno(), descriptor)

    def write(self, component: str, event_type: str, **data: Any) -> None:
        event = Event(time.time(), component, event_type, data)
        self._events.write(event.to_json().encode() + b"\n")
        self._events.flush()
        self._echo(event)

    def measured(self, metrics: dict[str, float], is_validation: bool) -> None:
        """Logs a validation's `val_` metrics. Those of a sample of train rows get a name of their own."""
        if is_validation:
            self.write("evaluator", "validation", **metrics)
        else:
            renamed = {re.sub("^val_", f"{TRAIN_SAMPLE}_", name): value for name, value in metrics.items()}
            self.write("evaluator", TRAIN_SAMPLE, **renamed)

    def warn(self, message: str, component: str = "trainer") -> None:
        self.write(component, "warning", message=message)

    def close(self) -> None:
        self._open.close()

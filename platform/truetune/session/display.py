"""Passes a run's events, from the driver and from the workers' logs, to a callback that shows them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from truetune.errors import StorageError
from truetune.runs.folder import REUSED_LOG, RunFolder
from truetune.signals.event import Event
from truetune.signals.log_files import LogReader
from truetune.threads import repeating


@dataclass(frozen=True)
class Display:
    """Shows a run's progress to the user, by calling `show` with each event."""

    show: Callable[[Event], None]

    def event(self, event_type: str, **data: Any) -> None:
        """Shows an event of this type, stamped with the current time."""
        self.show(Event(time.time(), "system", event_type, data))

    def say(self, message: str) -> None:
        """Shows a line of progress."""
        self.event("state_change", message=message)

    def warn(self, message: str) -> None:
        self.event("warning", message=message)

    def warnings_only(self, prefix: str = "") -> "Display":
        """Returns a display that drops all events but warnings, and puts `prefix` before each message."""

        def show_warning(event: Event) -> None:
            if event.event_type == "warning":
                self.warn(prefix + event.data["message"])

        return Display(show_warning)

    @contextmanager
    def following(self, folder: RunFolder) -> Iterator[None]:
        """Shows what is added to the run's logs during the block."""
        reader = LogReader()
        reader.skip(folder.log_files())

        def show_new_events() -> None:
            with suppress(OSError, StorageError):  # the next round reads on from the same position
                own = [path for path in folder.log_files() if not path.name.startswith(REUSED_LOG)]
                for event in reader.new_events(own, final=False):
                    self.show(event)

        try:
            with repeating(show_new_events, folder.path.poll_seconds):
                yield
        finally:
            show_new_events()

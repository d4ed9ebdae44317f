"""Collects the lines of a Python traceback into one error event."""

from dataclasses import dataclass, field

from truetune.signals.event import Event
from truetune.signals.parsing.topics import OUT_OF_MEMORY

OPENING = "Traceback (most recent call last):"
LINKS = ("During handling of the above exception", "The above exception was the direct cause")
MAX_LINES = 400


@dataclass(slots=True)
class Traceback:
    event: Event
    lines: list[str] = field(default_factory=lambda: [OPENING])
    is_open: bool = True

    def take(self, line: str) -> bool:
        """Adds the line if it belongs here, and returns whether it did. A chained exception updates the same event."""
        if not (self.is_open or line.startswith(LINKS)):
            return False
        if len(self.lines) == MAX_LINES:
            del self.lines[MAX_LINES // 2]
        self.lines.append(line[:1000])
        self.is_open = line.startswith((" ", "\t", OPENING, *LINKS))
        if not self.is_open:
            self.close()
        return True

    def close(self) -> None:
        last, event = self.lines[-1], self.event
        exception = None if self.is_open else last.partition(":")[0]
        event.data.update(exception=exception, message=last.strip(), raw_message="\n".join(self.lines))
        if OUT_OF_MEMORY.search(last):
            event.event_type, event.component, event.data["anomaly"] = "anomaly", "device", "out_of_memory"

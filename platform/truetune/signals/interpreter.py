"""One line of a worker's log into an event."""

import contextlib
import json
import re

from truetune.signals.event import Event

_ERROR = re.compile(r"(?i:\b(?:error|fatal|traceback)\b)|(?:Error|Exception):")
_WARNING = re.compile(r"(?i:\bwarn(?:ing)?\b)|Warning:")


def interpret_line(line: str, timestamp: float) -> Event:
    """A worker's JSON line as it was written, and any other line as text, stamped with `timestamp`."""
    if line.startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            match json.loads(line, parse_constant=str):
                case {
                    "timestamp": int() | float() as written,
                    "component": str(component),
                    "event_type": str(event_type),
                    "data": dict(data),
                }:
                    event = Event(written, component, event_type, data)
                    event.to_json()  # refuses a number that overflowed
                    return event
    kind = "error" if _ERROR.search(line) else "warning" if _WARNING.search(line) else "state_change"
    return Event(timestamp, "system", kind, {"raw_message": line})

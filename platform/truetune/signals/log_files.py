"""Reads events from log files that may still be growing."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from truetune.signals.event import Event
from truetune.signals.interpreter import interpret_line


class LogReader:
    """Gives each line once, however often it is asked."""

    def __init__(self) -> None:
        self._offsets: dict[Path, int] = {}

    def skip(self, paths: Iterable[Path]) -> None:
        """Passes over what the files hold now."""
        self._offsets |= {path: path.stat().st_size for path in paths}

    def new_events(self, paths: Iterable[Path], final: bool = True) -> Iterator[Event]:
        """File by file. A line that has no end yet is left for later, unless this reading is `final`."""
        for path in paths:
            with path.open("rb") as file:
                file.seek(self._offsets.setdefault(path, 0))
                modified = path.stat().st_mtime
                for line in file:
                    if not (final or line.endswith(b"\n")):
                        break
                    self._offsets[path] += len(line)
                    yield from _events(line, modified)


def stream_events(lines: Iterable[bytes]) -> Iterator[Event]:
    for line in lines:
        yield from _events(line, time.time())


def _events(line: bytes, timestamp: float) -> Iterator[Event]:
    if text := line.decode("utf-8-sig", errors="replace").strip():
        yield interpret_line(text, timestamp)

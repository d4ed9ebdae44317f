"""Reads events from log files that may still be growing."""

import time
from collections.abc import Iterable, Iterator

from truetune.signals.event import Event
from truetune.signals.interpreter import interpret_line
from truetune.storage.places import Place


class LogReader:
    """Gives each line once, however often it is asked."""

    def __init__(self) -> None:
        self._offsets: dict[Place, int] = {}

    def skip(self, paths: Iterable[Place]) -> None:
        """Passes over what the files hold now."""
        self._offsets |= {path: path.stat().st_size for path in paths}

    def new_events(self, paths: Iterable[Place], final: bool = True) -> Iterator[Event]:
        """File by file. A line that has no end yet is left for later, unless this reading is `final`."""
        for path in paths:
            stat, offset = path.stat(), self._offsets.setdefault(path, 0)
            if offset and stat.st_size <= offset:
                continue
            with path.open("rb") as file:
                if offset:  # a pipe can't seek
                    file.seek(offset)
                for line in file:
                    if not (final or line.endswith(b"\n")):
                        break
                    self._offsets[path] += len(line)
                    yield from _events(line, stat.st_mtime)


def stream_events(lines: Iterable[bytes]) -> Iterator[Event]:
    for line in lines:
        yield from _events(line, time.time())


def _events(line: bytes, timestamp: float) -> Iterator[Event]:
    if text := line.decode("utf-8-sig", errors="replace").strip():
        yield interpret_line(text, timestamp)

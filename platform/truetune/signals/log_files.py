"""Reads events from pipes, and from log files that may still be growing."""

import codecs
import io
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from truetune.signals.event import Event
from truetune.signals.interpreter import Interpreter
from truetune.signals.parsing.prefixes import plain
from truetune.storage.location import Location

READ_BYTES = 2**16
MAX_LINE = 2**20  # characters; a longer line is read as several
HELD = 4  # the last events, which a later line may still complete


class LogStream:
    """Decodes one log's bytes into events, however the reads split its lines and characters."""

    def __init__(self, encoding: str = "utf-8") -> None:
        self.interpreter, self.offset = Interpreter(), 0
        self._decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
        self._rest, self._held = "", list[Event]()

    def batches(self, file: Any, now: float | None, final: bool) -> Iterator[list[Event]]:
        """Yields the events up to the file's current end. An unfinished last line waits, unless `final` is set."""
        while content := file.read1(READ_BYTES):
            self.offset += len(content)
            text = self._rest + self._decoder.decode(content)
            end = max(text.rfind("\n"), text.rfind("\r")) + 1 if len(text) < MAX_LINE else len(text)
            self._rest = text[end:]
            events = self._held + self._events(text[:end], now)
            keep = HELD if len(content) == READ_BYTES else 0  # a writer that has paused isn't waited for
            ready = max(len(events) - keep, 0)
            self._held = events[ready:]
            yield events[:ready]
        last, self._held = self._held, []
        if final:
            last, self._rest = last + self._events(self._rest, now) + self.interpreter.unfinished(), ""
        yield last

    def _events(self, text: str, now: float | None) -> list[Event]:
        read, now = self.interpreter.read_line, now or time.time()
        return [event for line in plain(text.replace("\ufeff", "")).split("\n") for event in read(line, now)]


class LogReader:
    """Reads log files incrementally: each call gives only the events that earlier calls haven't."""

    def __init__(self, encoding: str = "utf-8") -> None:
        self._streams: dict[Location, LogStream] = defaultdict(lambda: LogStream(encoding))

    def skip(self, paths: Iterable[Location]) -> None:
        """Marks what the files hold now as already read."""
        for path in paths:
            self._streams[path].offset = path.stat().st_size

    def new_events(self, paths: Iterable[Location], final: bool = True) -> Iterator[Event]:
        return (event for batch in self.batches(paths, final) for event in batch)

    def batches(self, paths: Iterable[Location], final: bool = True) -> Iterator[list[Event]]:
        """Yields lists of new events, file by file. A file that has become shorter is read again as a new log."""
        for path in paths:
            stat = path.stat()
            if stat.st_size < self._streams[path].offset and path.is_file():
                del self._streams[path]
            stream = self._streams[path]
            if stream.offset and stat.st_size <= stream.offset:
                yield from stream.batches(io.BytesIO(), stat.st_mtime, final)
                continue
            with path.open("rb") as file:
                if stream.offset:  # a pipe can't seek
                    file.seek(stream.offset)
                yield from stream.batches(file, stat.st_mtime, final)

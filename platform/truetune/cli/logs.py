"""What `truetune logs` reads and prints."""

import sys
import time
from collections.abc import Iterator

from truetune.errors import InputError, quote
from truetune.runs.folder import RunFolder
from truetune.runs.record import read_record
from truetune.signals.event import Event
from truetune.signals.log_files import LogReader, stream_events
from truetune.storage.places import Place


def events_in(path: Place) -> Iterator[Event]:
    if str(path) == "-":
        yield from stream_events(sys.stdin.buffer)
        return
    files = [path]
    if path.is_dir():
        read_record(RunFolder(path))
        files = RunFolder(path).log_files()
    try:
        yield from LogReader().new_events(files)
    except OSError as error:
        raise InputError(f"{path}: can't be read ({error.strerror}). Name a run folder or a log file.") from None


def describe_event(event: Event) -> str:
    values = (
        f"{quote(name)[1:-1]}={f'{value:.6g}' if isinstance(value, float) else quote(value, 300)}"
        for name, value in event.data.items()
    )
    clock = time.strftime("%H:%M:%S", time.localtime(min(max(event.timestamp, 0), 2**33)))
    return f"{clock} {quote(event.event_type)[1:-1]:<13} {' '.join(values)}"

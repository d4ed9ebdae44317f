"""Copies growing local logs to an object store, where nothing can be appended to."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from truetune.errors import StorageError
from truetune.storage.arrow_path import ArrowPath
from truetune.threads import repeating

SHIP_EVERY_S = 1.0
PART_BYTES = 2**18  # a part is written again and again until it has passed this, so the cost stays flat


@dataclass
class _Log:
    file: Path
    part: int = 1
    start: int = 0  # of the current part, in the file
    shipped: int = 0  # how far into the file


@contextmanager
def shipping(files: list[Path], folder: ArrowPath) -> Iterator[Callable[[], None]]:
    """Ships the files during the block and at its end. Yields a function that returns once all they hold is stored."""
    logs = [_Log(file) for file in files]
    lock = threading.Lock()

    def ship() -> None:
        with lock:
            for log in logs:
                if log.file.exists() and log.file.stat().st_size > log.shipped:
                    _ship(log, folder)

    def try_to_ship() -> None:
        with suppress(StorageError):  # the next round sends it all
            ship()

    try:
        with repeating(try_to_ship, SHIP_EVERY_S):
            yield ship
    finally:
        try_to_ship()


def _ship(log: _Log, folder: ArrowPath) -> None:
    with log.file.open("rb") as file:
        file.seek(log.start)
        content = file.read()
    name = log.file.name if log.part == 1 else f"{log.file.stem}.part-{log.part:04d}{log.file.suffix}"
    (folder / name).write_bytes(content)
    log.shipped = log.start + len(content)
    if len(content) >= PART_BYTES and content.endswith(b"\n"):
        log.part += 1
        log.start = log.shipped

"""Copies growing local logs to an object store, where nothing can be appended to."""

import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from truetune.errors import StorageError
from truetune.storage.arrow_path import ArrowPath

SHIP_EVERY_S = 1.0
PART_BYTES = 2**18  # a part is written again and again until it has passed this, so the cost stays flat


@dataclass
class _Log:
    file: Path
    part: int = 1
    start: int = 0  # of the current part, in the file
    shipped: int = 0  # how far into the file


class LogShipper:
    def __init__(self, files: list[Path], folder: ArrowPath) -> None:
        self._logs, self._folder = [_Log(file) for file in files], folder
        for file in files:
            file.touch()
        self._lock, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._keep_shipping, name="ship", daemon=True).start()

    def ship(self) -> None:
        """Returns once all that the files hold is stored."""
        with self._lock:
            for log in self._logs:
                if not self._closed.is_set() and log.file.stat().st_size > log.shipped:
                    self._ship(log)

    def close(self) -> None:
        with suppress(StorageError):
            self.ship()
        with self._lock:
            self._closed.set()

    def _ship(self, log: _Log) -> None:
        with log.file.open("rb") as file:
            file.seek(log.start)
            content = file.read()
        name = log.file.name if log.part == 1 else f"{log.file.stem}.part-{log.part:04d}{log.file.suffix}"
        (self._folder / name).write_bytes(content)
        log.shipped = log.start + len(content)
        if len(content) >= PART_BYTES and content.endswith(b"\n"):
            log.part, log.start = log.part + 1, log.shipped

    def _keep_shipping(self) -> None:
        while not self._closed.wait(SHIP_EVERY_S):
            with suppress(StorageError):  # the next round sends it all
                self.ship()

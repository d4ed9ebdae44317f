"""A file or folder in an object store, which has no rename, no append and no lock."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from truetune.errors import InputError
from truetune.storage.arrow_path import ArrowPath
from truetune.storage.faults import Refused
from truetune.storage.lease import ABANDONED_AFTER_S, LOCK, lease
from truetune.storage.log_shipper import shipping


class RemotePath(ArrowPath):
    """A file or folder in an object store. `LocalPath` has the same operations, and describes them."""

    is_local = False
    poll_seconds = 2.0
    parallel_reads = 16

    @property
    def filesystem(self) -> Any:
        """A pyarrow file system for a library that keeps small files here."""
        from pyarrow.fs import PyFileSystem

        from truetune.storage.small_files import SmallFiles

        return PyFileSystem(SmallFiles(ArrowPath(self.root, options=self.options)))

    def check_writable(self, key: str) -> None:
        try:
            if not ArrowPath(self.root, options=self.options).exists():
                raise InputError(f"{key}: there is no {self.root}. Make the bucket, or correct its name.")
        except Refused:  # a role with only a prefix can't see the bucket, but wrong credentials fail here too
            self._list()

    def write_atomically(self, content: bytes, shared: bool = False) -> None:
        self.write_bytes(content)

    @contextmanager
    def local_copy(self) -> Iterator[Path]:
        with self.scratch_folder() as scratch:
            files = [self] if self.is_file() else [path for path in self.glob("**/*") if path.is_file()]
            for file in files:
                copy = scratch / self.name / file.key.relative_to(self.key)
                copy.parent.mkdir(parents=True, exist_ok=True)
                file.download(copy)
            yield scratch / self.name

    @contextmanager
    def scratch_folder(self) -> Iterator[Path]:
        with TemporaryDirectory(prefix=".truetune-") as folder:
            yield Path(folder)

    @contextmanager
    def new_output(self) -> Iterator[Path]:
        with self.scratch_folder() as scratch:
            yield scratch / "draft"
            self.upload(scratch / "draft")

    @contextmanager
    def new_folder(self) -> Iterator[Path]:
        """Uploads the folder after the block. With no rename, a crash can leave a part of it."""
        with self.scratch_folder() as draft:
            yield draft
            self.remove_tree()
            self.take_files(draft)

    @contextmanager
    def shared_draft(self, scratch: str, marker: str, leads: bool) -> Iterator[Self]:
        if leads:
            self.discard(scratch, marker)
        yield self

    def take_files(self, source: Path) -> None:
        for file in filter(Path.is_file, source.rglob("*")):
            (self / str(file.relative_to(source))).upload(file)

    def is_committed(self, marker: str) -> bool:
        return (self / marker).exists()

    def discard(self, scratch: str, marker: str) -> None:
        (self / marker).unlink(missing_ok=True)
        self.remove_tree()

    def rename_folder(self, name: str, marker: str) -> None:
        (self.parent / name).remove_tree()
        for file in filter(ArrowPath.is_file, self.glob("*")):
            with file.local_copy() as copy:
                (self.parent / name / file.name).upload(copy)
        self.discard("", marker)

    @contextmanager
    def logs(self, names: list[str]) -> Iterator[tuple[list[Path], Callable[[], None]]]:
        with self.scratch_folder() as scratch:
            files = [scratch / name for name in names]
            with shipping(files, self) as ship:
                yield files, ship

    def is_locked(self) -> bool:
        """Whether a command has just renewed this folder's lease, going by this machine's clock."""
        with suppress(FileNotFoundError):
            return time.time() - (self / LOCK).stat().st_mtime < ABANDONED_AFTER_S
        return False

    def lock(self, keep_if: str) -> AbstractContextManager[None]:
        return lease(self / LOCK)

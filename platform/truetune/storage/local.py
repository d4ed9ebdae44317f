"""A file or folder on this machine. What it writes appears whole or not at all, even if the power fails."""

import fcntl
import glob
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path, PosixPath
from typing import Self

from filelock import FileLock, Timeout

from truetune.errors import InputError
from truetune.storage.lease import LOCK, Held

WRITER = "[0-9a-f]" * 32  # matches the part of a shared draft's name that is its writer's own


class LocalPath(PosixPath):
    """A `Path` with the operations that a run needs of its storage. `RemotePath` has the same ones."""

    is_local = True
    poll_seconds = 0.25  # between looks at a growing log
    parallel_reads = 1
    filesystem = None  # with `address`, the path as pyarrow and Ray take it
    address = property(str)

    def check_writable(self, key: str) -> None:
        """Raises unless this folder can be made or written. `key` is the setting that names it."""
        existing = next(parent for parent in (self, *self.parents) if os.path.lexists(parent))
        if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
            raise InputError(f"{key}: {existing} is a file or is read-only. Set {key} to a folder that you can write.")

    def write_atomically(self, content: bytes, shared: bool = False) -> None:
        with self.new_file(shared) as draft:
            draft.write_bytes(content)

    def upload(self, source: Path) -> None:
        """Copies a local file here."""
        self.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, self)

    def remove_tree(self) -> None:
        shutil.rmtree(self, ignore_errors=True)

    def local_copy(self) -> AbstractContextManager[Path]:
        """Yields this file or folder on this machine's disk, for libraries that read nothing else."""
        return nullcontext(self)

    @contextmanager
    def scratch_folder(self) -> Iterator[Path]:
        """Yields an empty local folder for the block: this one, since TMPDIR may have no room for a model."""
        self.remove_tree()
        self.mkdir()
        try:
            yield self
        finally:
            self.remove_tree()

    @contextmanager
    def new_file(self, shared: bool = True) -> Iterator[Path]:
        """Yields a local name whose file replaces this one if the block ends well. `shared` allows other writers."""
        self.parent.mkdir(parents=True, exist_ok=True)
        writer = f".{uuid.uuid4().hex}" if shared else ""
        draft = self.with_name(f".{self.name}{writer}.partial")
        try:
            yield draft
            _flush(draft)
            if self.exists():
                shutil.copymode(self, draft)
            draft.replace(self)
        finally:
            if draft.exists():
                draft.unlink()

    @contextmanager
    def new_output(self) -> Iterator[Path]:
        """As `new_file`, and it deletes what a writer that was killed has left. A live one holds its draft's lock."""
        for left in self.parent.glob(f".{glob.escape(self.name)}.{WRITER}.partial"):
            with suppress(OSError), left.open("ab") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                left.unlink()
        with self.new_file() as draft, draft.open("ab") as file:
            with suppress(OSError):  # on a disk with no locks, nothing is deleted either
                fcntl.flock(file, fcntl.LOCK_EX)
            yield draft

    @contextmanager
    def new_folder(self, draft: Self | None = None) -> Iterator[Path]:
        """Yields an empty local folder that replaces this one if the block ends well."""
        draft = draft or self.with_name(f".{self.name}.partial")
        with draft.scratch_folder():
            yield draft
            for written in (*draft.rglob("*"), draft):
                _flush(written)
            self.discard(str(draft.with_suffix(".old")))
            draft.replace(self)
            _flush(self.parent)

    # A checkpoint is a folder that several workers fill. An object store can't rename it into place, so there it
    # counts from when its `marker` file is written. On a disk, `scratch` is where it is made and unmade.

    @contextmanager
    def shared_draft(self, scratch: str, marker: str, leads: bool) -> Iterator[Self]:
        """Yields each writer the folder to fill, which becomes this one when the leader's block ends well."""
        self.parent.mkdir(exist_ok=True)
        draft = type(self)(scratch)
        with self.new_folder(draft) if leads else nullcontext():
            yield draft

    def take_files(self, source: Path) -> None:
        """Moves a local folder's files here. It flushes them first, which on a network disk only their writer can."""
        for file in source.iterdir():
            _flush(file)
            file.replace(self / file.name)

    def is_committed(self, marker: str) -> bool:
        """Whether this folder's writing was finished."""
        return True

    def discard(self, scratch: str, marker: str = "") -> None:
        """Removes this folder, so that a crash never leaves half of it looking whole."""
        shutil.rmtree(scratch, ignore_errors=True)
        if self.exists():
            self.replace(scratch).remove_tree()

    def rename_folder(self, name: str, marker: str) -> None:
        """Gives this folder another name in its parent, in place of any folder that has it."""
        self.with_name(name).remove_tree()
        self.rename(self.with_name(name))

    @contextmanager
    def logs(self, names: list[str]) -> Iterator[tuple[list[Path], Callable[[], None]]]:
        """Yields local log files to append to, and a function that makes the first file's content durable."""
        self.mkdir(parents=True, exist_ok=True)
        yield [self / name for name in names], lambda: _flush(self / names[0])

    def is_locked(self) -> bool:
        """Whether a command holds this folder's lock."""
        with suppress(FileNotFoundError), (self / LOCK).open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    @contextmanager
    def lock(self, keep_if: str) -> Iterator[None]:
        """Locks this folder for the block, or raises Held.

        Folders that had to be made for the lock are removed afterwards, unless the block wrote the file `keep_if`.
        """
        made = [path for path in (self, *self.parents) if not path.exists()]
        self.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self / LOCK).acquire(blocking=False)
        except Timeout:
            raise Held from None
        with held:
            try:
                yield
            finally:
                if not (self / keep_if).exists():
                    with suppress(OSError):
                        (self / LOCK).unlink()
                        for path in made:
                            path.rmdir()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

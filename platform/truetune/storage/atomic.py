"""Files and folders that appear whole or not at all, even if the power fails."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def write_file(path: Path, content: bytes, shared: bool = False) -> None:
    with new_file(path, shared) as partial:
        partial.write_bytes(content)


@contextmanager
def new_file(path: Path, shared: bool = False) -> Iterator[Path]:
    """Yields the name of a file that takes the place of `path` if the block ends well.

    `shared` is for a file that others may be writing at the same time.
    """
    partial = _partial(path.with_name(f"{path.name}.{uuid.uuid4().hex}") if shared else path)
    try:
        yield partial
        _flush(partial)
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        if partial.exists():
            partial.unlink()


def move_files(source: Path, target: Path) -> None:
    """Flushes them first, which on a network disk only their writer can do."""
    for file in source.iterdir():
        _flush(file)
        file.replace(target / file.name)


@contextmanager
def new_folder(path: Path, partial: Path | None = None) -> Iterator[Path]:
    """Yields an empty folder, `partial` if given, that takes the place of `path` if the block ends well."""
    partial = partial or _partial(path)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        yield partial
        for written in (*partial.rglob("*"), partial):
            _flush(written)
        remove_folder(path, partial.with_suffix(".old"))
        partial.replace(path)
        _flush(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(path: Path, aside: Path) -> None:
    """Moves `path` aside first, so that a crash never leaves half of it in place."""
    shutil.rmtree(aside, ignore_errors=True)
    if path.exists():
        shutil.rmtree(path.replace(aside), ignore_errors=True)


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""Keeps a second command out of a run folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from truetune.errors import InputError, StorageError
from truetune.storage.lease import Held, lease
from truetune.storage.location import Location

LOCK = ".lock"


@contextmanager
def locked(folder: Location, record: Location) -> Iterator[None]:
    """It makes a local folder, and takes it away again if `record` wasn't written there."""
    with ExitStack() as stack:
        try:
            stack.enter_context(_on_disk(folder, record) if isinstance(folder, Path) else lease(folder / LOCK))
        except (Timeout, Held):
            raise InputError(
                f"{folder}: another command is using this run. Wait for it, or set another output."
            ) from None
        except StorageError as error:
            raise InputError(str(error)) from None
        except OSError as error:
            raise InputError(
                f"{folder}: can't be written ({error.strerror}). Fix that, or set another output."
            ) from None
        yield


@contextmanager
def _on_disk(folder: Path, record: Location) -> Iterator[None]:
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / LOCK, blocking=False):
        try:
            yield
        finally:
            if not record.exists():
                with suppress(OSError):
                    (folder / LOCK).unlink()
                    for path in made:
                        path.rmdir()

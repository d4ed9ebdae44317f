"""Records when a cache's entry was last used, and keeps it from being pruned while a process is using it.

An entry is a folder or a file. Its time of last use is that of the empty file `.used` in the folder, or the file's own.
On a disk, each process that uses the entry holds a shared lock on that file, which ends when the process does.
An object store has no locks, so there each process keeps rewriting an empty file of its own in the entry.
"""

import atexit
import fcntl
import os
import shutil
import threading
import time
import uuid
from contextlib import ExitStack, suppress
from dataclasses import replace

from truetune.errors import StorageError
from truetune.storage.local import LocalPath
from truetune.storage.location import Location
from truetune.storage.remote import RemotePath
from truetune.threads import repeating

USED = ".used"
OWN_CLAIM = f"{USED}-by-{uuid.uuid4().hex}"
RENEW_EVERY_S = 60
ABANDONED_AFTER_S = 5 * RENEW_EVERY_S

_guard = threading.Lock()
_locked: dict[LocalPath, int] = {}  # each marker's descriptor; closing any descriptor of a file would end its lock
_claimed: set[RemotePath] = set()


def use(entry: Location) -> None:
    """Marks an entry as in use until this process ends. A missing one is made as a folder; a read-only one is left."""
    with _guard, suppress(OSError, StorageError):
        if isinstance(entry, LocalPath):
            os.utime(_hold(entry.absolute()))
        elif entry not in _claimed:
            _claim(entry)


def is_marker(name: str) -> bool:
    """Returns whether a file in an entry is one of this module's, and so no part of the content."""
    return name.startswith(USED)


def is_in_use(entry: Location) -> bool:
    """Returns whether another process is using the entry."""
    if isinstance(entry, RemotePath):
        claims = (path for path in entry.glob(f"{USED}-by-*") if path.name != OWN_CLAIM)
        return any(time.time() - path.stat().st_mtime < ABANDONED_AFTER_S for path in claims)
    with suppress(OSError), _marker(entry).open("r+b") as marker:
        return not _lock_out_others(marker.fileno())
    return False


def delete_if_unused(entry: Location) -> bool:
    """Deletes the entry unless another process is using it, and returns whether it did."""
    if isinstance(entry, RemotePath):
        if is_in_use(entry):
            return False
        entry.remove_tree()
        return True
    with _marker(entry).open("ab") as marker:
        if not _lock_out_others(marker.fileno()):
            return False
        if entry.is_file():
            entry.unlink()
        else:  # moved away first, so that a process that starts meanwhile gets a new folder and not half of this one
            shutil.rmtree(entry.replace(entry.with_name(f".{uuid.uuid4().hex}.pruned")))
    return True


def _marker(entry: LocalPath) -> LocalPath:
    return entry if entry.is_file() else entry / USED


def _lock_out_others(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _hold(entry: LocalPath) -> int:
    """Takes a shared lock on the entry's marker, and returns its descriptor. It waits for a prune, and starts anew."""
    marker = _marker(entry)
    while True:
        if marker not in _locked:
            marker.parent.mkdir(parents=True, exist_ok=True)
            _locked[marker] = os.open(marker, os.O_RDONLY | os.O_CREAT, 0o666)
        fcntl.lockf(_locked[marker], fcntl.LOCK_SH)
        if marker.exists() and os.path.samestat(marker.stat(), os.fstat(_locked[marker])):
            return _locked[marker]
        os.close(_locked.pop(marker))


@atexit.register
def _note_the_end_of_use() -> None:
    for descriptor in list(_locked.values()):
        with suppress(OSError):
            os.utime(descriptor)


def _claim(entry: RemotePath) -> None:
    claim, used = (replace(entry / name, retries=False) for name in (OWN_CLAIM, USED))

    def renew() -> None:
        with suppress(OSError, StorageError):
            claim.write_bytes(b"")
            used.write_bytes(b"")

    def release() -> None:
        with suppress(StorageError):
            claim.unlink(missing_ok=True)

    renew()
    _claimed.add(entry)
    until_exit = ExitStack()
    until_exit.callback(release)
    until_exit.enter_context(repeating(renew, RENEW_EVERY_S))
    atexit.register(until_exit.close)  # after the first request, so that it runs before pyarrow shuts S3 down

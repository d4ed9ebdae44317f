"""A lock in an object store, which has none of its own: an object that its holder keeps rewriting.

It compares no clocks. pyarrow has no conditional write, so it is a guard and not a guarantee.
"""

import _thread
import itertools
import signal
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from truetune.errors import StorageError, TruetuneError
from truetune.storage.arrow_path import ArrowPath
from truetune.threads import repeating

LOCK = ".lock"
RENEW_EVERY_S = 2.0
ABANDONED_AFTER_S = 20.0
SETTLE_S = 0.5  # for the write of a rival that found the lease free at the same moment


class Held(Exception):
    """Someone else has the lock."""


@contextmanager
def lease(path: ArrowPath) -> Iterator[None]:
    """Holds the lock for the block. If this holder stalls and another takes over, it is interrupted as by Ctrl-C."""
    _wait_until_free(path)
    name = uuid.uuid4().hex.encode()
    path.write_bytes(name)
    time.sleep(SETTLE_S)
    if _read(path) != name:
        raise Held
    path = replace(path, retries=False)  # a write that waited out an outage could land on a successor's
    renewals = itertools.count()
    lost = threading.Event()

    def renew() -> None:
        if lost.is_set():
            return
        with suppress(StorageError):
            if (_read(path) or name).startswith(name):
                path.write_bytes(b"%s %d" % (name, next(renewals)))
            else:
                lost.set()
                _thread.interrupt_main()

    try:
        with _heeding_interrupts(), repeating(renew, RENEW_EVERY_S):
            yield
    finally:
        if lost.is_set():
            raise TruetuneError(f"{path.parent}: another command has taken this run over. Let that one finish it.")
        with suppress(StorageError):
            path.unlink(missing_ok=True)


@contextmanager
def _heeding_interrupts() -> Iterator[None]:
    """Lets an interrupt through in a command that a script started in the background, where SIGINT is ignored."""
    with ExitStack() as stack:
        if signal.getsignal(signal.SIGINT) == signal.SIG_IGN and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGINT, signal.SIG_IGN)
        yield


def _wait_until_free(path: ArrowPath) -> None:
    """Returns once the lease is gone or abandoned. Raises Held if its holder renews it meanwhile."""
    first = _read(path)
    deadline = time.monotonic() + ABANDONED_AFTER_S
    while first and time.monotonic() < deadline:
        time.sleep(RENEW_EVERY_S / 4)
        if not (now := _read(path)):
            return
        if now != first:
            raise Held


def _read(path: ArrowPath) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None

"""Handles Ctrl-C and SIGTERM in training: the first saves a checkpoint and stops, and a second Ctrl-C stops at once."""

import _thread
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray

ANSWER_WITHIN_S = 5.0


@contextmanager
def saving_on_signals(
    coordinators: Callable[[], Iterable[Any]], say: Callable[[str], None]
) -> Iterator[threading.Event]:
    """During the block, turns SIGINT and SIGTERM into a request that the workers save a checkpoint and stop.

    If no workers are training, the signal raises KeyboardInterrupt instead. `coordinators` returns the coordinator of
    each run that is under way. The event that is yielded is set once a signal has arrived.
    """
    asked = threading.Event()
    ended = threading.Event()

    def on_signal(number: int, _frame: object) -> None:
        if not asked.is_set():
            asked.set()
            threading.Thread(target=ask_workers_to_stop, name="stop", daemon=True).start()
        elif number == signal.SIGINT:  # SIGTERM often comes twice: to the process, and to its group
            raise KeyboardInterrupt

    def ask_workers_to_stop() -> None:
        with suppress(ray.exceptions.RayError):
            if any(ray.get([each.stop.remote() for each in coordinators()], timeout=ANSWER_WITHIN_S)):
                say("Saving a checkpoint before stopping. Ctrl-C stops at once.")
                return
        if not ended.is_set():
            _thread.interrupt_main()

    before = {number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield asked
    finally:
        ended.set()
        for number, handler in before.items():
            signal.signal(number, handler)
    if asked.is_set():  # training finished before the workers saw the request
        raise KeyboardInterrupt

"""Ctrl-C and SIGTERM while workers train: the first saves a checkpoint, and a second Ctrl-C doesn't wait."""

import _thread
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray

ANSWER_WITHIN_S = 5.0


@contextmanager
def saving_on_signals(coordinator: Any, say: Callable[[str], None]) -> Iterator[None]:
    """Passes a signal on to the workers, which then raise Stopped. With none at work, it interrupts."""
    asked, ended = threading.Event(), threading.Event()

    def on_signal(number: int, _frame: object) -> None:
        if not asked.is_set():
            asked.set()
            threading.Thread(target=pass_on, name="stop", daemon=True).start()
        elif number == signal.SIGINT:  # SIGTERM often comes twice: to the process, and to its group
            raise KeyboardInterrupt

    def pass_on() -> None:
        with suppress(ray.exceptions.RayError):
            if ray.get(coordinator.stop.remote(), timeout=ANSWER_WITHIN_S):
                say("Saving a checkpoint before stopping. Ctrl-C stops at once.")
                return
        if not ended.is_set():
            _thread.interrupt_main()

    before = {number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        ended.set()
        for number, handler in before.items():
            signal.signal(number, handler)
    if asked.is_set():  # the last step came first
        raise KeyboardInterrupt

"""Runs work on threads: a parallel map for code that releases the GIL, and a call that repeats in the background."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
THREADS = 3


def cores() -> int:
    """Returns the number of CPU cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_order(work: Callable[[T], R], items: Iterable[T], threads: int = THREADS) -> Iterator[R]:
    """Yields `work(item)` for each item, in the items' order, computing on `threads` threads.

    Unlike an executor's `map`, it runs only about `threads` items ahead of the caller, so few results are in memory.
    """
    ahead: deque[Future[R]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            ahead.append(pool.submit(work, item))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        yield from (each.result() for each in ahead)


@contextmanager
def repeating(work: Callable[[], object], seconds: float) -> Iterator[None]:
    """Calls `work` on a background thread every `seconds` during the block. Leaving waits for a running call to end."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            work()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()

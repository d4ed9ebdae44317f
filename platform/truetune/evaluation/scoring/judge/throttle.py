"""Keeps a server's queue short enough that each request in it ends within the time limit."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from truetune.evaluation.scoring.place import Place

POLL_S = 0.05  # between looks at whether the score is still wanted


class Throttle:
    """Limits how many requests are under way at once.

    There is no limit until a request runs out of time while the server is answering others.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._most = math.inf  # requests that may be under way
        self._under_way = 0
        self._answers = 0  # requests that have ended in time

    @contextmanager
    def turn(self, place: Place) -> Iterator[None]:
        """Waits until a request may be sent. The block raises TimeoutError if that request runs out of time."""
        with self._changed:
            while not self._changed.wait_for(lambda: self._under_way < self._most, POLL_S):
                place.raise_if_given_up()
            self._under_way += 1
            before = self._answers
        try:
            yield
            self._answers += 1
        except TimeoutError:
            if meanwhile := self._answers - before:  # the server can do so many within the limit
                self._most = math.ceil(meanwhile / 2)
            raise
        finally:
            with self._changed:
                self._under_way -= 1
                self._changed.notify()

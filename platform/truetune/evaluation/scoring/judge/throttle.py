"""Keeps a server's queue short enough that each request in it ends within the time limit."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from truetune.evaluation.scoring.place import Place

POLL_S = 0.05  # between looks at whether the score is still wanted


class Throttle:
    """It lets every request through until one runs out of time while the server was answering others."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._most, self._under_way, self._answers = math.inf, 0, 0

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

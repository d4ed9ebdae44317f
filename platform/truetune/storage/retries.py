"""Repeats a request to an object store or the hub while its fault is of a kind that passes."""

import itertools
import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

from truetune.errors import OutageError

T = TypeVar("T")
PATIENCE_S = 300.0
FIRST_PAUSE_S, LONGEST_PAUSE_S = 1.0, 30.0

_jitter = random.SystemRandom()  # keeps workers apart, and leaves the seeded generator alone
_given_up: set[str] = set()  # servers whose outage has outlasted our patience, and which haven't answered since


def retrying(request: Callable[[], T], server: str, fix: str = "Run the same command again when it is back.") -> T:
    """Returns what `request` does, repeating it after each OutageError for PATIENCE_S from the first.

    After that the server gets one try a request until it answers, so that cleaning up doesn't wait all over again.
    `fix` ends the message of the error that is then raised.
    """
    deadline, pause = 0.0, FIRST_PAUSE_S
    for tries in itertools.count(1):
        try:
            result = request()
            break
        except OutageError as error:
            deadline = deadline or time.monotonic() + PATIENCE_S
            if server in _given_up or time.monotonic() >= deadline:
                _given_up.add(server)
                raise OutageError(f"{error} {fix}") from None
            if tries == 1:
                logging.getLogger(__name__).warning("%s Trying again for up to %.0f s.", error, PATIENCE_S)
        time.sleep(pause * _jitter.uniform(0.5, 1))
        pause = min(2 * pause, LONGEST_PAUSE_S)
    _given_up.discard(server)
    return result

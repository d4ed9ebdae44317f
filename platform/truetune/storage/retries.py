"""Repeats a request to an object store or the hub while its fault is of a kind that passes."""

import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

from truetune.errors import OutageError

T = TypeVar("T")
PATIENCE_S = 300.0
FIRST_PAUSE_S, LONGEST_PAUSE_S = 1.0, 30.0

_jitter = random.SystemRandom()  # tenacity's own jitter would draw from the seeded generator
_given_up: set[str] = set()  # servers whose outage has outlasted our patience, and which haven't answered since


def retrying(request: Callable[[], T], server: str, fix: str = "Run the same command again when it is back.") -> T:
    """Returns the result of `request`, repeating it after each OutageError until PATIENCE_S after the first.

    After that the server gets one try for each request until it answers, so that cleaning up doesn't wait all over
    again. `fix` ends the message of the error that is then raised.
    """
    import tenacity  # train/ imports this module, and must import with only torch, transformers and PEFT installed

    backoff = tenacity.wait_exponential(multiplier=FIRST_PAUSE_S, max=LONGEST_PAUSE_S)
    deadline = None

    def is_out_of_patience(state: tenacity.RetryCallState) -> bool:
        # tenacity's stop_after_delay would count the first try too, which may be an hour's upload.
        nonlocal deadline
        if deadline is None:
            deadline = time.monotonic() + PATIENCE_S
        return server in _given_up or time.monotonic() >= deadline

    def warn_once(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            logging.getLogger(__name__).warning(
                "%s Trying again for up to %.0f s.", state.outcome.exception(), PATIENCE_S
            )

    with_retries = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(OutageError),
        wait=lambda state: jittered(backoff(state)),
        stop=is_out_of_patience,
        before_sleep=warn_once,
        reraise=True,
    )
    try:
        result = with_retries(request)
    except OutageError as error:
        _given_up.add(server)
        raise OutageError(f"{error} {fix}") from None
    _given_up.discard(server)
    return result


def jittered(seconds: float) -> float:
    """Returns a random pause of between half of `seconds` and all of it, so that clients don't retry together."""
    return seconds * _jitter.uniform(0.5, 1)

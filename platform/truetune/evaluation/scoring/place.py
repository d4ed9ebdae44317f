"""Where scorers work: their processes, and what the command that they work for provides."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from typing import TypeVar

from truetune.errors import Stopped
from truetune.evaluation.journal import Journal
from truetune.evaluation.scoring.attempt import ScorerError
from truetune.evaluation.scoring.pool import NoResult, Pool, TimedOut
from truetune.job.schema import Scoring
from truetune.storage.location import Location

T = TypeVar("T")
PATIENCE_S = 2.0  # how long a stop or a failure waits for the scores that are under way
RAISE_THE_LIMIT = "Or raise the time limit, scoring.timeout_seconds or --timeout."


@dataclass(frozen=True)
class Place:
    settings: Scoring
    store: Location | None = None  # a folder for scores that must not be asked for twice
    should_stop: Callable[[], bool] = bool  # asked while scoring is slow
    pool: Pool = field(default_factory=Pool, compare=False)
    gpu: int = 0  # the one that a local judge takes, where there are any
    is_given_up: Callable[[], bool] = bool  # whether the scores that are under way are no longer wanted
    journal: Journal = field(default_factory=Journal, compare=False)

    def call(
        self, work: Callable[[], T], what: str, setup: Callable[[], object] | None = None, pin: str | None = None
    ) -> T:
        """Runs `work` in a scorer's process. `what` opens the message if that gives no result."""
        try:
            return self.pool.call(work, self.settings.timeout_seconds, setup)
        except TimedOut as cause:
            fix = "Correct it, or raise the time limit, scoring.timeout_seconds or --timeout."
            raise ScorerError(f"{what} {cause}. {fix}", pin) from None
        except NoResult as cause:
            raise ScorerError(f"{what} {cause}. Correct it.", pin) from None

    def side_by_side(self, calls: Sequence[Callable[["Place"], T]], at_once: int | None = None) -> list[T]:
        """Returns the calls' results, or raises the error of the first that fails, whichever ends sooner."""
        threads, given_up = ThreadPoolExecutor(at_once or self.settings.concurrency, "scorer"), threading.Event()
        place, listen_at = replace(self, is_given_up=given_up.is_set), time.monotonic() + PATIENCE_S
        futures = []
        try:
            futures = [threads.submit(call, place) for call in calls]
            for future in futures:
                while wait([future], max(0, listen_at - time.monotonic())).not_done:
                    if self.should_stop():
                        raise Stopped("Stopped while a scorer was at work.")
                    listen_at = time.monotonic() + PATIENCE_S
                future.result()
        except (ScorerError, Stopped):
            threads.shutdown(wait=False, cancel_futures=True)
            if place.store:  # what a judge has been asked is still stored, if it comes soon
                wait([future for future in futures if future.running()], PATIENCE_S)
            raise
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            given_up.set()
            if sum(future.done() for future in futures) < len(calls):
                self.pool.close()
        return [future.result() for future in futures]

    def with_one_process(self) -> "Place":
        """Returns a place whose calls take turns in one process, for a scorer that holds a model."""
        return replace(self, pool=self.pool.single)

    def raise_if_given_up(self) -> None:
        """A scorer that waits outside the pool calls this often, so that nothing has to wait for it."""
        if self.is_given_up():
            raise Stopped("Stopped while a scorer was at work.")

"""The scorer `judge`. It asks about each case once, and stores the score before anything uses it."""

import hashlib
import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakValueDictionary

from truetune.errors import quote, refusing
from truetune.evaluation.journal import NotStored
from truetune.evaluation.scoring.attempt import Attempt, Score
from truetune.evaluation.scoring.judge.messages import Case, case_of
from truetune.evaluation.scoring.judge.store import ScoreStore
from truetune.evaluation.scoring.place import Place
from truetune.job.schema import JUDGE, Judge
from truetune.storage.location import Location

LONGEST_REASON = 2000  # characters


class VerdictSource(Protocol):
    """Where verdicts come from: a server, or a local model."""

    @property
    def pin(self) -> str: ...

    def ask(self, case: Case, what: str, place: Place) -> Score:
        """Returns the verdict, or raises a ScorerError whose message opens with `what`."""


class JudgeScorer:
    name, file, takes_groups = JUDGE, None, False

    def __init__(self, source: VerdictSource, unstored: dict[str, Score] | None = None) -> None:
        self.source, self.pin = source, source.pin
        self._unstored = unstored or {}  # the scores that it got while it had no store, by their keys
        self._turns = WeakValueDictionary[str, threading.Lock]()  # a lock for each case that is being scored
        self._guard = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return JudgeScorer, (self.source, self._unstored)

    @staticmethod
    def of(settings: Judge) -> "JudgeScorer":
        if settings.url:
            from truetune.evaluation.scoring.judge.server import ServerJudge  # it imports requests

            return JudgeScorer(ServerJudge(settings.url, settings.model, settings.rubric))
        from truetune.evaluation.scoring.judge.local import LocalJudge

        return JudgeScorer(LocalJudge.of(settings.model, settings.revision, settings.rubric))

    def __call__(self, attempts: Sequence[Attempt], place: Place) -> list[Score]:
        [attempt] = attempts
        key = _key(self.pin, case_of(attempt))
        with self._guard:
            turn = self._turns.setdefault(key, threading.Lock())
        with turn:  # a thread with an equal answer waits here, and then finds the score
            if place.store is None:
                self._unstored[key] = self._verdict(key, attempt, place)
                return [self._unstored[key]]
            store = ScoreStore(place.store)
            with refusing(
                f"{place.store}: can't keep the judge's scores", "Make it a folder that you can write.", OSError
            ):
                return [store.read(key) or store.settle(key, self._verdict(key, attempt, place))]

    def _verdict(self, key: str, attempt: Attempt, place: Place) -> Score:
        if key in self._unstored:
            return self._unstored[key]
        place.raise_if_given_up()
        score = self.source.ask(case_of(attempt), f"{JUDGE}, on the row {quote(attempt.id)},", place)
        return Score(score.value, (score.reason or "")[:LONGEST_REASON].encode(errors="replace").decode())


@dataclass(frozen=True)
class ReplayedJudge:
    """Gives the scores that a run has stored, and asks no one."""

    pin: str
    store: Location
    makes_the_model: bool  # if not, a score may be missing, as from before the run's rubric was changed
    name, file, takes_groups = JUDGE, None, False

    def __call__(self, attempts: Sequence[Attempt], place: Place) -> list[Score]:
        [attempt] = attempts
        score = ScoreStore(self.store).read(_key(self.pin, case_of(attempt)))
        if score is None and self.makes_the_model:
            raise NotStored(
                f"{self.store} has no score for an answer to the row {quote(attempt.id)}: it was lost, "
                "or the run had another answer or another judge there"
            )
        return [score or Score(None)]


def _key(pin: str, case: Case) -> str:
    return hashlib.sha256(json.dumps([pin, case], sort_keys=True).encode()).hexdigest()

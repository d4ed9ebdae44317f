"""Finds scorers by their names, and has them score answers: several at a time, each within a time limit."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Protocol, TypeVar

from truetune.errors import InputError, nearest, quote, refusing, require_extra
from truetune.evaluation.scoring.attempt import Attempt, Score, picked_out
from truetune.evaluation.scoring.functions import ScoringFunction
from truetune.evaluation.scoring.judge.scorer import JudgeScorer, ReplayedJudge
from truetune.evaluation.scoring.metrics import METRICS, first_fault, score_with, set_up
from truetune.evaluation.scoring.place import Place
from truetune.job.schema import JUDGE, Scoring, names_a_reward_model

T = TypeVar("T")
TAKEN = ["loss", "perplexity", "accuracy", "unstopped", "name", "model", "id", "answer", "reference", "prompt"]
TAKEN += ["token_accuracy", "reasons", "probability", "macro_f1", "calibration_error"]
TAKEN += ["turns", "tool_calls", "failed_calls"]
CHECKED_TOGETHER = 256  # rows
LONGEST_BARE = 100  # characters of a reference that may stand for itself where the answer's pattern finds nothing


class Scorer(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def file(self) -> str | None:
        """The user's file that it comes from, if any."""

    @property
    def pin(self) -> str | None:
        """The hash of all that the user has defined it with; None for a built-in metric."""

    @property
    def takes_groups(self) -> bool:
        """Whether a call takes all the answers to one prompt, and not one answer."""

    def __call__(self, attempts: Sequence[Attempt], place: Place, /) -> list[Score]:
        """Scores the answers. Several threads call it at once."""


@dataclass(frozen=True)
class BuiltIn:
    name: str
    file = pin = None
    takes_groups = False

    def __call__(self, attempts: Sequence[Attempt], place: Place) -> list[Score]:
        what = f"{self.name}, on the row {quote(attempts[0].id)},"
        return [Score(place.call(partial(score_with, self.name, attempts[0]), what, _setup_of(self.name)))]


@dataclass(frozen=True)
class Own:
    function: ScoringFunction
    name: str
    file: str
    pin: str
    takes_groups: bool

    def __call__(self, attempts: Sequence[Attempt], place: Place) -> list[Score]:
        what = f"{self.file}:{self.name}, on the row {quote(attempts[0].id)},"
        return place.call(partial(self.function.score, attempts), what, self.function.load, self.pin)


@dataclass(frozen=True)
class Scorers:
    each: tuple[Scorer, ...]
    pattern: str | None  # its last match stands for an answer, and for a reference
    keys: tuple[str, str]  # what messages call the two: job keys or flags
    place: Place
    tries_judge: bool = False  # whether `check` may ask the judge. A command that resumes has done so before.
    is_replay: bool = False  # then it asks no scorer at all

    @staticmethod
    def of(
        metrics: Sequence[str],
        pattern: str | None,
        keys: tuple[str, str],
        settings: Scoring | None = None,
        judge: Scorer | None = None,
        tries_judge: bool = False,
    ) -> "Scorers":
        """Finds the metrics by their names, or as file.py:function. A `judge` takes the place of the settings' own."""
        settings = settings or Scoring()
        scorers = tuple(judge if judge and metric == JUDGE else _find(metric, keys[0], settings) for metric in metrics)
        names = [scorer.name for scorer in scorers]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise InputError(f"{keys[0]}: two metrics are named {repeated[0]}. Keep one, or rename the function.")
        with refusing(f"{keys[1]}: {quote(pattern)} isn't a regular expression", "Correct it.", re.error):
            re.compile(pattern or "")
        return Scorers(scorers, pattern, keys, Place(settings), tries_judge)

    @property
    def names(self) -> list[str]:
        return [scorer.name for scorer in self.each]

    def score(self, groups: Sequence[Sequence[Attempt]]) -> list[list[dict[str, Score]]]:
        """Returns each answer's scores by their names. A group is the answers to one prompt."""
        if self.pattern and self.each:
            groups = self.place.side_by_side([partial(self._picked_out, group) for group in groups])
        calls = [
            (scorer, number, batch)
            for number, group in enumerate(groups)
            if group
            for scorer in self.each
            for batch in ([range(len(group))] if scorer.takes_groups else [[index] for index in range(len(group))])
        ]
        found = self.place.side_by_side(
            [partial(_scores_of, scorer, [groups[number][index] for index in batch]) for scorer, number, batch in calls]
        )
        scores: list[list[dict[str, Score]]] = [[{} for _ in group] for group in groups]
        for (scorer, number, batch), some in zip(calls, found, strict=True):
            for index, score in zip(batch, some, strict=True):
                scores[number][index][scorer.name] = score
        return scores

    def check(self, perfect: Iterable[Attempt]) -> None:
        """Raises if some row could never be scored. It is given each row with its reference as the answer.

        It also has every scorer score the first, so that a mistake in one shows before any work is done.
        """
        rest = iter(perfect)
        built_in = [scorer.name for scorer in self.each if isinstance(scorer, BuiltIn)]
        try:
            is_first = True
            while self.each and (rows := list(islice(rest, CHECKED_TOGETHER))):
                picked = self._picked_out(rows, self.place) if self.pattern else rows
                for row, part in zip(rows, picked, strict=True):
                    self._check_pattern(row, part)
                for name in built_in:
                    if fault := self.place.call(partial(first_fault, name, picked), name, _setup_of(name)):
                        raise InputError(f"{self.keys[0]}: {fault}")
                if is_first:
                    is_first = False
                    untried = () if self.tries_judge else JudgeScorer | ReplayedJudge
                    tried = [each for each in self.each if not (self.is_replay or isinstance(each, untried))]
                    replace(self, each=tuple(tried)).score([rows[:1]])
        finally:
            self.place.pool.close()

    def _check_pattern(self, row: Attempt, picked: Attempt) -> None:
        reference = (row.reference or "").strip()
        if reference and not picked.answer and ("\n" in reference or len(reference) > LONGEST_BARE):
            raise InputError(
                f"{self.keys[1]}: {quote(self.pattern)} finds nothing in the reference of the row {quote(row.id)}, "
                f"{quote(reference)}. Make it match the references as well as the answers, or make them bare answers."
            )

    def _picked_out(self, attempts: Sequence[Attempt], place: Place) -> list[Attempt]:
        if not attempts:
            return []
        what = f"{self.keys[1]}: {quote(self.pattern)}, on the row {quote(attempts[0].id)} or one just after it,"
        return place.call(partial(picked_out, str(self.pattern), attempts), what)


def _scores_of(scorer: Scorer, attempts: Sequence[Attempt], place: Place) -> list[Score]:
    """Scores the answers. What a user's function or a reward model says is kept; a judge has a store of its own."""
    if isinstance(scorer, BuiltIn | JudgeScorer | ReplayedJudge):
        return scorer(attempts, place)
    about = ["score", scorer.name, scorer.pin, [(each.id, each.draw, each.tokens, each.answer) for each in attempts]]
    return list(map(Score, place.journal.get_or_make(about, lambda: [each.value for each in scorer(attempts, place)])))


@functools.cache
def _setup_of(metric: str) -> Callable[[], object]:
    return partial(set_up, metric)


def _find(metric: str, key: str, settings: Scoring) -> Scorer:
    file, colon, name = metric.rpartition(":")
    if metric == JUDGE:
        if not settings.judge:
            fix = "Add --judge-model and --rubric" if key.startswith("--") else "Add scoring.judge: {model, rubric}"
            raise InputError(f"{key}: judge needs a model and a rubric. {fix}, and the URL if a server has the model.")
        return JudgeScorer.of(settings.judge)
    if names_a_reward_model(metric):
        from truetune.evaluation.scoring.reward_model import RewardScorer

        return RewardScorer.of(metric, key)
    if not colon:
        known = [*METRICS, JUDGE]
        if metric not in METRICS:
            fix = f"Did you mean {match}?" if (match := nearest(metric, known)) else "Name a known one."
            raise InputError(
                f"{key}: {quote(metric)} is no metric. {fix} They are {', '.join(known)} and file.py:function. "
                "A reward model is named by a path with a slash."
            )
        if package := METRICS[metric].package:
            require_extra(metric, package, f"{key}: {metric}")
        return BuiltIn(metric)
    if name in TAKEN or name.startswith("loss_") or not (name.isidentifier() and name.isascii()):
        raise InputError(
            f"{key}: {quote(name)} can't be a metric's name, which is in ASCII and is none of Truetune's own. "
            "Rename the function."
        )
    function = ScoringFunction.read(metric, key)
    return Own(function, name, file, function.pin, _takes_groups(function, settings.timeout_seconds))


@functools.cache
def _takes_groups(function: ScoringFunction, seconds: float) -> bool:
    """Loads the file, once for all of a sweep's trials."""
    place = Place(Scoring(timeout_seconds=seconds))
    try:
        return place.call(function.load, f"{function.file}: loading it", function.load)
    finally:
        place.pool.close()

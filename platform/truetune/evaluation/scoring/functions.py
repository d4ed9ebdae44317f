"""Calls a user's own function, inside a scorer's process. It may take one answer, or TRL's batch of `completions`."""

import asyncio
import functools
import inspect
import math
import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any

from truetune.errors import quote
from truetune.evaluation.scoring.attempt import Attempt, Score, ScorerError
from truetune.job.user_code import UserFunction, describe_error

MAX_SCORE = 1e100  # so that no sum overflows
KEYWORDS = ("prompt", "answer", "reference", "metadata", "reasoning", "messages")
THINK_END = "</think>"


class ScoringFunction(UserFunction):
    """A user's function that scores answers."""

    error_kind = ScorerError

    def load(self) -> bool:
        """Runs the file, and returns whether the function takes a batch."""
        return not {"completions", "completion_ids"}.isdisjoint(_parameters(self.resolve()))

    def score(self, attempts: Sequence[Attempt]) -> list[Score]:
        """Scores one answer, or if the function takes a batch, one prompt's answers."""
        where = f"{self.file}:{self.name}, on the row {quote(attempts[0].id)},"
        if not self.load():
            offered = _keywords(attempts[0], _looks_for_the_tag(self.resolve()))
            return [Score(self._number(self._call(offered, where), where))]
        values = self._call(_batch_keywords(attempts), where)
        if (
            isinstance(values, str | dict)
            or not hasattr(values, "__iter__")
            or len(values := list(values)) != len(attempts)
        ):
            raise ScorerError(
                f"{where} returned {_shown(values)}. Make it return one number for each completion.", self.pin
            )
        return [Score(None if value is None else self._number(value, where)) for value in values]

    def _call(self, offered: dict[str, Any], where: str) -> Any:
        parameters = _parameters(self.resolve())
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        for name, each in parameters.items():
            if (
                name not in offered
                and each.default is each.empty
                and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
            ):
                fix = f"It may name any of {', '.join(offered)}."
                fix += f" If {name} is a column, import the rows with --keep {name}." if self.load() else ""
                raise ScorerError(f"{where} names {name}, which it can't be given. {fix}", self.pin)
        try:
            return finished(
                self.resolve()(**{name: x for name, x in offered.items() if takes_any or name in parameters})
            )
        except BaseException as error:  # also sys.exit(), and a cancelled task
            raise ScorerError(f"{where} raised {describe_error(error, self.file)}. Correct it.", self.pin) from None

    def _number(self, value: Any, where: str) -> float:
        if getattr(value, "ndim", None) == 0:  # a scalar of NumPy's or torch's
            value = value.item()
        if not (isinstance(value, numbers.Real) and abs(value) < MAX_SCORE):  # type: ignore[operator]
            raise ScorerError(
                f"{where} returned {_shown(value)}. Make it return a finite number for any answer.", self.pin
            )
        return float(value)


def finished(result: Any) -> Any:
    """Returns what a user's function has returned, after waiting for it if the function is async."""
    return _event_loop().run_until_complete(result) if inspect.isawaitable(result) else result


def _said(attempt: Attempt) -> list[dict[str, Any]]:
    """Returns the messages after the prompt's."""
    return list(attempt.turns) or [{"role": "assistant", "content": attempt.written}]


def _keywords(attempt: Attempt, wants_tags: bool) -> dict[str, Any]:
    answer = attempt.written if wants_tags else attempt.answer
    asked = attempt.context or [{"role": "user", "content": attempt.prompt}]
    messages = [*asked, *_said(attempt)]
    values = attempt.prompt, answer, attempt.reference, attempt.metadata, attempt.reasoning, messages
    return dict(zip(KEYWORDS, values, strict=True))


def _batch_keywords(attempts: Sequence[Attempt]) -> dict[str, Any]:
    """Returns what TRL gives a reward function. A row's metadata stands for the data set's other columns."""
    columns = {name: [each.metadata.get(name) for each in attempts] for name in attempts[0].metadata}
    completions = [_said(x) if x.context else x.written for x in attempts]
    return {
        "reference": [each.reference for each in attempts],
        **columns,
        "prompts": [each.context or each.prompt for each in attempts],
        "completions": completions,
        "completion_ids": [list(each.tokens) for each in attempts],
    }


@functools.cache
def _looks_for_the_tag(function: Callable[..., Any]) -> bool:
    """Returns whether the function's code, or a constant or a helper that it names, holds THINK_END."""
    seen: set[int] = set()

    def holds(thing: object, names: dict[str, Any]) -> bool:
        if id(thing) in seen:
            return False
        seen.add(id(thing))
        if isinstance(thing, str | re.Pattern):
            return THINK_END in str(getattr(thing, "pattern", thing)).replace("\\", "")
        if inspect.isfunction(thing):
            return thing.__globals__ is names and holds(thing.__code__, names)
        if inspect.iscode(thing):
            return any(holds(each, names) for each in (*thing.co_consts, *map(names.get, thing.co_names)))
        return isinstance(thing, tuple | list) and any(holds(each, names) for each in thing)

    function = inspect.unwrap(function)
    seen.add(id(function.__doc__))
    return holds(function, getattr(function, "__globals__", {}))


@functools.cache
def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(function).parameters)


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop serves all of a process's calls, so that a client that a file makes once keeps working."""
    return asyncio.new_event_loop()


def _shown(value: object) -> str:
    if isinstance(value, float) and math.isnan(value):
        return "NaN"
    if isinstance(value, numbers.Real) and abs(value) >= MAX_SCORE:  # type: ignore[operator]
        return f"a number beyond {MAX_SCORE:g}"
    try:
        return quote(value)
    except (TypeError, ValueError):  # such as a dict whose keys JSON can't hold
        return f"a {type(value).__name__}"

"""The built-in task metrics. Each compares a model's answer with the reference, and gives a score from 0 to 1."""

import importlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from truetune.errors import quote
from truetune.evaluation.scoring.attempt import Attempt

# A minus counts unless it joins two things, as in 3-4. Commas count only between groups of three digits.
_NUMBER = re.compile(r"((?<![\w)])[-\u2212]\$?)?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)", re.ASCII)


def exact_match(answer: str, reference: str) -> float:
    return answer.strip() == reference.strip()


def number(answer: str, reference: str) -> float:
    """Whether the last numbers of the two have one value."""
    return (found := last_number(answer)) is not None and found == last_number(reference)


def f1(answer: str, reference: str) -> float:
    """The F1 of their words, as SQuAD counts them: in lower case, with no punctuation and no a, an or the."""
    ours, theirs = _words(answer), _words(reference)
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total()) if ours or theirs else 1


def chrf(answer: str, reference: str) -> float:
    """sacrebleu's chrF of one sentence, divided by 100."""
    from sacrebleu import sentence_chrf

    return sentence_chrf(answer, [reference]).score / 100


def valid_json(answer: str, reference: str) -> float:
    return parsed(answer) is not None


def same_json(answer: str, reference: str) -> float:
    return (found := parsed(answer)) is not None and found == parsed(reference)


def last_number(text: str) -> Decimal | None:
    for sign, digits in _NUMBER.findall(text)[-1:]:
        return Decimal("-" * bool(sign) + digits.replace(",", ""))
    return None


def parsed(text: str) -> list[Any] | None:
    """Returns the text's JSON value in a list, or None. Numbers are tagged, since to Python true equals 1."""

    def tagged(digits: str) -> tuple[Decimal]:
        return (Decimal(digits),)

    try:
        return [json.loads(text, parse_int=tagged, parse_float=tagged, parse_constant=int)]  # int refuses NaN
    except (ValueError, RecursionError, ArithmeticError):
        return None


def _words(text: str) -> Counter[str]:
    kept = "".join(char for char in text.lower() if not _is_punctuation(char))
    return Counter(word for word in kept.split() if word not in ("a", "an", "the"))


def _is_punctuation(char: str) -> bool:
    return unicodedata.category(char)[0] in ("PS" if char.isascii() else "P")


@dataclass(frozen=True)
class Metric:
    score: Callable[[Attempt], float]
    # Says why no answer to a row could be scored, as what the metric needs, such as "a number"; or gives None.
    lacks: Callable[[Attempt], str | None] = lambda row: None
    needs_reference: bool = True
    package: str | None = None  # which the extra of the metric's name installs
    companions: tuple[str, ...] = ()  # metrics that an evaluation reports beside it


def _of_texts(compare: Callable[[str, str], float]) -> Callable[[Attempt], float]:
    return lambda attempt: compare(attempt.answer, attempt.reference or "")


def _unless(read: Callable[[str], object], needed: str) -> Callable[[Attempt], str | None]:
    return lambda row: needed if read(row.reference or "") is None else None


METRICS = {
    "exact_match": Metric(_of_texts(exact_match)),
    "number": Metric(_of_texts(number), _unless(last_number, "a number")),
    "f1": Metric(_of_texts(f1)),
    "chrf": Metric(_of_texts(chrf), package="sacrebleu"),
    "valid_json": Metric(_of_texts(valid_json), needs_reference=False),
    "json": Metric(_of_texts(same_json), _unless(parsed, "JSON")),
}


def with_companions(names: Sequence[str]) -> list[str]:
    """Returns the metrics that an evaluation reports when it is asked for these."""
    more = (each for name in names if name in METRICS for each in METRICS[name].companions if each not in names)
    return [*names, *dict.fromkeys(more)]


def set_up(name: str) -> None:
    """Imports a metric's library, which the time limit of a score shouldn't have to cover."""
    if package := METRICS[name].package:
        importlib.import_module(package)


def score_with(name: str, attempt: Attempt) -> float:
    return float(METRICS[name].score(attempt))


def first_fault(name: str, rows: Sequence[Attempt]) -> str | None:
    """Returns why the metric can't score one of the rows, and the fix; or None if it can score them all."""
    metric = METRICS[name]
    for row in rows:
        if row.reference is None and metric.needs_reference:
            return (
                f"{name} compares an answer with a reference, but the row {quote(row.id)} is a prompt alone. "
                "Import the rows with --target, or score them with a function of your own."
            )
        if needed := metric.lacks(row):
            return (
                f"{name} needs {needed}, but the reference of the row {quote(row.id)} is {quote(row.reference)}. "
                "Correct the row, or choose another metric."
            )
    return None

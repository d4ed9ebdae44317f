"""The built-in task metrics. Each compares a model's answer with the reference, and gives a score from 0 to 1."""

import importlib
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from truetune.errors import quote
from truetune.evaluation.scoring import tool_metrics
from truetune.evaluation.scoring.attempt import Attempt
from truetune.evaluation.scoring.expressions import expression, same_expression
from truetune.evaluation.scoring.json_values import json_in, same_value
from truetune.evaluation.scoring.quantities import last_quantity


def exact_match(answer: str, reference: str) -> float:
    return _canonical(answer) == _canonical(reference)


def number(answer: str, reference: str) -> float:
    """Returns whether the last quantities of the two are equal."""
    given, right = last_quantity(answer), last_quantity(reference)
    return given is not None and right is not None and given.equals(right)


def f1(answer: str, reference: str) -> float:
    """Returns the F1 of their words. A reference without words, such as "+", has to be matched exactly."""
    from truetune.evaluation.scoring.words import words

    given, right = Counter(words(answer)), Counter(words(reference))
    if not right:
        return bool(answer.strip()) and exact_match(answer, reference)
    return 2 * (given & right).total() / (given.total() + right.total())


def chrf(answer: str, reference: str) -> float:
    """Returns sacrebleu's chrF of one sentence, divided by 100."""
    from sacrebleu import sentence_chrf

    return sentence_chrf(_canonical(answer), [_canonical(reference)]).score / 100


def valid_json(answer: str, reference: str) -> float:
    return json_in(answer) is not None


def same_json(answer: str, reference: str) -> float:
    return (found := json_in(answer)) is not None and same_value(found, json_in(reference))


def _canonical(text: str) -> str:
    """Returns the text without differences that no reader sees: outer space, line endings and how é is encoded."""
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").strip()


@dataclass(frozen=True)
class Metric:
    score: Callable[[Attempt], float | None]  # None if it doesn't apply to the row
    # Says why no answer to a row could be scored, and the fix, in words that follow the metric's name; or gives None.
    fault: Callable[[Attempt], str | None] = lambda row: None
    needs_reference: bool = True
    package: str | None = None  # which the extra of the metric's name installs
    companions: tuple[str, ...] = ()  # metrics that an evaluation reports beside it
    reads_calls: bool = False  # whether its attempts need a `call_syntax`


def _of_texts(compare: Callable[[str, str], float]) -> Callable[[Attempt], float]:
    return lambda attempt: compare(attempt.answer, attempt.reference or "")


def _needs(
    needed: str, read: Callable[[str], object], other: str = "another metric"
) -> Callable[[Attempt], str | None]:
    """Returns the `fault` of a metric whose references `read` must be able to read."""

    def fault(row: Attempt) -> str | None:
        if read(row.reference or "") is not None:
            return None
        return (
            f"needs {needed}, but the reference of the row {quote(row.id)} is {quote(row.reference)}. "
            f"Correct the row, or choose {other}."
        )

    return fault


def _of_calls(score: Callable[[Attempt], float]) -> Metric:
    companions = "invented_tools", "invalid_arguments"
    return Metric(score, tool_metrics.reference_fault, companions=companions, reads_calls=True)


METRICS = {
    "exact_match": Metric(_of_texts(exact_match)),
    "number": Metric(
        _of_texts(number),
        _needs("a number", last_quantity, "another metric: math compares expressions, intervals and tuples"),
    ),
    "math": Metric(
        _of_texts(same_expression),
        _needs("an expression that math-verify can parse", expression),
        package="math_verify",
    ),
    "f1": Metric(_of_texts(f1)),
    "chrf": Metric(_of_texts(chrf), package="sacrebleu"),
    "valid_json": Metric(_of_texts(valid_json), needs_reference=False),
    "json": Metric(_of_texts(same_json), _needs("JSON", json_in)),
    "tool_name": _of_calls(tool_metrics.tool_name),
    "tool_call": _of_calls(tool_metrics.tool_call),
    "invented_tools": Metric(
        tool_metrics.invented_tools, tool_metrics.syntax_fault, needs_reference=False, reads_calls=True
    ),
    "invalid_arguments": Metric(
        tool_metrics.invalid_arguments, tool_metrics.tools_fault, needs_reference=False, reads_calls=True
    ),
}


def with_companions(names: Sequence[str]) -> list[str]:
    """Returns the metrics that an evaluation reports when it is asked for these."""
    more = (each for name in names if name in METRICS for each in METRICS[name].companions if each not in names)
    return [*names, *dict.fromkeys(more)]


def set_up(name: str) -> None:
    """Imports a metric's library, which the time limit of a score shouldn't have to cover."""
    if package := METRICS[name].package:
        importlib.import_module(package)


def score_with(name: str, attempt: Attempt) -> float | None:
    score = METRICS[name].score(attempt)
    return None if score is None else float(score)


def first_fault(name: str, rows: Sequence[Attempt]) -> str | None:
    """Returns why the metric can't score one of the rows, and the fix; or None if it can score them all."""
    metric = METRICS[name]
    for row in rows:
        if row.reference is None and metric.needs_reference:
            return (
                f"{name} compares an answer with a reference, but the row {quote(row.id)} is a prompt alone. "
                "Import the rows with --target, or score them with a function of your own."
            )
        if fault := metric.fault(row):
            return f"{name} {fault}"
    return None

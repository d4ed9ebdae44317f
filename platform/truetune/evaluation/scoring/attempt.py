"""What a scorer is given, and what it gives back. A scorer's process imports it, so it imports nothing heavy."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from truetune.errors import InputError
from truetune.evaluation.scoring.call_syntax import CallSyntax


@dataclass(frozen=True)
class Attempt:
    """One answer to one row."""

    id: str
    prompt: str  # a pair's prompt, or a conversation's last message
    answer: str  # the part that is scored: what follows any reasoning, or what the answer's pattern picks out of that
    reference: str | None  # None for a prompt alone
    metadata: dict[str, Any] = field(default_factory=dict)
    written: str = ""  # all that the model wrote, but for its stop token
    reasoning: str | None = None  # without its tags; None unless the model closed it
    tokens: Sequence[int] = ()
    context: list[dict[str, Any]] | None = None  # a conversation's messages before the answer
    tools: list[dict[str, Any]] | None = None
    calls: list[dict[str, Any]] | None = None  # the reference's tool calls, each with its name and arguments
    call_syntax: CallSyntax | None = None  # how the model's template writes a call, if a metric needs to know
    has_stopped: bool = True  # False if the answer was cut off
    draw: int = 0  # its place among the answers to its prompt
    turns: Sequence[dict[str, Any]] = ()  # of an episode: its messages after the context. The last is the answer.


@dataclass(frozen=True)
class Score:
    value: float | None  # None if the scorer doesn't apply to the row
    reason: str | None = None  # a judge's


class ScorerError(InputError):
    """A scorer raised, returned no number or ran out of time. `pin` is its hash, if it is the user's to correct."""

    def __init__(self, message: str, pin: str | None = None) -> None:
        super().__init__(message)
        self.pin = pin


def picked_out(pattern: str, attempts: Sequence[Attempt]) -> list[Attempt]:
    """Returns the attempts with the pattern's last match, or that match's group 1, as each answer and reference.

    An answer with no match is empty. A reference with none stays whole, as a bare "17" beside "\\boxed{17}" must.
    """

    def last_match(text: str) -> str:
        matches = list(re.finditer(pattern, text))
        return (matches[-1][min(1, matches[-1].re.groups)] or "") if matches else ""

    return [
        replace(each, answer=last_match(each.answer), reference=last_match(each.reference or "") or each.reference)
        for each in attempts
    ]

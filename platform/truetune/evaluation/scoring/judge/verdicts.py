"""Reads the score and the reason out of what a judge wrote."""

import json
import re
from dataclasses import dataclass
from typing import Any

from truetune.evaluation.scoring.attempt import Score

LONGEST_REPLY = 20_000  # characters, after any reasoning

_NUMBER = r"[-+\u2212]?(?:\d+(?:[.,]\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_VALUE = rf"(?P<number>{_NUMBER})(?:[* ]*(?:/|out of) *(?P<top>{_NUMBER})|(?P<percent> ?%))?"
_BARE = re.compile(rf"[\s*`\[]*{_VALUE}[\s*`\].]*")
_LABELLED = re.compile(rf"""\b(?:score|rating)["'*]*(?P<link>(?: *[:=]| is)[\s"'*\[]*){_VALUE}""", re.IGNORECASE)
_SENTENCE_END = re.compile(r"[.!](?!\d)|\n|\breason", re.IGNORECASE)
_DECODER = json.JSONDecoder(strict=False)  # judges break lines inside strings


class UnreadableReply(Exception):
    """A reply holds no verdict that can be trusted. The text says why, and follows "the reply"."""


@dataclass(frozen=True)
class _Stated:
    """A score that a text states."""

    value: float | None  # None unless it is a number from 0 to 1
    reason: str | None
    opens_a_line: bool


def read_verdict(reply: str, answer: str = "") -> Score:
    """Returns the verdict in a judge's reply. One that the judge merely quotes from the `answer` doesn't count."""
    text = _after_reasoning(reply.strip())
    if len(text) > LONGEST_REPLY:
        raise UnreadableReply(f"is over {LONGEST_REPLY:,} characters")
    bare = _BARE.fullmatch(text)
    stated = [_Stated(_value(bare), None, True)] if bare else _stated_in(text)
    forged = {each.value for each in _stated_in(answer)}
    own = [each for each in stated if each.value not in forged] or [each for each in stated if each.opens_a_line]
    own = [each for each in own if each.reason is not None] or own  # prose beside a whole verdict is comment
    if not own:
        raise UnreadableReply("has no score")
    if len({each.value for each in own}) > 1:
        raise UnreadableReply("has several scores")
    if own[-1].value is None:
        raise UnreadableReply("has a score that is no number from 0 to 1")
    return Score(own[-1].value, own[-1].reason or text)


def _after_reasoning(reply: str) -> str:
    try:
        _DECODER.decode(reply)
    except (ValueError, RecursionError):
        text = reply.rpartition("</think>")[2].strip()
        return "" if text.startswith("<think>") else text
    return reply  # a tag in it is a part of the reason


def _stated_in(text: str) -> list[_Stated]:
    """Returns each JSON object with a score, and each such phrase as "Score: 0.8" outside those objects."""
    stated, prose, end = [], "", 0
    for brace in re.finditer(r'\{\s*"', text):
        if brace.start() < end:
            continue
        try:
            found, its_end = _DECODER.raw_decode(text, brace.start())
        except (ValueError, RecursionError):
            continue
        fields = {name.lower(): value for name, value in found.items()}
        if "score" in fields:
            reason = next(
                (str(fields[name]) for name in ("reason", "reasoning", "explanation") if name in fields), None
            )
            stated.append(_Stated(_field_value(fields["score"]), reason, _opens_a_line(text, brace.start())))
            prose, end = f"{prose}{text[end : brace.start()]}...", its_end
    prose += text[end:]
    phrases = _LABELLED.finditer(prose)
    return stated + [_Stated(_phrase_value(x), None, _opens_a_line(prose, x.start())) for x in phrases]


def _phrase_value(found: re.Match[str]) -> float | None:
    """Returns None if what follows may give the number another meaning, as in "Score: 1 (on a scale of 1 to 5)"."""
    line = found.string[found.end() : found.end() + 200].partition("\n")[0]
    rest = line if "\n" in found["link"] else _SENTENCE_END.split(line)[0]  # "Score:" may head a numbered list
    is_label = "\n" not in found["link"] and "is" not in found["link"].lower()
    doubt = r"(?i)\d|\b(?:out of|scale|stars?)\b" if is_label else r"\w"
    return None if re.search(doubt, rest) else _value(found)


def _opens_a_line(text: str, position: int) -> bool:
    before = text[text.rfind("\n", 0, position) + 1 : position]
    return before.strip(" *#`-").lower() in ("", "json", "final")


def _field_value(score: Any) -> float | None:
    found = _BARE.fullmatch(str(score)) if isinstance(score, str | int | float) else None
    return _value(found) if found else None


def _value(found: re.Match[str]) -> float | None:
    number, top = (float((found[x] or "1").replace(",", ".").replace("\u2212", "-")) for x in ("number", "top"))
    return abs(number) if 0 <= number <= 1 and top == 1 and not found["percent"] else None

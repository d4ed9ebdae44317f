"""Reads the JSON in an answer, and compares JSON values."""

import json
import re
import unicodedata
from decimal import Decimal
from typing import Any

# A fence closes at the end of a line, where no JSON string can hold one.
_FENCED = re.compile(
    r"""
    (?P<fence> `{3,9}+ | ~{3,9}+ ) [ ]? (?P<language> [A-Za-z]\w*+ )?
    (?P<code> .*? )
    (?: (?P<closed> (?P=fence) [ \t\r]*+ $ ) | \Z )
    """,
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)


def json_in(text: str) -> list[Any] | None:
    """Returns, in a list, the JSON value that the text is or that its last code block holds; or else None."""
    if (whole := _parsed(text.strip().removeprefix("\N{BYTE ORDER MARK}"))) is not None:
        return whole
    blocks = [found for found in _FENCED.finditer(text) if (found["language"] or "json").lower().startswith("json")]
    if blocks := [found for found in blocks if found["language"]] or blocks:
        return _parsed(blocks[-1]["code"]) if blocks[-1]["closed"] else None
    inline = re.fullmatch("`([^`]+)`", text.strip())
    return _parsed(inline[1]) if inline else None


def same_value(one: Any, other: Any) -> bool:
    """Returns whether two JSON values are equal. 1 equals 1.0, but unlike in Python it doesn't equal true."""
    pending = [(one, other)]  # not recursion, since JSON may be nested more deeply than calls
    while pending:
        one, other = map(_composed, pending.pop())
        if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
            pending += [(one[key], other[key]) for key in one]
        elif isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
            pending += zip(one, other, strict=True)
        elif isinstance(one, bool) != isinstance(other, bool) or one != other:
            return False
    return True


def _composed(value: Any) -> Any:
    """Returns a string, or an object's keys, in Unicode's composed form."""
    if isinstance(value, dict):
        return {_composed(key): each for key, each in value.items()}
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def _parsed(text: str) -> list[Any] | None:
    try:
        return [json.loads(text, parse_int=Decimal, parse_float=Decimal, parse_constant=int)]  # int refuses NaN
    except (ValueError, RecursionError, ArithmeticError):
        return None

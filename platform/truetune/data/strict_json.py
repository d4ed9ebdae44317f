"""Parses one line of JSON, refusing what parsers disagree on, such as repeated keys and NaN."""

import json
import math
from collections import Counter
from typing import Any, NoReturn

from truetune.errors import ManifestError, message_of, quote

MAX_DEPTH = 64
TOO_DEEP = f"the row is nested over {MAX_DEPTH} deep, the limit. Flatten it."


class RowError(Exception):
    """An invalid row. The message reads `problem. fix`; the caller adds the file and the line.

    If only `problem` is given, it is the whole message, and says the fix itself.
    """

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(message_of(problem, fix))
        self.problem = problem
        self.fix = fix

    def at(self, place: str) -> ManifestError:
        """Returns the error for the user, given the row's place, such as `train.jsonl line 41`."""
        return ManifestError(self.problem, self.fix, place)


def parse_object(line: bytes) -> dict[str, Any]:
    try:
        text = line.decode()
    except UnicodeDecodeError as error:
        raise RowError(
            f"byte {error.start + 1} (0x{line[error.start]:02x}) isn't UTF-8. Save the file as UTF-8."
        ) from None
    if not text.strip():
        raise RowError("the row is blank. Delete the line.")
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise RowError(
            f"invalid JSON at character {error.pos + 1}, {quote(text[error.pos :], 24)} "
            f"({error.msg.removesuffix(' at')}). Write one JSON object a line, in UTF-8, with LF or CRLF."
        ) from None
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    if not isinstance(value, dict):
        raise RowError(f"the row is {kind(value)}, not an object. Write one JSON object a line.")
    if text.count("{") + text.count("[") > MAX_DEPTH and is_too_deep(value):
        raise RowError(TOO_DEEP)
    return value


def is_too_deep(value: dict[str, Any]) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = (item for parent in level for item in (parent.values() if type(parent) is dict else parent))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True


def canonical(value: dict[str, Any]) -> bytes:
    """Serialises to UTF-8 JSON with sorted keys, no spaces and no ASCII escaping. Refuses a lone surrogate."""
    text = _ENCODER.encode(value)
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise RowError(
            f"\\u{ord(text[error.start]):04x} is a lone surrogate, half of a character. "
            "Restore the character or delete the escape."
        ) from None


def kind(value: Any) -> str:
    """Returns the name of a value's JSON type for a message, such as "an array"."""
    names = {dict: "an object", list: "an array", str: "a string", bool: "a boolean", type(None): "null"}
    return names.get(type(value), "a number")


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise RowError(f"the key {quote(key)} is repeated. Keep one of them.")
    return value


def _float(text: str) -> float:
    value = float(text)
    if math.isinf(value):
        raise RowError(f"the number {text[:24]} overflows. Write it as a string.")
    return value


def _int(text: str) -> int:
    _float(text)  # refuses one that overflows a float
    return int(text)


def _constant(name: str) -> NoReturn:
    raise RowError(f"{name} isn't a JSON number. Write null or a string.")


_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys, parse_float=_float, parse_int=_int, parse_constant=_constant)
_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"), ensure_ascii=False)

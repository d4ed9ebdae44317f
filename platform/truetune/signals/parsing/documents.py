"""Collects JSON that spans lines, and finds the records in JSON that holds a whole history."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from truetune.signals.parsing.exports import tag_in
from truetune.signals.parsing.quantities import standard_name

MAX_DOCUMENT = 2**28  # characters
HISTORY = "log_history"  # where Hugging Face's Trainer keeps its records
START = re.compile(r'\s*(?:\{\s*"|\[\s*(?:\{|\[\s*\d))')  # of a line that may be a whole history
_OPENING = re.compile(r'[{\[]|(?:\{\s*"|\[\s*[{\[]).*[{\[]|\[\s*[{\[].*,')
_PART = re.compile(r'\s*(?:["{}\],]|\[\s*(?:$|["{\[\]]|[-\d.eE+]+\s*[,\]])|[-+.\w]+\s*,?\s*$)')
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?')


@dataclass(slots=True)
class LoggedDocument:
    """The lines so far of a JSON value that is printed over several."""

    lines: list[str] = field(default_factory=list)
    depth: int = 0
    _length: int = 0

    def take(self, line: str) -> bool:
        """Adds the line if it can be part of the value, and returns whether it did. At depth 0, the value is whole."""
        if self._length > MAX_DOCUMENT or not _PART.match(line):
            return False
        self.lines.append(line)
        self._length += len(line)
        if "{" in line or "}" in line or "[" in line or "]" in line:
            bare = _STRING.sub("", line)
            self.depth += bare.count("{") + bare.count("[") - bare.count("}") - bare.count("]")
        return True


def opens_document(text: str) -> bool:
    return text[-1:] in "{[," and bool(_OPENING.fullmatch(text))


def parse_json(text: str) -> Any:
    """Returns the value, or None if the text isn't JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def is_history(text: str) -> bool:
    """Returns whether text that isn't valid JSON was meant as a history, whose numbers prose would misread."""
    return f'"{HISTORY}"' in text or bool(re.match(r'\[\s*(?:\{\s*"|\[\s*\d{10})', text))


def history_in(value: Any, file_name: str) -> tuple[list[dict[str, Any]], list[str]] | None:
    """Returns the records of a history, and any doubts, or None if the value is not one."""
    if isinstance(value, dict):
        if isinstance(value.get(HISTORY), list):
            return [entry for entry in value[HISTORY] if isinstance(entry, dict)], []
        columns = list(value.values())  # as in Keras's History
        is_table = all(isinstance(each, list) and len(each) == len(columns[0]) > 0 for each in columns)
        if is_table and any(standard_name(key) == "loss" for key in value):
            return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)], []
    elif isinstance(value, list) and value:
        if all(isinstance(entry, dict) for entry in value):
            return value, []
        if all(map(_is_scalar, value)):
            tag, doubts = tag_in(file_name)
            return [{"timestamp": at, "step": step, tag: number} for at, step, number in value], doubts
    return None


def _is_scalar(entry: Any) -> bool:
    """Returns whether this is TensorBoard's [wall time, step, value]."""
    match entry:
        case [float(at) | int(at), int() | float(), _]:
            return at > 1e8
    return False

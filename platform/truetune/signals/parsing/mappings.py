"""Splits dicts into their numbers and the rest, and parses them from JSON, printed dicts and table rows."""

import json
import re
from typing import Any

from truetune.signals.event import Event, is_finite
from truetune.signals.parsing.phrases import NUMBER
from truetune.signals.parsing.prefixes import given_seconds
from truetune.signals.parsing.shapes import KNOWN, table_cells
from truetune.signals.parsing.topics import CONFIG, LEVELS
from truetune.signals.parsing.values import plain_data

SPECIAL = frozenset(["timestamp", "time", "component", "source", "event_type", "type", "level", "levelname"])
MAX_NUMBERS = 500
_MESSAGE_KEYS = ("message", "msg", "event", "phase", "split", "mode", "stage", "prefix")  # they say what it is about
_NUMERIC = re.compile(r"-?(?:(?:\d{1,20}\.?\d{0,30}|\.\d{1,30})(?:e[-+]?\d{1,3})?|nan|inf)", re.I | re.ASCII)
_FLOAT = frozenset([float])
_decode = json.JSONDecoder().raw_decode


def parse_mapping(text: str) -> dict[str, Any] | None:
    """Parses a line of JSON or a printed dict. Returns None if JSON can't hold it, so that it is read as text."""
    try:
        value, end = _decode(text if '"' in text else text.replace("'", '"'))
    except (ValueError, RecursionError):
        return None
    if end < len(text):
        return None
    return plain_data(value) if len(text) > 200 and text.count("{") + text.count("[") > 8 else value


def table_row(header: list[str], text: str) -> dict[str, Any] | None:
    """Returns the line's cells by column name, or None if it is not a row of the table with this header."""
    cells = table_cells(text) if text[:1] in "0123456789|" else []
    if len(cells) == len(header) and _NUMERIC.fullmatch(cells[0]):
        return {name: cell for name, cell in zip(header, cells, strict=True) if cell}
    return None


def as_event(given: dict[str, Any]) -> Event | None:
    """Returns the event that the dict holds, if it has the form that `Event.to_json` writes."""
    match given:
        case {"timestamp": at, "component": str(component), "event_type": str(kind), "data": dict(data)}:
            return Event(at, component, kind, data) if is_finite(at) else None
    return None


def take_special(given: dict[str, Any]) -> dict[str, Any]:
    """Removes the dict's own timestamp, component and event type, and returns them with its log level."""
    stated: dict[str, Any] = {}
    for key in ("timestamp", "time"):
        at = given_seconds(given.get(key))
        # Beside a loss, a small time is how long the step took.
        if at is not None and (key == "timestamp" or at > 1e8 or not any("loss" in other for other in given)):
            stated["timestamp"] = at
            del given[key]
            break
    for name, keys in (("component", ("component", "source")), ("event_type", ("event_type", "type"))):
        if key := next((key for key in keys if isinstance(given.get(key), str) and given[key]), ""):
            stated[name] = given.pop(key)
    stated["level"] = LEVELS.get(str(given.get("level") or given.get("levelname")).upper())
    return stated


def numbers_of(given: dict[str, Any]) -> tuple[dict[str, float], dict[str, Any], str]:
    """Returns the dict's numbers (also quoted ones, and those one level down), its other items, and its message."""
    if _FLOAT.issuperset(map(type, given.values())) and len(given) < 20 and max(map(len, given), default=0) < 200:
        return given, {}, ""  # as most are
    numbers: dict[str, float] = {}
    rest: dict[str, Any] = {}
    message = ""
    for key, value in given.items():
        kind = type(value)
        if kind is str and _NUMERIC.fullmatch(value) and not (value[0] == "0" and value[1:2].isdigit()):
            value = int(value) if value.isdigit() else float(value)
        elif kind is not float and not (kind is int and abs(value) < 1e300):
            rest[f"{key}_text" if key in KNOWN else key] = value
            if kind is dict:
                message += f" {key[:40]}" * (key.lower() in CONFIG.split())
                numbers |= {
                    f"{key}/{name}": item for name, item in value.items() if type(item) is float or is_finite(item)
                }
            elif kind is str and key in _MESSAGE_KEYS:
                message += " " + NUMBER.sub("", value[:200])
            continue
        numbers[key] = value
    if len(numbers) > MAX_NUMBERS or sum(map(len, numbers)) > 40 * MAX_NUMBERS:  # too many to remember as a shape
        kept = {key: numbers.pop(key) for key in [key for key in numbers if len(key) < 40][:MAX_NUMBERS]}
        numbers, rest = kept, rest | {key: value for key, value in numbers.items() if key not in KNOWN}
    return numbers, rest, message

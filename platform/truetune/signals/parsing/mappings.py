"""Splits dicts into their numbers and the rest, and parses them from JSON and printed dicts."""

import json
from typing import Any

from truetune.signals.event import is_finite
from truetune.signals.parsing.exports import METRIC_KEYS
from truetune.signals.parsing.names import KNOWN
from truetune.signals.parsing.phrases import NUMBER
from truetune.signals.parsing.prefixes import TIME_KEYS, given_seconds
from truetune.signals.parsing.quantities import NUMERIC, read_cell, standard_name
from truetune.signals.parsing.topics import CONFIG, LEVELS

_LEVEL_KEYS = ("level", "levelname", "lvl", "severity", "log.level")
SPECIAL = frozenset([*TIME_KEYS, *_LEVEL_KEYS, "component", "source", "event_type", "type"])
MAX_NUMBERS = 500
_TIME_ORDER = {key: at for at, key in enumerate(TIME_KEYS)}
_MESSAGE_KEYS = frozenset("message msg event phase split subset mode stage prefix".split())  # they say what it is about
_FLOAT = frozenset([float])
_decode = json.JSONDecoder().raw_decode


def parse_mapping(text: str) -> dict[str, Any] | None:
    """Parses a line of JSON or a printed dict. Returns None if JSON can't hold it, so that it is read as text."""
    try:
        value, end = _decode(text if '"' in text else text.replace("'", '"'))
    except (ValueError, RecursionError):
        return None
    return value if end == len(text) else None


def name_value(given: dict[str, Any]) -> None:
    """Rewrites a record of one metric at a step, {"tag": "loss", "value": 2, ...}, as {"loss": 2, ...}."""
    key = next((key for key in METRIC_KEYS if isinstance(given.get(key), str)), "")
    if key and given[key] not in given and any(standard_name(other) == "step" for other in given):
        name = given.pop(key)
        given[name] = given.pop("value")


def take_special(given: dict[str, Any], is_line: bool) -> dict[str, Any]:
    """Removes the dict's own timestamp, component and event type, and returns them with its log level."""
    stated: dict[str, Any] = {}
    for key in sorted(_TIME_ORDER.keys() & given, key=_TIME_ORDER.__getitem__):
        at = given_seconds(given[key])
        # In a line, or beside a loss, a small time is how long the step took.
        may_be_small = key == "timestamp" or (key == "time" and not (is_line or any("loss" in each for each in given)))
        if at is not None and (at > 1e8 or may_be_small):
            stated["timestamp"] = at
            del given[key]
            break
    for name, keys in (("component", ("component", "source")), ("event_type", ("event_type", "type"))):
        if key := next((key for key in keys if isinstance(given.get(key), str) and given[key]), ""):
            stated[name] = given.pop(key)
    level = next(filter(None, map(given.get, _LEVEL_KEYS)), "")
    stated["level"] = LEVELS.get(str(level).upper())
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
        if kind is str and NUMERIC.fullmatch(value) and not (value[0] == "0" and value[1:2].isdigit()):
            value = int(value) if value.isdigit() else float(value)
        elif kind is str and "/" in value and (counter := _counter(key, value)):
            numbers |= counter
            continue
        elif value is None and key in KNOWN:
            continue
        elif kind is not float and not (kind is int and abs(value) < 1e300):
            rest[f"{key}_text" if key in KNOWN else key] = value
            if kind is dict:
                if key.lower() in CONFIG.split():
                    message += f" {key[:40]}"
                numbers |= {
                    f"{key}/{name}": item for name, item in value.items() if type(item) is float or is_finite(item)
                }
            elif kind is str and key.lower() in _MESSAGE_KEYS:
                message += " " + NUMBER.sub("", value[:200])
            continue
        numbers[key] = value
    if len(numbers) > MAX_NUMBERS or sum(map(len, numbers)) > 40 * MAX_NUMBERS:  # too many to remember as a shape
        kept = {key: numbers.pop(key) for key in [key for key in numbers if len(key) < 40][:MAX_NUMBERS]}
        numbers, rest = kept, rest | {key: value for key, value in numbers.items() if key not in KNOWN}
    return numbers, rest, message


def _counter(key: str, text: str) -> dict[str, float]:
    """Returns a step or an epoch that is written as "20/60", with its total. Any other text gives nothing."""
    found: dict[str, Any] = {}
    return found if standard_name(key) in ("step", "epoch") and read_cell(found, key, text) else {}

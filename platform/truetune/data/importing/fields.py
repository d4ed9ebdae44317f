"""Resolves --prompt, --target and --text: each is a column, a nested field or a template. Nothing is evaluated."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, compress
from typing import Any

from truetune.data.importing.source_row import Unreadable, WrittenNumber
from truetune.data.strict_json import RowError, kind, parse_object
from truetune.errors import InputError, nearest, quote

ESCAPES = {"\\n": "\n", "\\t": "\t", "\\\\": "\\"}
_PART = re.compile(r"\\[nt\\]|\{\{|\}\}|\{([^{}]+)\}|[{}]")
_OPENING = re.compile(r"""\s*(\[\s*)*[\[{]\s*["']""")
_WORDS = {"true": 1.0, "false": 0.0}

Route = tuple[str | int, ...]  # the keys and indexes that lead from a row to a value


class MissingField(RowError):
    """A row lacks a column or a nested field that was asked for."""


@dataclass(frozen=True)
class Template:
    """Text with fields in braces, such as "Q: {question}". Text without braces is the name of one field."""

    pattern: str  # for str.format, with a {} for each field
    fields: tuple[str, ...]
    otherwise: "Template | None" = None  # what follows {|}: the template for rows where one of `fields` is empty

    @staticmethod
    def of(field: str) -> "Template":
        return Template("{}", (field,))

    @staticmethod
    def parse(flag: str, source: str) -> "Template":
        if bar := next((part for part in _PART.finditer(source) if part[1] == "|"), None):
            first = Template.parse(flag, source[: bar.start()])
            return Template(first.pattern, first.fields, Template.parse(flag, source[bar.end() :]))
        if "{" not in source and "}" not in source:
            return Template.of(source)
        if (
            flag == "--prompt" and source.endswith("{}") and not _PART.search(source[:-2])
        ):  # the same text for every row
            return Template(source[:-2], ())
        parts = list(_PART.finditer(source))
        if any(part[0] in ("{", "}") for part in parts):
            raise InputError(f"{flag}: {quote(source)} has a lone brace. Write {{{{ or }}}} for one that is text.")
        fields = tuple(part[1].strip() for part in parts if part[1])
        if not fields:
            raise InputError(f"{flag}: {quote(source)} names no column. Put one in braces, as in {{question}}.")
        pattern = _PART.sub(lambda part: "{}" if part[1] else ESCAPES.get(part[0], part[0]), source)
        return Template(pattern, fields)

    @property
    def is_one_field(self) -> bool:
        return self.pattern == "{}" and self.otherwise is None

    @property
    def last(self) -> "Template":
        """The last alternative, or the template itself if it has none."""
        return self.otherwise.last if self.otherwise else self


def as_text(name: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None or value != value:  # pandas writes NaN for an empty cell
        return ""
    if isinstance(value, Unreadable):
        raise RowError(value.cause)
    if isinstance(value, dict | list):
        inside = ", ".join(map(quote, list(names_in({name: value}))[:5]))
        raise RowError(f"{quote(name)} is {kind(value)}, not text. Name a field inside it, such as {inside}.")
    if isinstance(value, bytes):
        raise RowError(f"{quote(name)} holds bytes, not text. Store it as a string.")
    if isinstance(value, WrittenNumber):
        return value.text
    return str(value).lower() if isinstance(value, bool) else str(value)


def number_in(value: Any) -> float | None:
    """Returns the number or flag that a value is or spells, as a CSV cell does."""
    if isinstance(value, int | float):
        return value if value == value else None
    if not isinstance(value, str) or len(value) > 30:
        return None
    word = value.strip().casefold()
    return float(word) if re.fullmatch(r"[-+]?[0-9]*\.?[0-9]+(e[-+]?[0-9]+)?", word) else _WORDS.get(word)


def opened(value: Any) -> Any:
    """Returns the object or array that a text spells, as tracing tools and CSV cells hold them; or else the value."""
    if isinstance(value, str) and _OPENING.match(value):
        with suppress(RowError):
            return decoded("", value)
    return value


def as_json(name: str, value: Any) -> str:
    """Returns a value's JSON, with its keys in order and its numbers as they were written."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_json(name, str(key))}: {as_json(name, item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(as_json(name, item) for item in value) + "]"
    if value is None or value != value:
        return "null"
    text = as_text(name, value)
    return text if isinstance(value, int | float) else json.dumps(text, ensure_ascii=False)


def decoded(name: str, value: Any) -> Any:
    """Parses the value if it is a string. Cells hold JSON as text, or what Python prints, as pandas writes them."""
    if not isinstance(value, str):
        return value
    with suppress(RowError):
        return parse_object(b'{"":%b}' % value.encode(errors="surrogatepass"))[""]
    faults = RowError, ValueError, TypeError, SyntaxError, RecursionError, MemoryError
    with suppress(*faults), warnings.catch_warnings(action="ignore"):
        return parse_object(json.dumps({"": ast.literal_eval(value.strip())}).encode())[""]
    if re.search(r"\}\s+\{'|': array\(\[", value):
        raise RowError(
            f"{quote(name)} is an array as numpy prints it, which may be cut short and can't be read safely. "
            "Save the data as JSON Lines or Parquet."
        )
    raise RowError(f"{quote(name)} is text that isn't valid JSON: {quote(value)}. Correct it.")


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def key_in(values: Mapping[str, Any], name: str) -> str | None:
    """Returns the key that equals `name`, or else the only one that matches it ignoring case and outer spaces."""
    if name in values:
        return name
    alike = [key for key in values if str(key).strip().casefold() == name.strip().casefold()]
    if len(alike) > 1:
        raise RowError(f"{quote(name)} could be {' or '.join(map(quote, alike))}. Rename one, or spell it exactly.")
    return next(iter(alike), None)


def steps_of(values: Mapping[str, Any], name: str) -> list[str]:
    """Splits a name such as a.b[0] into its keys and indexes, unless a column has that whole name."""
    if key_in(values, name) is not None:
        return [name]
    return re.sub(r"\[(\d+)\]", r".\1", name).replace("[]", "").split(".")


def look_up(values: Mapping[str, Any], name: str) -> tuple[Route, Any]:
    """Returns the route to a column or a nested field, and its value."""
    value: Any = values
    route: Route = ()
    for step in steps_of(values, name):
        if (at := _subscript(value := opened(value), step)) is None:
            if value == [] and route:
                raise RowError(f"{quote('.'.join(map(str, route)))} is empty. Fill it in or delete the row.")
            known = {str(each).casefold(): each for each in names_in(values)}
            match = nearest(name, known)
            hint = f" Did you mean {quote(known[match])}?" if match else ""
            if not match and " " in name:
                hint = " If that is the prompt for every row, and no column, put {} after it."
            raise MissingField(f"there is no {quote(name)}.{hint}")
        route, value = (*route, at), value[at]
    return route, value


def holders_along(values: Mapping[str, Any], route: Route) -> Iterator[tuple[Route, dict[str, Any]]]:
    """Yields each nested object that a route passes through, after the route to it."""
    value: Any = values
    for length, at in enumerate(route[:-1], 1):
        if isinstance(value := opened(value[at]), dict):
            yield route[:length], value


def beside(values: Mapping[str, Any], names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yields the other keys of each nested object that the names pass through: d.label, for the name d.answer."""
    holders: dict[Route, dict[str, Any]] = {}
    for name in names:
        with suppress(RowError):
            route, _ = look_up(values, name)
            for to, holder in holders_along(values, route):
                holders.setdefault(to, dict(holder)).pop(str(route[len(to)]), None)
    yield from holders.values()


def spread(values: dict[str, Any], names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yields a row for each item of an array that a name passes through without an index, as in instances.input."""
    found = (_array_along(values, steps_of(values, name)) for name in names)
    arrays = dict(filter(None, found))
    if len(arrays) > 1:
        one, other, *_ = (quote(".".join(map(str, array))) for array in sorted(arrays, key=str))
        raise RowError(
            f"{one} and {other} are both arrays, so their items can't be paired. Give one an index, as in .0."
        )
    if not arrays:
        yield values
        return
    [(array, items)] = arrays.items()
    if not items:  # it is refused when it is read, and the items of any outer array go on
        yield values
        return
    rows = [list(spread(_replaced(values, array, item), names)) for item in items]
    are_whole = [all(_has(row, names) for row in each) for each in rows] if array[-1] == "result" else []
    if any(are_whole) and not all(are_whole):
        # Label Studio's "result" has an item for each control. Those without the field, such as a rating, aren't rows.
        others = [item for item, is_whole in zip(items, are_whole, strict=True) if not is_whole]
        rows = [
            [_replaced(row, (*array[:-1], "other_results"), others) for row in each]
            for each in compress(rows, are_whole)
        ]
    yield from chain.from_iterable(rows)


def _has(values: Mapping[str, Any], names: Sequence[str]) -> bool:
    with suppress(RowError):
        return all(look_up(values, name) for name in names)
    return False


def names_in(values: Mapping[str, Any], prefix: str = "") -> Iterable[str]:
    """Yields the dotted name of every field that holds text, as --prompt, --target and --text take it."""
    for key, value in values.items():
        value = value[0] if isinstance(value, list) and value and isinstance(value[0], dict) else value
        if isinstance(value, dict) and value:
            yield from names_in(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            yield f"{prefix}{key}.0"
        else:
            yield f"{prefix}{key}"


def _subscript(holder: Any, step: str) -> str | int | None:
    if isinstance(holder, list):
        return int(step) if re.fullmatch("[0-9]{1,9}", step) and int(step) < len(holder) else None
    return key_in(holder, step) if isinstance(holder, dict) else None


def _array_along(value: Any, steps: list[str]) -> tuple[tuple[str | int, ...], list[Any]] | None:
    """Returns the route to the first array that `steps` pass through without an index, and that array."""
    route: list[str | int] = []
    for step in steps:
        if isinstance(value := opened(value), list) and not step.isdigit():
            return tuple(route), value
        if (at := _subscript(value, step)) is None:
            break
        route.append(at)
        value = value[at]
    return None


def _replaced(holder: Any, route: Sequence[str | int], item: Any) -> Any:
    copy = opened(holder).copy()
    copy[route[0]] = _replaced(copy[route[0]], route[1:], item) if route[1:] else item
    return copy

"""Reads a value as chat templates write one: in JSON, in Python's spelling, or in a mixture of the two."""

import ast
import json
import re
import warnings
from typing import Any

JSON = json.JSONDecoder(parse_constant=int)  # int refuses NaN
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_SCALAR = re.compile(rf"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|{'|'.join(_CONSTANTS)}")
_STRING = re.compile(r""" "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+' """, re.VERBOSE | re.DOTALL)
_BARE_KEY = re.compile(r"[^:,{}\[\]]+")
_SPACE = re.compile(r"\s*")


def read_literal(text: str, start: int, quote: str = "") -> tuple[Any, int]:
    """Returns the value at `start` and where it ends, or raises ValueError.

    `quote` is a token that stands on both sides of a string, as Gemma's templates have one. Keys may then be bare.
    """
    start = after_space(text, start)
    if quote and text.startswith(quote, start):
        end = text.index(quote, start + len(quote))
        return text[start + len(quote) : end], end + len(quote)
    if found := _STRING.match(text, start):
        return _unescaped(found[0]), found.end()
    if found := _SCALAR.match(text, start):
        return _CONSTANTS[found[0]] if found[0] in _CONSTANTS else json.loads(found[0]), found.end()
    if text.startswith(("[", "{"), start):
        return _read_collection(text, start, quote)
    raise ValueError("no value")


def after_space(text: str, start: int) -> int:
    found = _SPACE.match(text, start)
    return found.end() if found else start


def _read_collection(text: str, start: int, quote: str) -> tuple[Any, int]:
    is_object = text[start] == "{"
    closing, position = "}" if is_object else "]", after_space(text, start + 1)
    keys, values = [], []
    while not text.startswith(closing, position):
        if is_object:
            key, position = _read_key(text, position, quote)
            keys.append(key)
        value, position = read_literal(text, position, quote)
        values.append(value)
        position = after_space(text, position)
        if text.startswith(",", position):
            position = after_space(text, position + 1)
        elif not text.startswith(closing, position):
            raise ValueError("no comma")
    return dict(zip(keys, values, strict=True)) if is_object else values, position + 1


def _read_key(text: str, start: int, quote: str) -> tuple[str, int]:
    """Returns a key, and where its colon ends."""
    if quote and not text.startswith((quote, '"', "'"), start) and (bare := _BARE_KEY.match(text, start)):
        key, end = bare[0].strip(), bare.end()
    else:
        key, end = read_literal(text, start, quote)
    end = after_space(text, end)
    if not (isinstance(key, str) and text.startswith(":", end)):
        raise ValueError("no key")
    return key, end + 1


def _unescaped(quoted: str) -> str:
    try:
        return json.loads(quoted, strict=False)
    except ValueError:
        with warnings.catch_warnings(action="ignore"):  # of an unknown escape, which Python keeps as it is
            try:
                return ast.literal_eval(quoted.replace("\n", "\\n").replace("\r", "\\r"))
            except SyntaxError as error:
                raise ValueError("no string") from error

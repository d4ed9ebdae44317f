"""Checks a call's arguments against its tool's JSON Schema. Nothing is ever fetched."""

import functools
import json
from typing import Any

from jsonschema import Draft7Validator, Draft202012Validator, SchemaError
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from truetune.errors import first_line, quote

# Public data sets often give types their names in Python.
_TYPES = {"dict": "object", "list": "array", "tuple": "array", "str": "string"}
_TYPES |= {"int": "integer", "float": "number", "bool": "boolean"}
_HOLD_DATA = ("const", "default", "enum", "examples")
_HOLD_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")


def schema_fault(schema: Any) -> str | None:
    """Returns why no arguments could be checked against the schema, or None."""
    return _fault(json.dumps(schema))


def accepts(schema: Any, arguments: dict[str, Any]) -> bool:
    try:
        return _validator(json.dumps(schema)).is_valid(arguments)
    except (RecursionError, ArithmeticError, ValueError):  # nested too deeply, or a number that is out of range
        return False


def accepts_argument(schema: Any, name: str, value: Any) -> bool:
    """Returns whether the schema has nothing against this one argument."""
    try:
        return not any(error.path for error in _validator(json.dumps(schema)).iter_errors({name: value}))
    except (RecursionError, ArithmeticError, ValueError):
        return False


@functools.lru_cache(maxsize=1024)
def _validator(text: str) -> Any:
    """Returns a validator with an empty registry. The default one would download what a `$ref` names."""
    schema = _with_json_types(json.loads(text))
    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        raise SchemaError("it is no object, or its $schema is no string")
    kind = validator_for(schema, Draft202012Validator)
    try:
        kind.check_schema(schema)
    except SchemaError:  # it may be of the older draft that many generators write, without saying so
        kind = validator_for(schema, Draft7Validator)
        kind.check_schema(schema)
    return kind(schema, registry=Registry())


@functools.lru_cache(maxsize=1024)
def _fault(text: str) -> str | None:
    try:
        schema = _validator(text).schema
    except SchemaError as error:
        return f"isn't a JSON Schema ({first_line(error)})"
    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
    for reference in _references(schema):
        try:
            resolver.lookup(reference)
        except (Unresolvable, ValueError):
            return f"has a $ref to {quote(reference)}, which it doesn't hold, and nothing is fetched"
    return None


def _references(part: Any, by_name: bool = False) -> list[str]:
    if isinstance(part, list):
        return [found for each in part for found in _references(each)]
    if not isinstance(part, dict):
        return []
    found = [part[key] for key in ("$ref", "$dynamicRef") if isinstance(part.get(key), str)]
    for key, value in part.items():
        if by_name or key not in _HOLD_DATA:
            found += _references(value, not by_name and key in _HOLD_SCHEMAS_BY_NAME)
    return found


def _with_json_types(part: Any) -> Any:
    if isinstance(part, list):
        return list(map(_with_json_types, part))
    if not isinstance(part, dict):
        return part
    part = {key: value if key in ("const", "enum") else _with_json_types(value) for key, value in part.items()}
    if part.get("type") == "any":
        del part["type"]
    elif isinstance(name := part.get("type"), str):
        part["type"] = _TYPES.get(name.lower(), name.lower())
    return part

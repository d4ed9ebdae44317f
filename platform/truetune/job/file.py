"""Loads a job file, applies overrides and validates the result."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from truetune.errors import InputError, nearest, quote
from truetune.job.document import MAX_DEPTH, Document, Key, parse, read_text
from truetune.job.other_names import hint
from truetune.job.schema import Job
from truetune.job.section import Section
from truetune.job.submission import why_not_uploaded
from truetune.job.variables import refuse_variables
from truetune.storage.location import redacted
from truetune.storage.uris import HIDDEN, without_credentials

_URI_KEYS = ("mlflow", "mlflow.tracking_uri")  # whose values may hold a password


def load_job(path: Path, overrides: Sequence[str] = ()) -> Job:
    """Reads a job file and applies overrides such as `cluster.workers=3`."""
    if cause := why_not_uploaded(path):
        raise InputError(f"{path}: {cause}")
    document = parse(read_text(path), str(path))
    if not isinstance(document.values, dict):
        raise InputError(f"{path}: holds no keys. A job file needs name, model.name and data.train.")
    return validated_job(document.values | _bare_sections(document), overrides, str(path), document)


def validated_job(
    values: dict[str, Any], overrides: Sequence[str], origin: str, document: Document | None = None
) -> Job:
    """Applies the overrides to `values`, in place, and validates them. An error names `origin`, and any line in it."""
    overridden = {_override(values, text): text for text in overrides}
    try:
        job = Job.model_validate(values)
        refuse_variables(job, origin)
        return job
    except ValidationError as errors:
        # A mistyped key also leaves the right one missing, and the typo is what to report.
        error = min(errors.errors(), key=lambda error: error["type"] != "extra_forbidden")
    key = tuple(map(str, error["loc"]))
    line = document.line(key) if document else None
    where = f"{origin} line {line}" if line else origin
    is_in_file = document is not None and key in document.nodes
    for other, text in overridden.items():
        if key[: len(other)] == other or (other[: len(key)] == key and not is_in_file):
            where = f"{origin}, override {_quoted(text)}"
    raise InputError(f"{where}: {_explain(key, error)}")


def _bare_sections(document: Document) -> dict[str, Any]:
    """Returns an empty section for each name with nothing after it, such as `lora:`. Only `lora: null` means none."""
    sections = {key[0] for key in known_keys() if key[1:]}
    return {name: {} for name in sections if (name,) in document.nodes and document.nodes[name,][1].value == ""}


def _override(values: dict[str, Any], text: str) -> Key:
    """Applies one key=value override to `values`, and returns its key."""
    dotted, equals, value = text.partition("=")
    key = tuple(dotted.strip().split("."))
    if not equals or not all(key) or "://" in dotted:
        raise InputError(f"The override {_quoted(text)} isn't key=value. Write it like train.epochs=3.")
    if not value.strip():
        raise InputError(
            f"The override {_quoted(text)} has no value, as when a shell's variable isn't set. "
            f"Give it one, or write {'.'.join(key)}=null for none."
        )
    if len(key) > MAX_DEPTH:
        raise InputError(f"The override {_quoted(text)} is nested over {MAX_DEPTH} deep. Check its dots.")
    holder: Any = values
    for depth, name in enumerate(key):
        at: Any = name
        if isinstance(holder, list):
            if name not in map(str, range(len(holder))):
                listed = ".".join(key[:depth])
                raise InputError(
                    f"The override {_quoted(text)}: {listed} is a list of {len(holder)}. "
                    f"Name one by its place from 0, as in {listed}.0.path."
                )
            at = int(name)
        if depth == len(key) - 1:
            break
        section = holder[at] if isinstance(holder, list) else holder.get(name)
        is_manifest = key[:2] in (("data", "train"), ("data", "val")) and (depth == 1 or isinstance(holder, list))
        if is_manifest and isinstance(section, str):
            section = {"path": section}
        holder[at] = section if isinstance(section, dict | list if is_manifest else dict) else {}
        holder = holder[at]
    is_yaml = value in ("null", "~") or value[0] in "[{\"'"
    holder[at] = parse(value, f"The override {_quoted(text)}").values if is_yaml else value
    return key


def repeatable_override(text: str) -> str:
    """Returns a valid override for a command that is printed: a tracking URI loses all that may be secret."""
    dotted, _, value = text.partition("=")
    if dotted.strip() not in _URI_KEYS or "://" not in value:
        return text
    values: dict[str, Any] = {}
    _override(values, text)
    section = values["mlflow"]
    if uri := section.get("tracking_uri"):
        section["tracking_uri"] = without_credentials(uri)
    return f"mlflow={json.dumps(section)}" if dotted.strip() == "mlflow" else f"{dotted}={section['tracking_uri']}"


def _quoted(override: str) -> str:
    """Returns an override to quote in a message. Only a known key's value, or a small number, is shown."""
    dotted, equals, value = override.partition("=")
    if not equals or "://" in dotted:
        return quote(_starred(override))
    key = tuple(name for name in dotted.strip().split(".") if not name.isdigit())
    is_known = key in set(known_keys()) and dotted.strip() not in _URI_KEYS and not value.startswith(("{", "[{"))
    is_shown = is_known or re.fullmatch(r"\s*|null|true|false|\d{0,3}(\.\d+)?(e-\d+)?", value)
    return quote(f"{dotted}={_starred(value) if is_shown else HIDDEN}")


def _starred(value: Any) -> Any:
    """Returns a value with stars for the credentials in it, at any depth."""
    if isinstance(value, dict):
        return {_starred(name): _starred(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_starred(item) for item in value]
    if not isinstance(value, str):
        return value
    return redacted(value) if "://" in value else re.sub(r"^[^:]*:.*@", f"{HIDDEN}@", value)


def _explain(key: Key, error: ErrorDetails) -> str:
    dotted = ".".join(key)
    if error["type"] == "extra_forbidden":
        return f"unknown key {quote(_starred(dotted))}. {_suggest(key)}"
    if error["type"] == "missing":
        return f"{dotted} is missing. Add it."
    if error["type"] == "model_type":
        rule = f"it must be a section with keys such as {next(iter(_keys_beside((*key, ''))))}"
    else:
        rule = broken_rule(error)
    return f"{dotted} is {quote(_starred(error['input']))}, but {rule}. Change the value."


def broken_rule(error: ErrorDetails) -> str:
    """Returns pydantic's complaint about a value in our words, such as "it must be greater than 0"."""
    rule = error["msg"].removeprefix("Value error, ").split(", unable to")[0]
    return rule.replace("Input should", "it must").replace("String should", "it must")


def _suggest(key: Key) -> str:
    beside = _keys_beside(key)
    section, dot, name = key[-1].rpartition(".")
    if dot and ":" not in key[-1]:
        return f"Only overrides have dots. Nest it: {section}: {{{name}: ...}}."
    if advice := hint(".".join(key)) or hint(name):
        return advice.replace("mean model.", "mean distill.teacher.") if key[:2] == ("distill", "teacher") else advice
    elsewhere: dict[str, list[str]] = {}
    for known in (each for each in known_keys() if each[:2] != ("distill", "teacher") or not each[2:]):
        elsewhere.setdefault(known[-1], []).append(".".join(known))
    if name not in elsewhere and (match := nearest(name, beside)):
        return f"Did you mean {'.'.join((*key[:-1], match))}?"
    if match := nearest(name, elsewhere):
        return f"Did you mean {' or '.join(elsewhere[match])}?"
    return f"The keys here are {', '.join(beside)}."


def _keys_beside(key: Key) -> list[str]:
    section = tuple(name for name in key[:-1] if not name.isdigit())  # a list's members are alike
    return [known[-1] for known in known_keys() if known[:-1] == section]


def known_keys(section: type[Section] = Job, prefix: Key = ()) -> Iterator[Key]:
    for name, field in section.model_fields.items():
        yield (*prefix, name)
        if inner := _section_in(field.annotation):
            yield from known_keys(inner, (*prefix, name))


def _section_in(kind: Any) -> type[Section] | None:
    if isinstance(kind, type) and issubclass(kind, Section):
        return kind
    return next(filter(None, map(_section_in, get_args(kind))), None)

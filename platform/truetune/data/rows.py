"""The rules for one row of a manifest."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

from truetune.data.strict_json import RowError, canonical, kind, parse_object
from truetune.errors import nearest, quote
from truetune.job.schema import Split

PAIR, TEXT = "barun-sft-example-v1", "truetune-text-v1"
TEXT_FIELDS = {PAIR: ("prompt", "target"), TEXT: ("text",)}
HELD_OUT = ("eval", "evaluation", "final_eval", "test")
DERIVED_SPLITS = {"train": ("train",), "val": ("dev", "val", "validation")}


@dataclass(frozen=True)
class Row:
    """A row of plain text has it as its target, and no prompt."""

    id: str
    prompt: str | None
    target: str
    content_sha256: str
    metadata: dict[str, Any] = field(default_factory=dict, compare=False)


def parse_row(line: bytes, split: Split) -> Row:
    row = parse_object(line)
    content = canonical(row)
    if (version := _string(row, "schema_version")) not in TEXT_FIELDS:
        raise RowError(f'schema_version is {quote(version)}. This release reads "{PAIR}" and "{TEXT}" rows only.')
    known = ("schema_version", "id", *TEXT_FIELDS[version], "metadata")
    for name in row:
        if name not in known:
            fix = f'Did you mean "{match}"?' if (match := nearest(name, known)) else "Move it into metadata."
            for other in (other for other, names in TEXT_FIELDS.items() if name in names):
                fix = f'It belongs to the schema_version "{other}".'
            raise RowError(f"unknown field {quote(name)}. {fix}")
    if not _string(row, "id").strip():
        raise RowError("id is blank. Give each row its own id.")
    _check_metadata(metadata := row.get("metadata", {}), split)
    prompt, target = (
        (_string(row, "prompt"), _string(row, "target")) if version == PAIR else (None, _string(row, "text"))
    )
    return Row(row["id"], prompt, target, hashlib.sha256(content).hexdigest(), metadata)


def _string(row: dict[str, Any], name: str) -> str:
    if name not in row:
        is_text = "text" in row or row.get("schema_version") == TEXT
        needs = f'"{TEXT}", "id" and "text"' if is_text else f'"{PAIR}", "id", "prompt" and "target"'
        raise RowError(f'the field "{name}" is missing. A row needs "schema_version": {needs}.')
    if not isinstance(row[name], str):
        raise RowError(f"{name} is {kind(row[name])}. Make it a string.")
    if not row[name]:
        raise RowError(f"{name} is empty. Fill it in or delete the row.")
    return row[name]


def _check_metadata(metadata: Any, split: Split) -> None:
    if not isinstance(metadata, dict):
        raise RowError(f"metadata is {kind(metadata)}. Make it an object or leave it out.")
    for name in ("source_split", "derived_split"):
        if name not in metadata:
            continue
        value = metadata[name]
        if not isinstance(value, str):
            raise RowError(f"metadata.{name} is {kind(value)}. Make it a string or leave it out.")
        word = value.strip().casefold()
        if word in HELD_OUT:
            raise RowError(f"metadata.{name} is {quote(value)}, which is held-out data. Delete the row.")
        if name == "derived_split" and word not in DERIVED_SPLITS[split]:
            raise RowError(
                f"metadata.derived_split is {quote(value)}, but the {split} manifest takes only "
                f"{' or '.join(DERIVED_SPLITS[split])}. Move the row to the manifest it belongs in."
            )

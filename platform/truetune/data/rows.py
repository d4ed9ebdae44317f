"""The rules for one row of a manifest."""

import hashlib
from dataclasses import dataclass
from typing import Any

from truetune.data.strict_json import RowError, canonical, kind, parse_object
from truetune.errors import nearest, quote
from truetune.job.schema import Split

SCHEMA_VERSION = "barun-sft-example-v1"
FIELDS = ("schema_version", "id", "prompt", "target", "metadata")
HELD_OUT = ("eval", "evaluation", "final_eval", "test")
DERIVED_SPLITS = {"train": ("train",), "val": ("dev", "val", "validation")}


@dataclass(frozen=True)
class Row:
    id: str
    prompt: str
    target: str
    content_sha256: str


def parse_row(line: bytes, split: Split) -> Row:
    row = parse_object(line)
    content = canonical(row)
    if (version := _string(row, "schema_version")) != SCHEMA_VERSION:
        raise RowError(f'schema_version is {quote(version)}. This release reads "{SCHEMA_VERSION}" rows only.')
    for name in row:
        if name not in FIELDS:
            fix = f'Did you mean "{match}"?' if (match := nearest(name, FIELDS)) else "Move it into metadata."
            raise RowError(f"unknown field {quote(name)}. {fix}")
    if not _string(row, "id").strip():
        raise RowError("id is blank. Give each row its own id.")
    _check_metadata(row.get("metadata", {}), split)
    return Row(row["id"], _string(row, "prompt"), _string(row, "target"), hashlib.sha256(content).hexdigest())


def _string(row: dict[str, Any], name: str) -> str:
    if name not in row:
        raise RowError(
            f'the field "{name}" is missing. A row needs "schema_version": "{SCHEMA_VERSION}", '
            '"id", "prompt" and "target".'
        )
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

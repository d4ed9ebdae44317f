"""Writes rows to one manifest, or to a training and a validation manifest that share no prompt."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from truetune.data.rows import Row
from truetune.errors import InputError
from truetune.job.schema import Split

KEY_BYTES = 8


def write_manifests(rows: Iterable[Row], files: Mapping[Split, Path], val_fraction: float) -> Counter[Split]:
    """Writes the rows in their order, and returns how many went to each split."""
    assigned: Iterable[tuple[Split, dict[str, Any]]] = (("train", row.fields) for row in rows)
    if "val" in files:
        assigned = _split_by_prompt(rows, val_fraction, files["train"].parent)
    counts = Counter[Split]()
    with ExitStack() as stack:
        opened = {split: stack.enter_context(path.open("wb")) for split, path in files.items()}
        for split, fields in assigned:
            opened[split].write(_line(fields))
            counts[split] += 1
    return counts


def _split_by_prompt(rows: Iterable[Row], fraction: float, folder: Path) -> Iterator[tuple[Split, dict[str, Any]]]:
    """Yields each row's split and fields. The rows wait in a temporary file until all prompts are counted."""
    with TemporaryFile(dir=folder) as spool:
        sizes = Counter[bytes]()
        for row in rows:
            key = _prompt_key(row)
            sizes[key] += 1
            spool.write(key + _line(row.fields))
        held = _hold_out(sizes, fraction)
        spool.seek(0)
        while key := spool.read(KEY_BYTES):
            split: Split = "val" if key in held else "train"
            fields = json.loads(spool.readline())
            yield split, fields | {"metadata": fields.get("metadata", {}) | {"derived_split": split}}


def _line(fields: dict[str, object]) -> bytes:
    return json.dumps(fields, ensure_ascii=False).encode() + b"\n"


def _prompt_key(row: Row) -> bytes:
    """Returns a hash of the row's prompt that ignores letter case, spacing and the system prompt."""
    if row.conversation:
        opening = row.conversation.opening
        questions = [message for message in opening if message["role"] == "user"]
        prompt = " ".join(message["content"] for message in questions or opening)
    else:
        prompt = row.prompt or row.target
    return hashlib.sha256(" ".join(prompt.casefold().split()).encode()).digest()[:KEY_BYTES]


def _hold_out(sizes: Counter[bytes], fraction: float) -> set[bytes]:
    """Picks validation prompts in hash order, taking each that brings the share of rows nearer to `fraction`."""
    if len(sizes) == 1:
        raise InputError(
            "--val-output: all rows have one prompt, or there is one row, so none can be held out. "
            "For a text file, pass --documents paragraph."
        )
    wanted, held, count = fraction * sizes.total(), set[bytes](), 0
    for key in sorted(sizes):
        if count + sizes[key] / 2 < wanted and len(held) < len(sizes) - 1:
            held.add(key)
            count += sizes[key]
    return held or set(sorted(sizes, key=lambda key: (sizes[key], key))[:1])

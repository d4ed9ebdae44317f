"""Rows into one manifest, or into two that share no prompt."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

from truetune.data.rows import Row
from truetune.errors import InputError
from truetune.job.schema import Split

KEY_BYTES = 8


@dataclass(frozen=True)
class Written:
    rows: int
    sha256: str


def write_manifests(rows: Iterable[Row], files: Mapping[Split, Path], val_fraction: float) -> dict[Split, Written]:
    """Rows keep their order."""
    if "val" not in files:
        return _write((("train", _line(row.fields)) for row in rows), files)
    with TemporaryFile(dir=files["train"].parent) as spool:
        sizes = Counter[bytes]()
        for row in rows:
            sizes[key := _prompt_key(row)] += 1
            spool.write(key + _line(row.fields))
        held = _hold_out(sizes, val_fraction)
        spool.seek(0)

        def marked() -> Iterator[tuple[Split, bytes]]:
            while key := spool.read(KEY_BYTES):
                split: Split = "val" if key in held else "train"
                fields = json.loads(spool.readline())
                yield split, _line(fields | {"metadata": fields.get("metadata", {}) | {"derived_split": split}})

        return _write(marked(), files)


def _write(lines: Iterable[tuple[Split, bytes]], files: Mapping[Split, Path]) -> dict[Split, Written]:
    digests, counts = {split: hashlib.sha256() for split in files}, Counter[Split]()
    with ExitStack() as stack:
        opened = {split: stack.enter_context(path.open("wb")) for split, path in files.items()}
        for split, line in lines:
            opened[split].write(line)
            digests[split].update(line)
            counts[split] += 1
    return {split: Written(counts[split], digests[split].hexdigest()) for split in files}


def _line(fields: dict[str, object]) -> bytes:
    return json.dumps(fields, ensure_ascii=False).encode() + b"\n"


def _prompt_key(row: Row) -> bytes:
    """Prompts that differ only in letter case or spacing count as one. So do those under other system prompts."""
    if row.conversation:
        opening = row.conversation.opening
        prompt = " ".join(each["content"] for each in [m for m in opening if m["role"] == "user"] or opening)
    else:
        prompt = row.prompt or row.target
    return hashlib.sha256(" ".join(prompt.casefold().split()).encode()).digest()[:KEY_BYTES]


def _hold_out(sizes: Counter[bytes], fraction: float) -> set[bytes]:
    """Whole prompts, in the order of their hashes, while each brings the share of rows nearer to `fraction`."""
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

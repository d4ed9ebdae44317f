"""Writes rows, or a sample of them, to one manifest; or splits them over several that share no prompt."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

from truetune.data.images.parts import moved
from truetune.data.importing.labels import LabelCounts
from truetune.data.rows import Row
from truetune.errors import InputError
from truetune.storage.location import Location

KEY_BYTES = 8


@dataclass(frozen=True)
class Division:
    """Which rows are written, and to which manifest."""

    fractions: Mapping[str, float]  # of the rows, for val and test
    sample: int | None = None
    seed: int = 0
    settled: Mapping[bytes, str] = field(default_factory=dict)  # the split of each prompt that a job already has


class Written(NamedTuple):
    counts: dict[str, Counter[str]]  # each split's rows by their labels; all under "" unless the targets are labels
    labels: LabelCounts  # of all the rows that were read
    read: int


class ImportedRow(NamedTuple):
    """What is kept in memory of a row that waits in a file."""

    draw: bytes  # a hash of the seed and the row's id
    prompt: bytes
    label: str
    images: tuple[bytes, ...] = ()  # a key for each, as `prompt_key` makes it


def write_manifests(
    rows: Iterable[Row], files: Mapping[str, Path], division: Division, folders: Mapping[str, Location]
) -> Written:
    """Writes the rows in their order. "train" takes what the other splits leave. `folders` are the manifests' own."""
    labels, counts = LabelCounts(), {split: Counter[str]() for split in files}
    shares = {split: division.fractions[split] for split in files if split != "train"}
    with ExitStack() as stack:
        opened = {split: stack.enter_context(path.open("wb")) for split, path in files.items()}
        if shares or division.sample:
            assigned = _divided(rows, labels, division, shares, files["train"].parent)
        else:
            assigned = (("train", labels.add(row), row.fields) for row in rows)
        read = 0
        for split, label, fields in assigned:
            read += 1
            if split:
                opened[split].write(_line(moved(fields, None, folders[split])))
                counts[split][label] += 1
    if not labels.are_labels:
        counts = {split: Counter({"": each.total()}) for split, each in counts.items()}
    return Written(counts, labels, read)


def prompt_key(row: Row) -> bytes:
    """Returns a hash of the row's prompt that ignores letter case, spacing and the system prompt.

    For a row with images it is a hash of the first, since all questions about an image belong in one split.
    """
    if row.image_paths:
        return _hash(next(iter(row.image_paths)))
    if row.conversation:
        opening = row.conversation.opening
        questions = [message for message in opening if message["role"] == "user"]
        prompt = " ".join(message["content"] for message in questions or opening)
    else:
        prompt = row.prompt or row.target
    return _hash(" ".join(prompt.casefold().split()))


def _divided(
    rows: Iterable[Row], labels: LabelCounts, division: Division, shares: Mapping[str, float], folder: Path
) -> Iterator[tuple[str | None, str, dict[str, Any]]]:
    """Yields each row's split, label and fields. A row outside the sample has no split.

    The rows wait in a temporary file until all are counted.
    """
    with TemporaryFile(dir=folder) as spool:
        entries, names = [], dict[str, str]()
        for row in rows:
            label = labels.add(row)
            draw = _hash(f"{division.seed} {row.fields['id']}") if division.sample else b""
            images = tuple(map(_hash, row.image_paths))
            entries.append(ImportedRow(draw, prompt_key(row), names.setdefault(label, label), images))
            spool.write(_line(row.fields))
        if names.keys() - {""} and not labels.are_labels:
            entries = [entry._replace(label="") for entry in entries]
        entries = _linked_by_images(entries, division.settled)
        drawn = _sample(entries, division.sample) if division.sample else None
        held = _held_out(entries if drawn is None else drawn, shares, division.settled)
        taken = set(drawn or ())
        spool.seek(0)
        for entry, line in zip(entries, spool, strict=True):
            if drawn is not None and entry not in taken:
                yield None, entry.label, {}
                continue
            split, fields = held.get(entry.prompt, "train"), json.loads(line)
            if shares:
                fields["metadata"] = fields.get("metadata", {}) | {"derived_split": split}
            yield split, entry.label, fields


def _linked_by_images(entries: list[ImportedRow], settled: Container[bytes]) -> list[ImportedRow]:
    """Gives one prompt to all rows that shared images link, directly or through other rows. A settled one is kept."""
    leaders: dict[bytes, bytes] = {}

    def leader(key: bytes) -> bytes:
        while key in leaders:
            leaders[key] = key = leaders.get(leaders[key], leaders[key])
        return key

    for entry in entries:
        linked = sorted(set(map(leader, entry.images)), key=lambda key: (key not in settled, key))
        leaders.update((key, linked[0]) for key in linked[1:])
    return [entry._replace(prompt=leader(entry.prompt)) for entry in entries] if leaders else entries


def _sample(entries: Sequence[ImportedRow], size: int) -> list[ImportedRow]:
    """Returns the entries with the lowest draws of each label, in proportion. If there is room, no label is lost."""
    groups = defaultdict[str, list[ImportedRow]](list)
    for entry in sorted(entries):
        groups[entry.label].append(entry)
    taken, left, least = list[ImportedRow](), len(entries), int(size >= len(groups))
    for number, group in enumerate(sorted(groups.values(), key=len), 1):
        room = size - len(taken)
        share = max(least, round(room * len(group) / left))
        taken += group[: min(share, room - least * (len(groups) - number))]
        left -= len(group)
    return taken


def _held_out(
    entries: Sequence[ImportedRow], shares: Mapping[str, float], settled: Mapping[bytes, str]
) -> dict[bytes, str]:
    """Returns the split of each prompt that isn't trained on. A prompt with several labels counts under the first."""
    sizes, label = Counter(entry.prompt for entry in entries), dict[bytes, str]()
    for entry in entries:
        label[entry.prompt] = min(entry.label, label.get(entry.prompt, entry.label))
    held = {key: settled[key] for key in sizes if settled.get(key) in shares}
    for split, fraction in shares.items():
        groups = defaultdict[str, dict[bytes, int]](dict)
        for key in sorted(key for key in sizes if key not in held and key not in settled):
            groups[label[key]][key] = sizes[key]
        has = sum(sizes[key] for key in held if held[key] == split)
        chosen = _hold_out(list(groups.values()), fraction * len(entries) - has)
        if entries and not chosen and not has:
            free = sorted((size, key) for group in groups.values() for key, size in group.items())
            if len(free) < 2:
                raise InputError(
                    f"--{split}-output: the rows have too few {'new ' if settled else ''}prompts for one to be "
                    "held out. Leave it out; or, for a text file, pass --documents paragraph."
                )
            chosen = [free[0][1]]
        held |= dict.fromkeys(chosen, split)
    return held


def _hold_out(groups: list[dict[bytes, int]], wanted: float) -> list[bytes]:
    """Picks about `wanted` rows, from each label's prompts in proportion. Each label keeps a prompt to train on.

    A group has the number of rows of each of its prompts. One is taken if it brings its label nearer to its share.
    """
    held, left = [], sum(sum(group.values()) for group in groups)
    for group in sorted(groups, key=lambda group: sum(group.values())):
        rows, count, prompts = sum(group.values()), 0, 0
        for key, size in group.items():
            if count + size / 2 < wanted * (rows / left) and prompts < len(group) - 1:
                held.append(key)
                count, prompts = count + size, prompts + 1
        wanted, left = wanted - count, left - rows
    return held


def _line(fields: dict[str, object]) -> bytes:
    return json.dumps(fields, ensure_ascii=False).encode() + b"\n"


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:KEY_BYTES]

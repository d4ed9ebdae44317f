"""A job's data steps, one at a time: from a pinned manifest to padded batches."""

import json
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from pydantic import ValidationError

from truetune.data.examples import Example
from truetune.data.manifest import open_manifest
from truetune.data.plan import epoch_order
from truetune.data.rows import Row, parse_row
from truetune.data.strict_json import RowError
from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.data.tokenize.tables import encode_rows, example_of
from truetune.errors import InputError, ManifestError, quote
from truetune.job.schema import ManifestPin, Split

IGNORED = -100
T = TypeVar("T")


class Tokenised(NamedTuple):
    accepted: list[Example]
    rejected: list[dict[str, Any]]  # each as a line of rejections.jsonl


def load_manifest(path: str | os.PathLike[str], sha256: str, split: Split = "train") -> list[Row]:
    """Returns a manifest's rows, checked as a job checks them. `split` is the `metadata.derived_split` allowed."""
    if split not in ("train", "val"):
        raise InputError(f'split is {quote(split)}. Make it "train" or "val".')
    try:
        pin = ManifestPin(path=os.fspath(path), sha256=sha256)
    except ValidationError as errors:
        error = errors.errors()[0]
        raise ManifestError(f"{error['loc'][0]}: {error['msg'].removeprefix('Value error, ')}.") from None
    rows, lines = [], dict[str, int]()
    for chunk in open_manifest(split, pin, None).chunks:
        for number, line in enumerate(chunk.lines(), chunk.first_line):
            try:
                if (row := parse_row(line, split, chunk.folder)).is_forgotten:
                    continue
                rows.append(row)
                if lines.setdefault(row.id, number) != number:
                    raise RowError(f"id {quote(row.id)} is already on line {lines[row.id]}. Give each row its own id.")
            except RowError as error:
                raise ManifestError(f"{pin.path} line {number}: {error}") from None
    return rows


def tokenise(rows: Iterable[Row], tokenizer: Any, max_seq_len: int = 1024) -> Tokenised:
    """Tokenises rows as a job does. A text over `max_seq_len` is cut into windows; other such rows are rejected."""
    if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token_id is None:
        raise InputError("tokenizer: it must be one of transformers' with a tokenizer.json and an EOS token.")
    if max_seq_len < 3:
        raise InputError(f"max_seq_len is {max_seq_len}. Make it 3 or more.")
    rows, result = list(rows), Tokenised([], [])
    encoded = encode_rows(rows, RowTokenizer.of(tokenizer, 2**31, max_seq_len))
    for row in rows:
        try:
            records = next(encoded)
        except RowError as error:
            raise ManifestError(f"The row with id {quote(row.id)}: {error}") from None
        for record in records:
            if "rejection" in record:
                result.rejected.append(json.loads(record["rejection"]))
            else:
                result.accepted.append(example_of(record))
    return result


def batches(
    examples: Sequence[T], batch_size: int, seed: int = 0, epoch: int = 1, shuffle: bool = True
) -> list[list[T]]:
    """Returns the batches of a job with these settings in that epoch, which counts from 1. The last may be short."""
    if batch_size < 1:
        raise InputError(f"batch_size is {batch_size}. Make it 1 or more.")
    order = epoch_order(len(examples), seed if shuffle else None, epoch).tolist()
    return [[examples[at] for at in order[start : start + batch_size]] for start in range(0, len(order), batch_size)]


def collate(examples: Sequence[Example], pad_token_id: int = 0) -> dict[str, Any]:
    """Returns a batch padded on the right. As in transformers, `labels` line up with `input_ids`, and aren't shifted.

    Padding is masked by its place and never by its id, so any `pad_token_id` will do.
    """
    if not examples:
        raise InputError("collate: there are no examples. Give it at least one.")
    if any(example.alternatives for example in examples):
        raise InputError(
            "collate: a batch has no place for a preference pair. Pass each pair's `sequences`, or run a job."
        )
    shape = (len(examples), max(len(example.tokens) for example in examples))
    inputs, labels, mask = (torch.full(shape, fill) for fill in (pad_token_id, IGNORED, 0))
    for position, example in enumerate(examples):
        length = len(example.tokens)
        inputs[position, :length], mask[position, :length] = torch.tensor(example.tokens), 1
        labels[position, :length] = torch.tensor(np.where(example.supervised, example.tokens, IGNORED))
    return {
        "input_ids": inputs,
        "labels": labels,
        "attention_mask": mask,
        "target_tokens": sum(len(example.targets) for example in examples),
        "example_ids": [example.id for example in examples],
    }

"""Reads chosen rows of a safetensors file's tensors. In an object store, only those rows are downloaded."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truetune.distributed.group import ALONE, Group
from truetune.storage.location import Location

READ_BYTES = 16 * 2**20
ROUND_BYTES = 256 * 2**20  # the most that a group reads before its members exchange what they have read
DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class _Piece:
    """A run of a file's bytes, and the rows that they belong in."""

    start: int
    stop: int
    dtype: torch.dtype
    target: Tensor


class TensorFile:
    """A safetensors file's header. The library's own reader needs the whole file on a disk."""

    def __init__(self, path: Location) -> None:
        self.path = path
        with path.open("rb", buffering=2**16) as file:
            length = int.from_bytes(file.read(8), "little")
            self.entries: dict[str, Any] = json.loads(file.read(length))
        self.metadata: dict[str, str] = self.entries.pop("__metadata__", {})
        self._data_start = 8 + length

    def fill(self, wanted: Iterable[tuple[str, int, Tensor]], group: Group = ALONE) -> None:
        """For each (name, row, target), fills the target with the named tensor's rows from that one on.

        A group's members must want the same rows. Each reads a share of them, and passes it to the others.
        """
        limit = min(READ_BYTES, ROUND_BYTES // group.size)
        pieces = [piece for name, row, target in wanted for piece in self._pieces(name, row, target, limit)]
        reads = list(_joined(sorted(pieces, key=lambda piece: piece.start), limit))
        with self.path.open("rb", buffering=0) as file:
            for first in range(0, len(reads), group.size):
                shares = reads[first : first + group.size]
                own = [self._read(file, share) for share in shares[group.rank : group.rank + 1]]
                for share, content in zip(shares, group.gather(own), strict=True):
                    for piece in share:
                        offset, count = piece.start - share[0].start, piece.target.numel()
                        values = torch.frombuffer(content, dtype=piece.dtype, count=count, offset=offset)
                        piece.target.copy_(values.view(piece.target.shape))

    def _pieces(self, name: str, row: int, target: Tensor, limit: int) -> Iterator[_Piece]:
        entry, target = self.entries[name], torch.atleast_1d(target)
        dtype, (rows, *rest) = DTYPES[entry["dtype"]], entry["shape"] or [1]
        if rest != list(target.shape[1:]) or row + len(target) > rows:
            raise ValueError(f"{self.path}: {name} has the shape {entry['shape']}, which isn't the model's.")
        if not target.numel():
            return
        row_bytes = math.prod(rest) * dtype.itemsize
        start = self._data_start + entry["data_offsets"][0] + row * row_bytes
        for some in target.split(max(1, limit // row_bytes)):
            yield _Piece(start, start := start + len(some) * row_bytes, dtype, some)

    def _read(self, file: Any, pieces: list[_Piece]) -> bytearray:
        content = bytearray(pieces[-1].stop - pieces[0].start)
        file.seek(pieces[0].start)
        rest = memoryview(content)
        while rest:
            if not (count := file.readinto(rest)):
                raise ValueError(f"{self.path}: the file ends before its tensors do.")
            rest = rest[count:]
        return content


def _joined(pieces: list[_Piece], limit: int) -> Iterator[list[_Piece]]:
    """Yields runs of adjacent pieces, each for one request of about `limit` bytes at most."""
    run = pieces[:1]
    for before, piece in itertools.pairwise(pieces):
        if piece.start != before.stop or piece.stop - run[0].start > limit:
            yield run
            run = []
        run.append(piece)
    if run:
        yield run

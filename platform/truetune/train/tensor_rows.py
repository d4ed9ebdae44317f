"""Reads chosen rows of a safetensors file's tensors. In an object store, only those rows are downloaded."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truetune.distributed.group import ALONE, Group
from truetune.storage.location import Location
from truetune.storage.tensor_files import read_header, read_range

READ_BYTES = 16 * 2**20  # the most that one request reads
ROUND_BYTES = 256 * 2**20  # the most that a group reads before its members exchange what they have read
DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class _Piece:
    """A range of a file's bytes, and the rows of a tensor that they are read into."""

    start: int
    stop: int
    dtype: torch.dtype
    target: Tensor


@dataclass(frozen=True)
class Rows:
    """Some of a stored tensor's rows, and the tensor to read them into."""

    name: str  # of the stored tensor
    first: int  # the first row to read
    target: Tensor  # its length is the number of rows


class TensorFile:
    """A safetensors file, on a disk or in an object store, from which rows are read into torch's tensors."""

    def __init__(self, path: Location) -> None:
        header = read_header(path)
        self.path = path
        self.entries = header.entries
        self.metadata = header.metadata

    def fill(self, wanted: Iterable[Rows], group: Group = ALONE) -> None:
        """Reads the wanted rows into their targets.

        A group's members must want the same rows. Each reads a share of them, and passes it to the others.
        """
        limit = min(READ_BYTES, ROUND_BYTES // group.size)
        pieces = [piece for rows in wanted for piece in self._pieces(rows, limit)]
        reads = list(_joined(sorted(pieces, key=lambda piece: piece.start), limit))
        with self.path.open("rb", buffering=0) as file:
            for first in range(0, len(reads), group.size):
                shares = reads[first : first + group.size]
                own = [self._read(file, share) for share in shares[group.rank : group.rank + 1]]
                for share, content in zip(shares, group.gather(own), strict=True):
                    for piece in share:
                        offset = piece.start - share[0].start
                        values = torch.frombuffer(content, dtype=piece.dtype, count=piece.target.numel(), offset=offset)
                        piece.target.copy_(values.view(piece.target.shape))

    def _pieces(self, rows: Rows, limit: int) -> Iterator[_Piece]:
        """Yields the byte ranges that hold the rows, each of at most `limit` bytes or else of one row."""
        entry = self.entries[rows.name]
        target = torch.atleast_1d(rows.target)
        row_count, *row_shape = entry.shape or (1,)
        if row_shape != list(target.shape[1:]) or rows.first + len(target) > row_count:
            raise ValueError(f"{self.path}: {rows.name} has the shape {list(entry.shape)}, which isn't the model's.")
        if not target.numel():
            return
        dtype = DTYPES[entry.dtype]
        row_bytes = math.prod(row_shape) * dtype.itemsize
        start = entry.start + rows.first * row_bytes
        for block in target.split(max(1, limit // row_bytes)):
            stop = start + len(block) * row_bytes
            yield _Piece(start, stop, dtype, block)
            start = stop

    def _read(self, opened: Any, pieces: list[_Piece]) -> bytearray:
        """Returns the bytes of adjacent pieces."""
        content = bytearray(pieces[-1].stop - pieces[0].start)
        read_range(self.path, opened, pieces[0].start, memoryview(content))
        return content


def _joined(pieces: list[_Piece], limit: int) -> Iterator[list[_Piece]]:
    """Groups pieces that are adjacent in the file, so that one request of up to `limit` bytes reads each group."""
    run = pieces[:1]
    for before, piece in itertools.pairwise(pieces):
        if piece.start != before.stop or piece.stop - run[0].start > limit:
            yield run
            run = []
        run.append(piece)
    if run:
        yield run

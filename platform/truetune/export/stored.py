"""Reads a model's or an adapter's tensors as NumPy matrices, a block of rows at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from truetune.errors import InputError
from truetune.export.floats import STORED_AS, widen
from truetune.storage.tensor_files import Entry, Shape, Truncated, checked_entries, model_entries, read_range

BLOCK = 2**18  # numbers at a time: few enough to stay in a CPU's cache


@dataclass(frozen=True)
class Stored(Entry[Path]):
    """One tensor in a safetensors file, read as a matrix whose rows are as long as its last dimension."""

    @property
    def is_float(self) -> bool:
        return self.dtype in STORED_AS

    def raw(self, rows: slice) -> np.ndarray:
        """Returns those rows as the file has them: floats in their STORED_AS type, and any other type as bytes."""
        count, width = as_matrix(self.shape)
        first, last, _ = rows.indices(count)
        row_bytes = self.size // max(count, 1)
        content = np.empty((last - first, row_bytes), np.uint8)
        try:
            with self.file.open("rb", buffering=0) as opened:
                read_range(self.file, opened, self.start + first * row_bytes, content.reshape(-1).data)
        except Truncated:
            raise InputError(
                f"{self.file}: changed during the merge. Let whatever writes it finish, and run again."
            ) from None
        return content.view(STORED_AS[self.dtype]).reshape(last - first, width) if self.is_float else content

    def read(self, rows: slice = slice(None)) -> np.ndarray:
        """Returns those rows in fp32."""
        return widen(self.raw(rows))


def as_matrix(shape: Shape) -> tuple[int, int]:
    """Returns the rows and columns of a tensor with all but its last dimension flattened."""
    columns = shape[-1] if shape else 1
    return math.prod(shape[:-1]), columns


def blocks(shape: Shape) -> Iterator[slice]:
    """Yields slices that cover a tensor's rows, about BLOCK numbers at a time."""
    count, width = as_matrix(shape)
    step = max(1, BLOCK // max(width, 1))
    return (slice(first, min(first + step, count)) for first in range(0, count, step))


def tensors_in(file: Path) -> dict[str, Stored]:
    """Returns a safetensors file's tensors by name."""
    return {name: Stored(**vars(entry)) for name, entry in checked_entries(file).items()}


def tensors_of_model(folder: Path) -> dict[str, Stored]:
    """Returns a model's tensors by name, from the files that transformers would load."""
    return {name: Stored(**vars(entry)) for name, entry in model_entries(folder).items()}

"""The changes that adapters make to one stored tensor. Each can be applied to any block of the tensor's rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Protocol

import numpy as np

from truetune.export.stored import Stored, as_matrix, blocks
from truetune.storage.tensor_files import Shape

Product = Callable[[np.ndarray, np.ndarray], np.ndarray]


class WeightChange(Protocol):
    def apply(self, values: np.ndarray, rows: slice, product: Product) -> np.ndarray:
        """Returns the new fp32 values of those rows, and leaves `values` as they are."""


@dataclass(frozen=True)
class Recipe:
    """How to compute one tensor of the merged model: a tensor to start from, and the changes to apply in order."""

    original: Stored  # the base model's tensor
    start: Stored  # the same, or an adapter's whole tensor, which replaces it and every earlier change
    changes: tuple[WeightChange, ...] = ()
    taken: np.ndarray | None = None  # the rows of `start`, if it is a parameter that the files split
    grown: Shape | None = None  # its shape, if it has more tokens than `start`; theirs start as zeros

    @property
    def shape(self) -> Shape:
        if self.taken is not None:
            return self.original.shape
        return self.grown or self.start.shape

    @property
    def is_changed(self) -> bool:
        return bool(self.changes) or self.start is not self.original or bool(self.grown)

    def then(self, change: WeightChange) -> "Recipe":
        return replace(self, changes=(*self.changes, change))

    def started(self, rows: slice) -> np.ndarray:
        """Returns those rows in fp32, before any change."""
        if self.grown:
            count, width = as_matrix(self.grown)
            stored, _ = as_matrix(self.start.shape)
            first, last, _ = rows.indices(count)
            values = self.start.read(slice(min(first, stored), min(last, stored)))
            return np.pad(values, [(0, last - first - len(values)), (0, width - values.shape[1])])
        if self.taken is None:
            return self.start.read(rows)
        wanted = self.taken[rows]
        return self.start.read(slice(wanted.min(), wanted.max() + 1))[wanted - wanted.min()]

    def values(self, rows: slice, product: Product = np.matmul, start: np.ndarray | None = None) -> np.ndarray:
        values = self.started(rows) if start is None else start
        for change in self.changes:
            values = change.apply(values, rows, product)
        return values

    def equals(self, other: "Recipe") -> bool:
        same = (np.array_equal(self.values(rows), other.values(rows)) for rows in blocks(self.shape))
        return self.shape == other.shape and all(same)


@dataclass(frozen=True)
class LowRank:
    """Adds `scale * b @ a`, or its transpose. With experts, a[E * R, I] and b[O, R * E] hold one product for each."""

    a: Stored
    b: Stored
    scale: float
    transposed: bool
    experts: int = 1
    taken: np.ndarray | None = None  # the parameter's rows that this tensor holds, if not all

    def apply(self, values: np.ndarray, rows: slice, product: Product) -> np.ndarray:
        left, right = _factors(self.a, self.b, self.experts, self.transposed)
        wanted = np.arange(rows.start, rows.stop) if self.taken is None else self.taken[rows]
        experts, own = np.divmod(wanted, left.shape[1])
        starts = [0, *np.flatnonzero(np.diff(experts)) + 1, len(wanted)]
        parts = [product(left[experts[at], own[at:to]], right[experts[at]]) for at, to in pairwise(starts)]
        update = parts[0] if len(parts) == 1 else np.concatenate(parts)
        update *= np.float32(self.scale)
        update += values
        return update


@lru_cache(maxsize=8)  # one tensor's blocks come one after another
def _factors(a: Stored, b: Stored, experts: int, transposed: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the two factors of each expert's update, as [E, rows, R] and [E, R, columns]."""
    down = a.read().reshape(experts, -1, a.shape[1])
    up = b.read().reshape(b.shape[0], -1, experts).transpose(2, 0, 1)
    left, right = (down.swapaxes(1, 2), up.swapaxes(1, 2)) if transposed else (up, down)
    return np.ascontiguousarray(left), np.ascontiguousarray(right)


@dataclass(frozen=True)
class Magnitudes:
    """Scales each output's weights to the length that DoRA trained."""

    lengths: Stored
    whole: Recipe | None = None  # the recipe so far, if each output is a column and so spans the blocks
    taken: np.ndarray | None = None

    def apply(self, values: np.ndarray, rows: slice, product: Product) -> np.ndarray:
        if self.whole:
            return values * _ratio(self.lengths.read()[0], self._column_norms)
        lengths = self.lengths.read()[0, rows if self.taken is None else self.taken[rows]]
        return values * _ratio(lengths, np.linalg.norm(values, axis=1))[:, None]

    @cached_property
    def _column_norms(self) -> np.ndarray:
        assert self.whole
        squares = np.zeros(as_matrix(self.whole.shape)[1])
        for rows in blocks(self.whole.shape):
            squares += np.square(self.whole.values(rows), dtype=np.float64).sum(0)
        return np.sqrt(squares).astype(np.float32)


def _ratio(lengths: np.ndarray, norms: np.ndarray) -> np.ndarray:
    return lengths / np.where(norms > 0, norms, 1)


@dataclass(frozen=True)
class Offset:
    """Adds the scaled bias that PEFT's `lora_bias` trains."""

    bias: Stored
    scale: float

    def apply(self, values: np.ndarray, rows: slice, product: Product) -> np.ndarray:
        return values + self.bias.read() * np.float32(self.scale)


@dataclass(frozen=True)
class NewRows:
    """Replaces the embedding rows of PEFT's `trainable_token_indices` with their trained values."""

    rows: Stored
    token_ids: list[int]

    def apply(self, values: np.ndarray, rows: slice, product: Product) -> np.ndarray:
        values = values.copy()
        for index, token_id in enumerate(self.token_ids):
            if rows.start <= token_id < rows.stop:
                values[token_id - rows.start] = self.rows.read(slice(index, index + 1))
        return values

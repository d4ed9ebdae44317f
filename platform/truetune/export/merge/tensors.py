"""Computes a merged tensor from its recipe a block at a time, in fp32, and rounds it once."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from truetune.export.floats import STORED_AS, narrow, widen
from truetune.export.merge.changes import Product, Recipe
from truetune.export.writer import kept_in_fp32
from truetune.storage.tensor_files import OutputTensor


@dataclass(frozen=True)
class Rounding:
    """What rounding did to the adapters' update of some weights."""

    update: float = 0  # the update's sum of squares
    kept: float = 0  # the update's dot product with the change that the rounded weights show
    overflows: int = 0

    def __add__(self, other: "Rounding") -> "Rounding":
        return Rounding(self.update + other.update, self.kept + other.kept, self.overflows + other.overflows)

    @property
    def lost(self) -> float:
        """The share of the update that the rounded weights lack. Noise that is unrelated to it doesn't count."""
        return max(0.0, 1 - self.kept / self.update) if self.update else 0.0


def outputs_of(recipes: Mapping[str, Recipe], dtype: str | None) -> Iterator[OutputTensor]:
    """Yields the tensors to write. With no `dtype`, each keeps the base's."""
    kept = kept_in_fp32([recipe.original for recipe in recipes.values()])
    for name, recipe in recipes.items():
        if not recipe.start.is_float:
            yield OutputTensor(name, recipe.start.dtype, recipe.shape, recipe.start.size)
        else:
            own = dtype if dtype and recipe.original.name not in kept else recipe.original.dtype
            yield OutputTensor(name, own, recipe.shape, math.prod(recipe.shape) * np.dtype(STORED_AS[own]).itemsize)


def merged_block(recipe: Recipe, dtype: str, rows: slice, product: Product) -> tuple[np.ndarray, Rounding]:
    """Returns some rows of a merged tensor, flat and in `dtype`, and what rounding did to them."""
    if not recipe.start.is_float or (not recipe.is_changed and dtype == recipe.start.dtype):
        return recipe.start.raw(rows).reshape(-1), Rounding()
    before = recipe.started(rows)
    values = recipe.values(rows, product, before)
    rounded, overflows = narrow(values, dtype, recipe.is_changed)
    if dtype == "F32" or not recipe.is_changed:
        return rounded.reshape(-1), Rounding(overflows=overflows)
    if recipe.start is not recipe.original and recipe.shape == recipe.original.shape:
        before = recipe.original.read(rows)
    update = values - before
    shown = widen(rounded) - before
    return rounded.reshape(-1), Rounding(float(np.vdot(update, update)), float(np.vdot(shown, update)), overflows)

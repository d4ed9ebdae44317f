"""Follows each recipe a block at a time, rounds once, and writes safetensors files as it goes."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np

from truetune.export.floats import STORED_AS, narrow, widen
from truetune.export.merge.changes import Product, Recipe
from truetune.export.stored import INDEX, SINGLE, blocks
from truetune.threads import in_order


@dataclass(frozen=True)
class Output:
    name: str
    recipe: Recipe
    dtype: str

    @property
    def size(self) -> int:
        start = self.recipe.start
        return math.prod(self.recipe.shape) * np.dtype(STORED_AS[self.dtype]).itemsize if start.is_float else start.size


@dataclass(frozen=True)
class Rounding:
    update: float = 0  # this and the next are sums of squares
    error: float = 0  # between the update and what the rounded weights show of it
    overflows: int = 0

    def __add__(self, other: "Rounding") -> "Rounding":
        return Rounding(self.update + other.update, self.error + other.error, self.overflows + other.overflows)

    @property
    def lost(self) -> float:
        return math.sqrt(self.error / self.update) if self.update else 0.0


def outputs_of(recipes: Mapping[str, Recipe], dtype: str | None) -> list[Output]:
    """With no `dtype`, each tensor keeps the base's. A 16-bit base's few fp32 tensors are so on purpose, and stay."""
    sizes = Counter[str]()
    for recipe in recipes.values():
        sizes[recipe.original.dtype] += recipe.original.size
    is_narrow = sizes["F16"] + sizes["BF16"] > sizes["F32"]

    def chosen(recipe: Recipe) -> str:
        own = recipe.original.dtype
        if not recipe.start.is_float:
            return recipe.start.dtype
        return own if dtype is None or (is_narrow and own == "F32") else dtype

    return [Output(name, recipe, chosen(recipe)) for name, recipe in sorted(recipes.items())]


def write_shards(
    outputs: list[Output], folder: Path, shard_bytes: int, product: Product, advance: Callable[[int], None]
) -> tuple[dict[str, str], Rounding]:
    """Returns each file's SHA-256."""
    shards, size = [list[Output]()], 0
    for output in outputs:
        if shards[-1] and size + output.size > shard_bytes:
            shards, size = [*shards, []], 0
        shards[-1].append(output)
        size += output.size
    names = (
        [f"model-{n + 1:05d}-of-{len(shards):05d}.safetensors" for n in range(len(shards))] if shards[1:] else [SINGLE]
    )
    hashes, total = {}, Rounding()
    for name, shard in zip(names, shards, strict=True):
        # The widest types first, which leaves every tensor aligned.
        shard.sort(key=lambda output: -output.size // max(1, math.prod(output.recipe.shape)))
        digest = hashlib.sha256(header := _header(shard))
        with (folder / name).open("wb") as file:
            file.write(header)
            work = ((output, rows) for output in shard for rows in blocks(output.recipe.shape))
            for content, rounding in in_order(lambda each: _block(*each, product), work):
                file.write(content.data)
                digest.update(content.data)
                total += rounding
                advance(content.nbytes)
        hashes[name] = digest.hexdigest()
    if shards[1:]:
        files = {output.name: name for name, shard in zip(names, shards, strict=True) for output in shard}
        index = {"metadata": {"total_size": sum(output.size for output in outputs)}, "weight_map": files}
        (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
    return hashes, total


def _header(shard: list[Output]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    for output, end in zip(shard, accumulate(output.size for output in shard), strict=True):
        entries[output.name] = {
            "dtype": output.dtype,
            "shape": output.recipe.shape,
            "data_offsets": [end - output.size, end],
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _block(output: Output, rows: slice, product: Product) -> tuple[np.ndarray, Rounding]:
    recipe = output.recipe
    if not recipe.start.is_float or (not recipe.is_changed and output.dtype == recipe.start.dtype):
        return recipe.start.raw(rows).reshape(-1), Rounding()
    values = recipe.values(rows, product, before := recipe.started(rows))
    rounded, overflows = narrow(values, output.dtype)
    if output.dtype == "F32" or not recipe.is_changed:
        return rounded.reshape(-1), Rounding(overflows=overflows)
    if recipe.start is not recipe.original and recipe.shape == recipe.original.shape:
        before = recipe.original.read(rows)
    update = values - before
    error = widen(rounded) - update
    error -= before if output.dtype == recipe.original.dtype else widen(narrow(before, output.dtype)[0])
    return rounded.reshape(-1), Rounding(float(np.vdot(update, update)), float(np.vdot(error, error)), overflows)

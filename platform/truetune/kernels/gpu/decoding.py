"""The sampler's Triton kernels. They touch only the tokens that they need, and take every length from the device."""

# mypy: disable-error-code="no-untyped-def"

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from truetune.kernels import torch_ops
from truetune.kernels.key_values import KeyValues

TILE_BYTES = 2**14  # of the keys that are read at a time


def store(cache: KeyValues, key: Tensor, value: Tensor, rows: Tensor, positions: Tensor) -> None:
    """Runs `torch_ops.store`. Told to be deterministic, torch would sort the indices first."""
    for held, states in (cache.keys, key), (cache.values, value):
        assert held.is_contiguous()
        _, heads, places, width = held.shape
        sizes = heads, places, width, cache.shared, triton.next_power_of_2(width)
        _store[len(rows), heads](held, states, rows, positions, *states.stride()[1:], *sizes)


@triton.jit(do_not_specialize=["by_head", "places", "shared"])
def _store(
    held, states, rows, positions, by_head, by_token, by_column, heads, places, width, shared, WIDTH: tl.constexpr
):
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    columns = tl.arange(0, WIDTH)
    values = tl.load(states + head * by_head + token * by_token + columns * by_column, columns < width)
    place = (tl.load(rows + token) * heads + head) * places + tl.load(positions + token) - shared
    tl.store(held + place * width + columns, values.to(held.dtype.element_ty), columns < width)


def decode(
    query: Tensor, cache: KeyValues, positions: Tensor, longest: int, scale: float, window: int | None, **options: Any
) -> Tensor:
    """Runs `torch_ops.decode`, reading each row's own tokens once. With any of the `options`, it is torch's."""
    _, groups, places, width = cache.keys.shape
    if options or width != cache.values.shape[-1]:
        return torch_ops.decode(query, cache, positions, longest, scale, window, **options)
    by_row = query[0].transpose(0, 1).to(cache.keys.dtype).contiguous()  # [B, H, D]
    out = by_row.new_empty(by_row.shape)
    per_group = by_row.shape[1] // groups
    tile_heads, tile_width = (max(16, triton.next_power_of_2(size)) for size in (per_group, width))
    tile_tokens = max(16, TILE_BYTES // (tile_width * out.itemsize))
    held = cache.shared_keys, cache.shared_values, cache.keys, cache.values
    sizes = groups, per_group, width, cache.shared, places, window or cache.shared + places
    _decode[len(positions), groups](
        by_row, *held, positions, out, *sizes, float(scale), tile_heads, tile_width, min(tile_tokens, 64)
    )
    return out[None]


@triton.jit(do_not_specialize=["shared", "places", "window"])
def _decode(
    query,
    shared_keys,
    shared_values,
    keys,
    values,
    positions,
    out,
    groups,
    per_group,
    width,
    shared,
    places,
    window,
    scale,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
):
    """Handles one row's query heads that share a key head. The softmax is rescaled as each tile of keys arrives."""
    row, group = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    heads, columns = tl.arange(0, HEADS)[:, None], tl.arange(0, WIDTH)[None, :]
    at = ((row * groups + group) * per_group + heads) * width + columns
    is_query = (heads < per_group) & (columns < width)
    queries = tl.load(query + at, is_query, 0.0)
    end = tl.load(positions + row).to(tl.int32) + 1
    largest = tl.full((HEADS,), -3e38, tl.float32)
    totals = tl.zeros((HEADS,), tl.float32)
    sums = tl.zeros((HEADS, WIDTH), tl.float32)
    for start in range(tl.maximum(0, end - window), end, TOKENS):
        tokens = start + tl.arange(0, TOKENS)
        is_seen = (tokens[:, None] < end) & (columns < width)
        is_shared = tokens[:, None] < shared
        in_shared = (group * shared + tokens[:, None]) * width + columns
        in_own = ((row * groups + group) * places + tokens[:, None] - shared) * width + columns
        some_keys = tl.load(tl.where(is_shared, shared_keys + in_shared, keys + in_own), is_seen, 0.0)
        some_values = tl.load(tl.where(is_shared, shared_values + in_shared, values + in_own), is_seen, 0.0)
        scores = tl.dot(queries, tl.trans(some_keys), input_precision="ieee") * scale
        scores = tl.where(tokens[None, :] < end, scores, -float("inf"))
        most = tl.maximum(largest, tl.max(scores, 1))
        weights, shrunk = tl.exp(scores - most[:, None]), tl.exp(largest - most)
        totals = totals * shrunk + tl.sum(weights, 1)
        sums = tl.dot(weights.to(some_values.dtype), some_values, sums * shrunk[:, None], input_precision="ieee")
        largest = most
    tl.store(out + at, (sums / totals[:, None]).to(out.dtype.element_ty), is_query)

"""The Triton kernels of the gradient's sum, its norm and the optimizer."""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from truetune.kernels.gpu import BLOCK, OPTIONS

AS_WRITTEN = {"enable_fp_fusion": False}  # each product is rounded, as in torch's version


def add_fixed_point(total: Tensor, values: Tensor, scale: float) -> None:
    """Adds each row of `values[K, N] * scale`, rounded to integers, to the int64 total[N]."""
    assert total.dtype == torch.int64 and total.is_contiguous() and values.shape[1:] == total.shape
    grid = (triton.cdiv(len(total), BLOCK),)
    _add_fixed_point[grid](total, values.contiguous(), len(total), float(scale), len(values), **OPTIONS, **AS_WRITTEN)


@triton.jit
def _add_fixed_point(total, values, length, scale, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.load(total + at, at < length, 0)
    for _ in range(ROWS):
        sums += _round(tl.load(values + at, at < length, 0.0).to(tl.float32) * scale)
        values += length
    tl.store(total + at, sums, at < length)


def sums_of_squares(values: Tensor, scale: Tensor) -> Tensor:
    """Rounds each `(values * scale)²` to an integer, and returns their int64 sum for each block of `values`."""
    sums = values.new_empty(triton.cdiv(len(values), BLOCK), dtype=torch.int64)
    _sums_of_squares[(len(sums),)](values.contiguous(), scale, sums, len(values), **OPTIONS, **AS_WRITTEN)
    return sums


@triton.jit
def _sums_of_squares(values, scale, sums, length, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    scaled = tl.load(values + at, at < length, 0.0).to(tl.float32) * tl.load(scale).to(tl.float32)
    tl.store(sums + tl.program_id(0), tl.sum(_round(scaled * scaled), 0))


@triton.jit
def _round(x):
    """Rounds fp32 to int64, with ties to even.

    Every fp32 from 2^23 on is an integer, so adding 2^23 and subtracting it again rounds a smaller number.
    """
    size = tl.abs(x)
    size = tl.where(size < 8388608.0, (size + 8388608.0) - 8388608.0, size)
    return tl.where(x < 0, -size, size).to(tl.int64)


def store_rounded(target: Tensor, values: Tensor, key: int) -> None:
    """Writes the fp32 `values` into the bf16 `target`, rounded as `rounding.py` does it, in one sweep."""
    assert target.is_contiguous() and values.is_contiguous() and target.shape == values.shape
    grid = (triton.cdiv(values.numel(), BLOCK),)
    _store_rounded[grid](target.view(torch.int16), values, values.numel(), values.shape[-1], key, **OPTIONS)


@triton.jit(do_not_specialize=["key"])
def _store_rounded(target, values, length, width, key, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    bits = tl.load(values + at, at < length, 0.0).to(tl.int32, bitcast=True)
    draw = (bits >> 16) * 0x2C1B3C6D + ((at % width).to(tl.int32) + key) * 0x61C88647
    draw ^= (draw >> 15) & 0x1FFFF
    draw = ((draw * 0x297A2D39) >> 16) & 0xFFFF
    tl.store(target + at, ((bits + draw) >> 16).to(tl.int16), at < length)

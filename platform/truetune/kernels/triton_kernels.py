"""Our own Triton kernels, for the operations that no library has. `torch_ops.py` defines each operation.

No kernel uses atomics or autotuning, so each gives the same bytes every time.
"""

# mypy: disable-error-code="no-untyped-def"
# The kernels' arguments aren't annotated, because Triton would read each annotation as one of its own types.

import torch
import triton
import triton.language as tl
from torch import Tensor

from truetune.kernels.logits import IDENTITY, LogitTransform

BLOCK = 4096
OPTIONS = {"BLOCK": BLOCK, "num_warps": 8}
AS_WRITTEN = {"enable_fp_fusion": False}  # each product is rounded, as in torch's version


def cross_entropy(
    outputs: Tensor, targets: Tensor, transform: LogitTransform = IDENTITY, grad_scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Returns each row's loss and likeliest token, and overwrites `outputs` with their gradient.

    The kernel reads each row twice and writes it once, with no fp32 copy. Liger's cross-entropy isn't used because it
    makes the host wait for a read from the GPU.
    """
    assert outputs.stride(1) == targets.stride(0) == 1 and len(outputs) == len(targets)
    losses = outputs.new_empty(len(targets), dtype=torch.float32)
    likeliest = torch.empty_like(targets)
    stride, width = outputs.stride(0), outputs.shape[1]
    scale, cap = float(transform.scale), float(transform.cap or 0)
    factor = float(grad_scale * transform.scale)
    _cross_entropy[(len(targets),)](
        outputs, targets, losses, likeliest, stride, width, scale, cap, factor, bool(transform.cap), **OPTIONS
    )
    return losses, likeliest


@triton.jit
def _cross_entropy(
    outputs, targets, losses, likeliest, stride, width, scale, cap, factor, CAPPED: tl.constexpr, BLOCK: tl.constexpr
):
    """Handles one row: a first pass finds the softmax's denominator, and a second writes the gradient."""
    row = tl.program_id(0).to(tl.int64)
    outputs += row * stride
    target = tl.load(targets + row)
    largest = tl.full((), -3e38, tl.float32)  # finite, so that a block of minus infinities adds nothing
    total = tl.zeros((), tl.float32)  # the sum of exp(logit - largest) so far
    chosen = tl.zeros((), tl.float32)  # the target's logit
    best = tl.zeros((), tl.int32)  # the likeliest token so far
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = _load_logits(outputs, columns, width, scale, cap, CAPPED)
        most, first = tl.max(logits, 0, return_indices=True, return_indices_tie_break_left=True)
        best = tl.where(most > largest, start + first, best)
        most = tl.maximum(most, largest)
        total = total * tl.exp(largest - most) + tl.sum(tl.exp(logits - most), 0)
        chosen += tl.sum(tl.where(columns == target, logits, 0.0), 0)
        largest = most
    tl.store(losses + row, tl.log(total) - (chosen - largest))
    tl.store(likeliest + row, best.to(tl.int64))
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = _load_logits(outputs, columns, width, scale, cap, CAPPED)
        grad = tl.exp(logits - largest) / total - tl.where(columns == target, 1.0, 0.0)
        if CAPPED:
            grad *= 1 - (logits / cap) * (logits / cap)
        tl.store(outputs + columns, (grad * factor).to(outputs.dtype.element_ty), columns < width)


@triton.jit
def _load_logits(outputs, columns, width, scale, cap, CAPPED: tl.constexpr):
    """Loads a block of a row as fp32 logits, scaled and capped. Columns past the row's end are minus infinity."""
    logits = tl.load(outputs + columns, columns < width, 0.0).to(tl.float32) * scale
    if CAPPED:
        logits = cap * (2 * tl.sigmoid(2 * logits / cap) - 1)  # tanh
    return tl.where(columns < width, logits, -float("inf"))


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

"""The Triton kernels of LoRA under dropout, which apply the mask as they load. No masked copy of the input is made."""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from truetune.kernels import torch_ops

MOST_RANK = 128  # past it, a tile of the low-rank product no longer fits in registers
TILE = 64
SPAN = 1024  # the tokens that one program of the backward pass adds up


def lora_down(x: Tensor, keep: Tensor | None, a: Tensor, scale: float) -> Tensor:
    """Runs `torch_ops.lora_down`. Without a mask it is one matmul, which cuBLAS does."""
    if keep is None or len(a) > MOST_RANK or not len(x):
        return torch_ops.lora_down(x, keep, a, scale)
    (rows, depth), rank = x.shape, len(a)
    low = x.new_empty(rows, rank)
    tensors = x.contiguous(), keep.contiguous(), a.contiguous(), low
    _lora_down[(triton.cdiv(rows, TILE // 2),)](*tensors, rows, depth, rank, float(scale), _padded(rank), TILE)
    return low


@triton.jit(do_not_specialize=["rows"])
def _lora_down(x, keep, a, low, rows, depth, rank, scale, RANK: tl.constexpr, TILE: tl.constexpr):
    """Handles half a tile of tokens, so that a micro-batch makes enough programs to fill the GPU."""
    tokens = (tl.program_id(0).to(tl.int64) * (TILE // 2) + tl.arange(0, TILE // 2))[:, None]
    ranks = tl.arange(0, RANK)[None, :]
    sums = tl.zeros((TILE // 2, RANK), tl.float32)
    for start in range(0, depth, TILE):
        columns = start + tl.arange(0, TILE)
        at, inside = tokens * depth + columns[None, :], (tokens < rows) & (columns[None, :] < depth)
        kept = tl.where(tl.load(keep + at, inside, 0) != 0, tl.load(x + at, inside, 0.0), 0.0).to(x.dtype.element_ty)
        of_a = tl.load(a + ranks * depth + columns[:, None], (ranks < rank) & (columns[:, None] < depth), 0.0)
        sums = tl.dot(kept, of_a, sums, input_precision="ieee")
    tl.store(low + tokens * rank + ranks, (sums * scale).to(low.dtype.element_ty), (tokens < rows) & (ranks < rank))


def lora_backward(x: Tensor, keep: Tensor | None, a: Tensor, grad_low: Tensor, grad_x: Tensor | None) -> Tensor:
    """Runs `torch_ops.lora_backward`, in one sweep over `x`, its mask and its gradient."""
    if keep is None or len(a) > MOST_RANK or not len(x):
        return torch_ops.lora_backward(x, keep, a, grad_low, grad_x)
    assert grad_x is None or grad_x.is_contiguous()
    (rows, depth), rank = x.shape, len(a)
    parts = x.new_empty(triton.cdiv(rows, SPAN), rank, depth, dtype=torch.float32)
    tensors = x.contiguous(), keep.contiguous(), a.contiguous(), grad_low.contiguous(), parts, grad_x
    _lora_backward[triton.cdiv(depth, TILE), len(parts)](*tensors, rows, depth, rank, _padded(rank), TILE, SPAN)
    return parts.sum(0).to(x.dtype)


@triton.jit(do_not_specialize=["rows"])
def _lora_backward(
    x, keep, a, grad_low, parts, grad_x, rows, depth, rank, RANK: tl.constexpr, TILE: tl.constexpr, SPAN: tl.constexpr
):
    """Handles a tile of columns for a span of tokens, and writes that span's part of the gradient of `a`."""
    columns = (tl.program_id(0) * TILE + tl.arange(0, TILE))[None, :]
    span = tl.program_id(1)
    ranks = tl.arange(0, RANK)
    in_a = (ranks[:, None] < rank) & (columns < depth)
    of_a = tl.load(a + ranks[:, None] * depth + columns, in_a, 0.0)
    sums = tl.zeros((RANK, TILE), tl.float32)
    for start in range(span * SPAN, tl.minimum(rows, (span + 1) * SPAN), TILE):
        tokens = (start + tl.arange(0, TILE)).to(tl.int64)[:, None]
        at, inside = tokens * depth + columns, (tokens < rows) & (columns < depth)
        is_kept = tl.load(keep + at, inside, 0) != 0
        kept = tl.where(is_kept, tl.load(x + at, inside, 0.0), 0.0).to(x.dtype.element_ty)
        grad = tl.load(grad_low + tokens * rank + ranks[None, :], (tokens < rows) & (ranks[None, :] < rank), 0.0)
        sums = tl.dot(tl.trans(grad), kept, sums, input_precision="ieee")
        if grad_x is not None:
            added = tl.where(is_kept, tl.dot(grad, of_a, input_precision="ieee"), 0.0)
            tl.store(grad_x + at, (tl.load(grad_x + at, inside, 0.0) + added).to(grad_x.dtype.element_ty), inside)
    tl.store(parts + (span * rank + ranks[:, None]) * depth + columns, sums, in_a)


def _padded(rank: int) -> int:
    """Returns the size of a tile that holds the rank. A tile's side is a power of two, and at least 16."""
    return max(16, triton.next_power_of_2(rank))

"""The Triton kernels that turn a head's outputs into a loss and its gradient, in place."""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from truetune.kernels.gpu import OPTIONS
from truetune.kernels.logits import IDENTITY, LogitTransform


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
    largest, total, best = _empty_softmax()
    chosen = tl.zeros((), tl.float32)  # the target's logit
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = _load_logits(outputs, columns, width, scale, cap, CAPPED)
        largest, total, best = _add_block(largest, total, best, logits, start)
        chosen += tl.sum(tl.where(columns == target, logits, 0.0), 0)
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


def distillation(
    outputs: Tensor,
    teacher: Tensor,
    targets: Tensor,
    transform: LogitTransform,
    temperature: float,
    alpha: float,
    grad_scale: float,
) -> Tensor:
    """Runs `torch_ops.distillation`. It reads each row of both models twice, and makes no fp32 copy."""
    assert outputs.stride(1) == teacher.stride(1) == targets.stride(0) == 1 and len(outputs) == len(teacher)
    results = outputs.new_empty(5, len(targets), dtype=torch.float32)
    shapes = outputs.stride(0), outputs.shape[1], teacher.stride(0), teacher.shape[1]
    numbers = map(float, (transform.scale, transform.cap or 0, temperature, alpha, grad_scale * transform.scale))
    _distillation[(len(targets),)](
        outputs, teacher, targets, results, len(targets), *shapes, *numbers, bool(transform.cap), **OPTIONS
    )
    return results


@triton.jit
def _distillation(
    outputs,
    teacher,
    targets,
    results,
    rows,
    stride,
    width,
    teacher_stride,
    teacher_width,
    scale,
    cap,
    temperature,
    alpha,
    factor,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Handles one row. A first pass finds four softmaxes' denominators: each model's own, and its soft one."""
    row = tl.program_id(0).to(tl.int64)
    outputs += row * stride
    teacher += row * teacher_stride
    target = tl.load(targets + row)
    shared = tl.minimum(width, teacher_width)
    top, total, best = _empty_softmax()
    soft_top, soft_total, soft_best = _empty_softmax()
    their_top, their_total, their_best = _empty_softmax()
    their_soft_top, their_soft_total, their_soft_best = _empty_softmax()
    chosen = tl.zeros((), tl.float32)  # the target's logit
    their_chosen = tl.zeros((), tl.float32)
    for start in range(0, tl.maximum(width, teacher_width), BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = _load_logits(outputs, columns, width, scale, cap, CAPPED)
        theirs = _load_logits(teacher, columns, teacher_width, 1.0, 0.0, False)
        soft = tl.where(columns < shared, logits / temperature, -float("inf"))
        their_soft = tl.where(columns < shared, theirs / temperature, -float("inf"))
        top, total, best = _add_block(top, total, best, logits, start)
        soft_top, soft_total, soft_best = _add_block(soft_top, soft_total, soft_best, soft, start)
        their_top, their_total, their_best = _add_block(their_top, their_total, their_best, theirs, start)
        their_soft_top, their_soft_total, their_soft_best = _add_block(
            their_soft_top, their_soft_total, their_soft_best, their_soft, start
        )
        chosen += tl.sum(tl.where(columns == target, logits, 0.0), 0)
        their_chosen += tl.sum(tl.where(columns == target, theirs, 0.0), 0)
    divergence = tl.zeros((), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = _load_logits(outputs, columns, width, scale, cap, CAPPED)
        theirs = _load_logits(teacher, columns, shared, 1.0, 0.0, False)
        logprobs = logits / temperature - soft_top - tl.log(soft_total)
        their_logprobs = theirs / temperature - their_soft_top - tl.log(their_soft_total)
        their_probs = tl.exp(their_logprobs)
        divergence += tl.sum(tl.where(their_probs == 0, 0.0, their_probs * (their_logprobs - logprobs)), 0)
        grad = (1 - alpha) * (tl.exp(logits - top) / total - tl.where(columns == target, 1.0, 0.0))
        grad += tl.where(columns < shared, alpha * temperature * (tl.exp(logprobs) - their_probs), 0.0)
        if CAPPED:
            grad *= 1 - (logits / cap) * (logits / cap)
        tl.store(outputs + columns, (grad * factor).to(outputs.dtype.element_ty), columns < width)
    tl.store(results + row, tl.log(total) - (chosen - top))
    tl.store(results + rows + row, divergence)
    tl.store(results + 2 * rows + row, tl.log(their_total) - (their_chosen - their_top))
    tl.store(results + 3 * rows + row, (best == target).to(tl.float32))
    tl.store(results + 4 * rows + row, (soft_best == their_soft_best).to(tl.float32))


@triton.jit
def _empty_softmax():
    """Returns the largest logit, the sum of exp(logit - largest) and the likeliest token, before any block.

    The largest logit is finite, so that a block of minus infinities adds nothing.
    """
    return tl.full((), -3e38, tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.int32)


@triton.jit
def _add_block(largest, total, best, logits, start):
    """Returns `_empty_softmax`'s three numbers after one more block of logits, whose first column is `start`."""
    most, first = tl.max(logits, 0, return_indices=True, return_indices_tie_break_left=True)
    best = tl.where(most > largest, start + first, best)
    most = tl.maximum(most, largest)
    return most, total * tl.exp(largest - most) + tl.sum(tl.exp(logits - most), 0), best

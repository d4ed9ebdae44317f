"""The operations that have a version for CPUs, mostly the C in c/, in fp32. `torch_ops.py` says what each computes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from truetune.kernels import torch_ops
from truetune.kernels.compiler import call
from truetune.kernels.key_values import KeyValues
from truetune.kernels.logits import IDENTITY, LogitTransform
from truetune.kernels.packed_batch import PackedBatch


def attention(
    query: Tensor, key: Tensor, value: Tensor, batch: PackedBatch, scale: float, window: int | None, **options: float
) -> Tensor:
    if options or query.shape[-1] != value.shape[-1] or max(batch.key_lengths) > (window or torch.inf):
        return torch_ops.attention(query, key, value, batch, scale, window, **options)
    by_token = (states[0].transpose(0, 1).contiguous() for states in (query, key, value))
    return Attention.apply(*by_token, batch, float(scale))[None]


class Attention(torch.autograd.Function):
    """query[T, H, D] and key, value[T, K, D] into [T, H, D]. It reads a shared prefix where it lies."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, batch: PackedBatch, scale: float) -> Tensor:
        assert query.dtype == key.dtype == value.dtype == torch.float32 and len(query) == sum(batch.query_lengths)
        assert key.shape == value.shape and query.shape[::2] == key.shape[::2] and query.shape[1] % key.shape[1] == 0
        out, totals = torch.empty_like(query), query.new_empty(query.shape[:2])
        _each_example("attend", batch, scale, query, key, value, out, totals)
        ctx.save_for_backward(query, key, value, out, totals)
        ctx.batch, ctx.scale = batch, scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *_ = saved = ctx.saved_tensors
        grads = torch.empty_like(query), torch.zeros_like(key), torch.zeros_like(value)
        _each_example("attend_backward", ctx.batch, ctx.scale, *saved, grad.contiguous(), *grads)
        return *grads, None, None


def _each_example(function: str, batch: PackedBatch, scale: float, query: Tensor, key: Tensor, *more: Tensor) -> None:
    heads, groups, width = query.shape[1], *key.shape[1:]
    scratch = query.new_empty(groups * call("attention_scratch", max(batch.key_lengths), width))
    for span in batch.spans:
        shape = len(span.indices), span.shared, span.indices, heads, groups, width
        call(function, *shape, scale, query, key, *more, scratch)


def decode(
    query: Tensor, cache: KeyValues, positions: Tensor, longest: int, scale: float, window: int | None, **options: Any
) -> Tensor:
    rows, (_, groups, places, width) = len(positions), cache.keys.shape
    if options or width != cache.values.shape[-1] or longest > (window or longest):
        return torch_ops.decode(query, cache, positions, longest, scale, window, **options)
    by_group = query[0].unflatten(0, (groups, -1)).transpose(1, 2).contiguous()  # [K, B, G, D]
    assert by_group.dtype == cache.keys.dtype == torch.float32 and longest - cache.shared <= places
    out, each = torch.empty_like(by_group), by_group.shape[2]
    sizes = rows, groups, each, width, cache.shared, places, longest
    call(
        "decode",
        *sizes,
        float(scale),
        positions,
        by_group,
        cache.shared_keys,
        cache.shared_values,
        cache.keys,
        cache.values,
        out,
        query.new_empty((rows + 1) * each * longest),
    )
    return out.transpose(0, 1).flatten(1, 2)[None]


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        assert x.dtype == weight.dtype == torch.float32 and x.shape[-1:] == weight.shape
        x = x.contiguous()
        out, inverses = torch.empty_like(x), x.new_empty(x.shape[:-1])
        call("norm", inverses.numel(), len(weight), x, weight, float(eps), out, inverses)
        ctx.save_for_backward(x, weight, inverses)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverses = ctx.saved_tensors
        grads = torch.empty_like(x), torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        call("norm_backward", inverses.numel(), len(weight), x, weight, inverses, grad.contiguous(), *grads)
        return *grads, None


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return Rotary.apply(query, cos.float(), sin.float()), Rotary.apply(key, cos.float(), sin.float())


class Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, backward=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, backward=True), None, None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    assert x.dtype == torch.float32
    rows = x.transpose(1, 2).contiguous()  # as a projection left it, so this copies nothing
    out = torch.empty_like(rows)
    call("rotate", *rows.shape[1:], rows, cos.contiguous(), sin.contiguous(), backward, out)
    return out.transpose(1, 2)


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        assert gate.dtype == up.dtype == torch.float32 and gate.shape == up.shape
        gate, up = gate.contiguous(), up.contiguous()
        ctx.save_for_backward(gate, up)
        out = torch.empty_like(gate)
        call("gate", gate.numel(), gate, up, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grads = torch.empty_like(gate), torch.empty_like(up)
        call("gate_backward", gate.numel(), gate, up, grad.contiguous(), *grads)
        return grads


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # A private operator, the only route to oneDNN that doesn't copy its operands.
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def native_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.stride(1) != 1:  # a weight's gradient, on which MKL is the faster
        return torch.nn.functional.linear(x, weight, bias)
    return matmul(x, weight.T, None if bias is None else bias.repeat(len(x), 1))


def matmul(a: Tensor, b: Tensor, onto: Tensor | None = None) -> Tensor:
    (rows, depth), columns = a.shape, b.shape[1]
    out = a.new_empty(rows, columns) if onto is None else onto
    assert a.dtype == b.dtype == out.dtype == torch.float32 and len(b) == depth
    assert out.shape == (rows, columns) and out.is_contiguous()
    if not depth:  # an expert that got no token
        return out.zero_() if onto is None else out
    call("matmul", rows, columns, depth, a, *a.stride(), b, *b.stride(), out, onto is not None)
    return out


def decode_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor | None = None, b: Tensor | None = None, scale: float = 1.0
) -> Tensor | None:
    """Returns None for a weight that lies transposed, as GPT-2's do."""
    (rows, depth), rank, given = x.shape, 0 if a is None else len(a), (weight, bias, a, b)
    if not all(each is None or (each.is_contiguous() and each.dtype == torch.float32) for each in given):
        return None
    assert x.dtype == torch.float32 and weight.shape[1] == depth
    out, scratch = x.new_empty(rows, len(weight)), x.new_empty((depth + rank) * (rows + -rows % 16))
    call("few_rows", rows, len(weight), depth, rank, x.contiguous(), *given, float(scale), out, scratch)
    return out


# NumPy's argmax is vectorised, where torch's isn't.
torch_cross_entropy = partial(torch_ops.cross_entropy, argmax=lambda x: torch.from_numpy(x.numpy().argmax(-1)))


def cross_entropy(
    outputs: Tensor, targets: Tensor, transform: LogitTransform = IDENTITY, grad_scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    if transform != IDENTITY or outputs.dtype != torch.float32 or not outputs.is_contiguous():
        return torch_cross_entropy(outputs, targets, transform, grad_scale)
    assert targets.dtype == torch.int64 and targets.shape == outputs.shape[:1]
    assert not len(targets) or 0 <= targets.min() <= targets.max() < outputs.shape[1]
    losses, likeliest = outputs.new_empty(len(targets)), torch.empty_like(targets)
    call("cross_entropy", *outputs.shape, outputs, targets.contiguous(), float(grad_scale), losses, likeliest)
    return losses, likeliest


def add_fixed_point(total: Tensor, values: Tensor, scale: float) -> None:
    assert (total.dtype, values.dtype, total.shape) == (torch.int64, torch.float32, values.shape[1:])
    for row in values.contiguous():
        call("add_fixed_point", len(total), row, float(scale), total)


def from_fixed_point(total: Tensor, unit: float) -> Tensor:
    assert total.dtype == torch.int64 and total.is_contiguous()
    call("from_fixed_point", len(total), total, float(unit))
    return total.view(torch.float32)[: len(total)]


def sums_of_squares(values: Tensor, scale: Tensor) -> Tensor:
    assert values.dtype == torch.float32 and values.is_contiguous()
    size = torch_ops.slice_size(values)
    sums = torch.empty(-(-len(values) // size), dtype=torch.int64)
    call("sums_of_squares", len(values), size, values, float(scale), sums)
    return sums

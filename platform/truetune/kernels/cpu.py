"""The CPU versions of the kernels, most of which call the fp32 C code in c/. `torch_ops.py` defines each operation."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from truetune.kernels import torch_ops
from truetune.kernels.compiler import call
from truetune.kernels.key_values import KeyValues
from truetune.kernels.logits import IDENTITY, LogitTransform
from truetune.kernels.memory import large_empty
from truetune.kernels.packed_batch import PackedBatch


def attention(
    query: Tensor, key: Tensor, value: Tensor, batch: PackedBatch, scale: float, window: int | None, **options: float
) -> Tensor:
    """Runs causal attention in C, or by `torch_ops.attention` in the cases that the C code lacks.

    Those cases are any of the `options`, values whose width differs from the queries', and a window that hides tokens.
    """
    if options or query.shape[-1] != value.shape[-1] or max(batch.key_lengths) > (window or torch.inf):
        return torch_ops.attention(query, key, value, batch, scale, window, **options)
    query, key, value = (states[0].transpose(0, 1).contiguous() for states in (query, key, value))
    return Attention.apply(query, key, value, batch, float(scale))[None]


class Attention(torch.autograd.Function):
    """Causal attention in C, under autograd: takes query[T, H, D] and key, value[T, K, D], and returns [T, H, D].

    Examples that share a prefix read its keys and values from one place, so no tensor holds copies of them.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, batch: PackedBatch, scale: float) -> Tensor:
        assert query.dtype == key.dtype == value.dtype == torch.float32 and len(query) == sum(batch.query_lengths)
        assert key.shape == value.shape and query.shape[2] == key.shape[2] and query.shape[1] % key.shape[1] == 0
        assert len(key) >= len(query)  # the sampler appends a cached prefix, which has no queries
        out = torch.empty_like(query)
        totals = query.new_empty(query.shape[:2])  # [T, H], the log of each softmax's denominator
        _each_example("attend", batch, scale, query, key, value, out, totals)
        ctx.save_for_backward(query, key, value, out, totals)
        ctx.batch, ctx.scale = batch, scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, out, totals = ctx.saved_tensors
        grad_query, grad_key, grad_value = torch.empty_like(query), torch.zeros_like(key), torch.zeros_like(value)
        _each_example(
            "attend_backward",
            ctx.batch,
            ctx.scale,
            query,
            key,
            value,
            out,
            totals,
            grad.contiguous(),
            grad_query,
            grad_key,
            grad_value,
        )
        return grad_query, grad_key, grad_value, None, None


def _each_example(function: str, batch: PackedBatch, scale: float, query: Tensor, key: Tensor, *more: Tensor) -> None:
    """Calls a C attention function once for each example of the batch. `more` are its tensors that follow `key`."""
    heads = query.shape[1]
    _, groups, width = key.shape
    scratch = query.new_empty(groups * call("attention_scratch", max(batch.key_lengths), width))
    for span in batch.spans:
        length = len(span.indices)
        call(function, length, span.shared, span.indices, heads, groups, width, scale, query, key, *more, scratch)


def decode(
    query: Tensor, cache: KeyValues, positions: Tensor, longest: int, scale: float, window: int | None, **options: Any
) -> Tensor:
    """Runs attention for each row's newest token in C. Falls back to torch in the same cases as `attention`."""
    rows = len(positions)
    _, groups, places, width = cache.keys.shape
    if options or width != cache.values.shape[-1] or longest > (window or longest):
        return torch_ops.decode(query, cache, positions, longest, scale, window, **options)
    by_group = query[0].unflatten(0, (groups, -1)).transpose(1, 2).contiguous()  # [K, B, G, D]
    assert by_group.dtype == cache.keys.dtype == torch.float32 and longest - cache.shared <= places
    heads_per_group = by_group.shape[2]
    out = torch.empty_like(by_group)
    call(
        "decode",
        rows,
        groups,
        heads_per_group,
        width,
        cache.shared,
        places,
        longest,
        float(scale),
        positions,
        by_group,
        cache.shared_keys,
        cache.shared_values,
        cache.keys,
        cache.values,
        out,
        query.new_empty((rows + 1) * heads_per_group * longest),  # scratch for the scores
    )
    return out.transpose(0, 1).flatten(1, 2)[None]


class RMSNorm(torch.autograd.Function):
    """RMSNorm over the last dimension, in C, under autograd."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        assert x.dtype == weight.dtype == torch.float32 and x.shape[-1:] == weight.shape
        x = x.contiguous()
        out = torch.empty_like(x)
        inverses = x.new_empty(x.shape[:-1])  # 1 over each row's root mean square
        call("norm", inverses.numel(), len(weight), x, weight, float(eps), out, inverses)
        ctx.save_for_backward(x, weight, inverses)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverses = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        grad_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        call(
            "norm_backward", inverses.numel(), len(weight), x, weight, inverses, grad.contiguous(), grad_x, grad_weight
        )
        return grad_x, grad_weight, None


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the queries and keys with the rotary embedding applied, in C."""
    return Rotary.apply(query, cos.float(), sin.float()), Rotary.apply(key, cos.float(), sin.float())


class Rotary(torch.autograd.Function):
    """The rotary embedding of x[1, H, T, D], in C, under autograd. `cos` and `sin` get no gradient."""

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
    rows = x.transpose(1, 2).contiguous()  # the layout that a projection's output has, so usually no copy
    out = torch.empty_like(rows)
    _, tokens, heads, width = rows.shape
    call("rotate", tokens, heads, width, rows, cos.contiguous(), sin.contiguous(), backward, out)
    return out.transpose(1, 2)


class SwiGLU(torch.autograd.Function):
    """Computes `silu(gate) * up` in C, under autograd."""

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
        grad_gate, grad_up = torch.empty_like(gate), torch.empty_like(up)
        call("gate_backward", gate.numel(), gate, up, grad.contiguous(), grad_gate, grad_up)
        return grad_gate, grad_up


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `x @ weight.T + bias`, computed by the oneDNN library that comes with torch."""
    # A private operator, the only route to oneDNN that doesn't copy its operands.
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def torch_bf16_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `x @ weight.T + bias` in fp32, from torch's product of the two matrices in bf16."""
    out = torch.nn.functional.linear(x.to(torch.bfloat16), weight.to(torch.bfloat16)).float()
    return out if bias is None else out.add_(bias)


def native_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `x @ weight.T + bias`, computed by our C matmul unless MKL is faster."""
    # `x` is transposed when a weight's gradient is computed. MKL is faster at that, unless it leaves AVX-512 unused.
    if x.stride(1) != 1 and torch.backends.cpu.get_cpu_capability() != "AVX512":
        return torch.nn.functional.linear(x, weight, bias)
    return matmul(x, weight.T, None if bias is None else bias.repeat(len(x), 1))


def matmul(a: Tensor, b: Tensor, onto: Tensor | None = None) -> Tensor:
    """Returns `a @ b` for fp32 matrices of any strides, in C. If `onto` is given, adds the product to it in place."""
    rows, depth = a.shape
    columns = b.shape[1]
    out = large_empty(rows, columns) if onto is None else onto
    assert a.dtype == b.dtype == out.dtype == torch.float32 and len(b) == depth
    assert out.shape == (rows, columns) and out.is_contiguous()
    if not depth:  # an expert that got no token
        return out.zero_() if onto is None else out
    call(
        "matmul", rows, columns, depth, a, a.stride(0), a.stride(1), b, b.stride(0), b.stride(1), out, onto is not None
    )
    return out


def lora_down(x: Tensor, keep: Tensor | None, a: Tensor, scale: float) -> Tensor:
    """Runs `torch_ops.lora_down` in C, with no masked copy of `x`."""
    (rows, depth), rank = x.shape, len(a)
    assert a.shape == (rank, depth) and (keep is None or (keep.shape == x.shape and keep.is_contiguous()))
    low = x.new_empty(rows, rank)
    scratch = x.new_empty(depth * (rank + -rank % 16))
    call("lora_down", rows, depth, rank, x.contiguous(), keep, a.contiguous(), scale, low, scratch)
    return low


def lora_backward(x: Tensor, keep: Tensor | None, a: Tensor, grad_low: Tensor, grad_x: Tensor | None) -> Tensor:
    """Runs `torch_ops.lora_backward` in C, in one sweep over `x`."""
    (rows, depth), rank = x.shape, len(a)
    assert a.shape == (rank, depth) and grad_low.shape == (rows, rank)
    assert all(each is None or (each.shape == x.shape and each.is_contiguous()) for each in (keep, grad_x))
    assert grad_x is None or keep is not None
    grad_a = x.new_zeros(depth, rank)
    scratch = x.new_empty((rows + depth + 16) * (rank + -rank % 16))
    x, a, grad_low = x.contiguous(), a.contiguous(), grad_low.contiguous()
    call("lora_backward", rows, depth, rank, x, keep, a, grad_low, grad_a, grad_x, scratch)
    return grad_a.T


def decode_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor | None = None, b: Tensor | None = None, scale: float = 1.0
) -> Tensor | None:
    """Returns `x @ weight.T + bias + scale * x @ a.T @ b.T`, in C that is tuned for the sampler's few rows.

    Returns None unless every weight is contiguous and fp32; GPT-2's, for example, are stored transposed. The caller
    then uses the ordinary linear kernel.
    """
    rows, depth = x.shape
    rank = 0 if a is None else len(a)
    given = [each for each in (weight, bias, a, b) if each is not None]
    if not all(each.is_contiguous() and each.dtype == torch.float32 for each in given):
        return None
    assert x.dtype == torch.float32 and weight.shape[1] == depth
    padded_rows = rows + -rows % 16  # rounded up to a multiple of 16
    out = x.new_empty(rows, len(weight))
    scratch = x.new_empty((depth + rank) * padded_rows)
    call("few_rows", rows, len(weight), depth, rank, x.contiguous(), weight, bias, a, b, float(scale), out, scratch)
    return out


# torch's cross-entropy with NumPy's argmax, which on a CPU is vectorised and so faster than torch's.
torch_cross_entropy = partial(torch_ops.cross_entropy, argmax=lambda x: torch.from_numpy(x.numpy().argmax(-1)))


def cross_entropy(
    outputs: Tensor, targets: Tensor, transform: LogitTransform = IDENTITY, grad_scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Runs `torch_ops.cross_entropy` in C if `outputs` are contiguous fp32 and need no transform, and else in torch."""
    if transform != IDENTITY or outputs.dtype != torch.float32 or not outputs.is_contiguous():
        return torch_cross_entropy(outputs, targets, transform, grad_scale)
    assert targets.dtype == torch.int64 and targets.shape == outputs.shape[:1]
    assert not len(targets) or 0 <= targets.min() <= targets.max() < outputs.shape[1]
    rows, vocabulary = outputs.shape
    losses = outputs.new_empty(len(targets))
    likeliest = torch.empty_like(targets)
    call("cross_entropy", rows, vocabulary, outputs, targets.contiguous(), float(grad_scale), losses, likeliest)
    return losses, likeliest


def distillation(
    outputs: Tensor, teacher: Tensor, targets: Tensor, transform: LogitTransform, *settings: float
) -> Tensor:
    """Runs `torch_ops.distillation` in C if both models' rows are contiguous fp32 and need no transform."""
    if transform != IDENTITY or not all(x.dtype == torch.float32 and x.is_contiguous() for x in (outputs, teacher)):
        return torch_ops.distillation(outputs, teacher, targets, transform, *settings)
    (rows, width), teachers_width = outputs.shape, teacher.shape[1]
    assert len(teacher) == len(targets) == rows and 0 <= targets.min() <= targets.max() < min(width, teachers_width)
    results = outputs.new_empty(5, rows)
    call("distillation", rows, width, teachers_width, outputs, teacher, targets.contiguous(), *settings, results)
    return results


def add_fixed_point(total: Tensor, values: Tensor, scale: float) -> None:
    """Adds each row of `values[K, N] * scale`, rounded to integers, to the int64 total[N], in C."""
    assert (total.dtype, values.dtype, total.shape) == (torch.int64, torch.float32, values.shape[1:])
    for row in values.contiguous():
        call("add_fixed_point", len(total), row, float(scale), total)


def from_fixed_point(total: Tensor, unit: float) -> Tensor:
    """Returns the int64 total[N] times `unit`, in fp32. The result overwrites the first half of `total`'s memory."""
    assert total.dtype == torch.int64 and total.is_contiguous()
    call("from_fixed_point", len(total), total, float(unit))
    return total.view(torch.float32)[: len(total)]


def sums_of_squares(values: Tensor, scale: Tensor) -> Tensor:
    """Rounds each `(values * scale)²` to an integer, and returns their int64 sum for each slice of `values`, in C."""
    assert values.dtype == torch.float32 and values.is_contiguous()
    size = torch_ops.slice_size(values)
    sums = torch.empty(math.ceil(len(values) / size), dtype=torch.int64)
    call("sums_of_squares", len(values), size, values, float(scale), sums)
    return sums

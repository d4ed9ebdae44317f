"""Attention over examples laid end to end, plugged in through transformers' attention interface."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from truetune.kernels.compiler import call
from truetune.model.packed_batch import PackedBatch

PACKED = "truetune_packed"


@dataclass(frozen=True)
class Window:
    """Stands in for a layer's mask: causal, over the last `size` tokens or, with None, all of them.

    The eager model learns each layer's window from its mask alone. Taking it from the same place
    keeps windows that are far longer than the proof's examples.
    """

    size: int | None


def packed_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Window,
    *,
    batch: PackedBatch,
    native: bool,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """query[1, H, T, D] and key, value[1, K, T, D] into [1, T, H, D], each example by itself."""
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    window, is_usual = attention_mask.size, softcap is None and not dropout and query.shape[-1] == value.shape[-1]
    if is_usual and native and max(batch.lengths) <= (window or torch.inf):
        rows = (states[0].transpose(0, 1).contiguous() for states in (query, key, value))
        return _Native.apply(*rows, batch, float(scale))[None], None
    if batch.seen is not None:
        key, value = (states.index_select(2, batch.seen) for states in (key, value))
    if is_usual and _has_flash(value):
        return _flash(query, key, value, batch, window, scale), None
    examples = zip(query.split(batch.own, 2), key.split(batch.lengths, 2), value.split(batch.lengths, 2), strict=True)
    outputs = [_attend(q, k, v, window, scale, softcap, dropout) for q, k, v in examples]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1), None


def _has_flash(value: Tensor) -> bool:
    return (
        value.is_cuda
        and value.dtype in (torch.bfloat16, torch.float16)
        and value.shape[-1] in (64, 96, 128, 256)
        and torch.cuda.get_device_capability(value.device) >= (8, 0)
    )


def _flash(query: Tensor, key: Tensor, value: Tensor, batch: PackedBatch, window: int | None, scale: float) -> Tensor:
    """All of a pass's examples in one kernel. Its backward pass is deterministic when torch is told to be."""
    from torch.nn.attention.varlen import varlen_attn

    # The rotary embedding may have widened the queries and keys, and autocast doesn't know this operator.
    query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    bounds = batch.starts[0], batch.starts[1], max(batch.own), max(batch.lengths)
    before = -1 if window is None else window - 1
    output: Any = varlen_attn(query, key, value, *bounds, scale=scale, window_size=(before, 0), enable_gqa=True)
    return output[None]


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int | None,
    scale: float,
    cap: float | None,
    dropout: float,
) -> Tensor:
    """The queries are those of the last tokens."""
    own, length = query.shape[2], key.shape[2]
    if cap is None and own == length and (window is None or window >= length):
        return F.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=True, scale=scale, enable_gqa=True
        )
    seen = torch.ones(own, length, dtype=torch.bool, device=query.device)
    seen = seen.tril(length - own).triu(length - own + 1 - (window or length))
    if cap is None:
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask=seen, dropout_p=dropout, scale=scale, enable_gqa=True
        )
    # SDPA has no soft cap.
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    scores = torch.tanh(query @ key.transpose(2, 3) * (scale / cap)) * cap
    weights = scores.masked_fill(~seen, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype)
    return F.dropout(weights, dropout) @ value


class _Native(torch.autograd.Function):
    """query[T, H, D] and key, value[T, K, D] into [T, H, D]. It reads a shared prefix where it lies."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, batch: PackedBatch, scale: float) -> Tensor:
        assert query.dtype == key.dtype == value.dtype == torch.float32 and len(query) == sum(batch.own)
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


def _each_example(function: str, batch: PackedBatch, scale: float, query: Tensor, key: Tensor, *others: Tensor) -> None:
    heads, groups, width = query.shape[1], *key.shape[1:]
    scratch = query.new_empty(call("attention_scratch", max(batch.lengths), width))
    for span in batch.spans:
        shape = len(span.places), span.shared, span.places, heads, groups, width
        call(function, *shape, scale, query, key, *others, scratch)


def _window(local_size: int | None = None, **_: Any) -> Window:
    return Window(local_size)


AttentionInterface.register(PACKED, packed_attention)
AttentionMaskInterface.register(PACKED, _window)

"""Attention over examples laid end to end, plugged in through transformers' attention interface."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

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
    example_lengths: list[int],
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """query[1, H, T, D] and key, value[1, K, T, D] into [1, T, H, D], each example by itself."""
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if softcap is None and not dropout and query.shape[-1] == value.shape[-1] and _has_flash(value):
        return _flash(query, key, value, tuple(example_lengths), attention_mask.size, scale), None
    examples = zip(*(states.split(example_lengths, dim=2) for states in (query, key, value)), strict=True)
    outputs = [_attend(q, k, v, attention_mask.size, scale, softcap, dropout) for q, k, v in examples]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1), None


def _has_flash(value: Tensor) -> bool:
    return (
        value.is_cuda
        and value.dtype in (torch.bfloat16, torch.float16)
        and value.shape[-1] in (64, 96, 128, 256)
        and torch.cuda.get_device_capability(value.device) >= (8, 0)
    )


def _flash(
    query: Tensor, key: Tensor, value: Tensor, lengths: tuple[int, ...], window: int | None, scale: float
) -> Tensor:
    """All of a pass's examples in one kernel. Its backward pass is deterministic when torch is told to be."""
    from torch.nn.attention.varlen import varlen_attn

    # The rotary embedding may have widened the queries and keys, and autocast doesn't know this operator.
    query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    starts, longest, before = _starts(lengths, value.device), max(lengths), -1 if window is None else window - 1
    output: Any = varlen_attn(
        query, key, value, starts, starts, longest, longest, scale=scale, window_size=(before, 0), enable_gqa=True
    )
    return output[None]


@functools.lru_cache(maxsize=1)
def _starts(lengths: tuple[int, ...], place: torch.device) -> Tensor:
    """Copied to the device once for a pass, and not in each layer."""
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=place)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int | None,
    scale: float,
    cap: float | None,
    dropout: float,
) -> Tensor:
    length = query.shape[2]
    if cap is None and (window is None or window >= length):
        return F.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=True, scale=scale, enable_gqa=True
        )
    seen = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - (window or length))
    if cap is None:
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask=seen, dropout_p=dropout, scale=scale, enable_gqa=True
        )
    # SDPA has no soft cap.
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    scores = torch.tanh(query @ key.transpose(2, 3) * (scale / cap)) * cap
    weights = scores.masked_fill(~seen, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype)
    return F.dropout(weights, dropout) @ value


def _window(local_size: int | None = None, **_: Any) -> Window:
    return Window(local_size)


AttentionInterface.register(PACKED, packed_attention)
AttentionMaskInterface.register(PACKED, _window)

"""Each operation in plain torch. These define what a kernel computes, and run wherever there is no other version."""

import torch
import torch.nn.functional as F
from torch import Tensor

from truetune.kernels.packed_batch import PackedBatch


def attention(
    query: Tensor, key: Tensor, value: Tensor, batch: PackedBatch, scale: float, window: int | None, **options: float
) -> Tensor:
    """Causal attention within each example: query[1, H, T, D] and key, value[1, K, T, D] into [1, T, H, D].

    A token sees the last `window` tokens, or all. `options` are `softcap` and `dropout`, where the layer has them.
    """
    keys, values = (batch.unshared(states).split(batch.key_lengths, 2) for states in (key, value))
    examples = zip(query.split(batch.query_lengths, 2), keys, values, strict=True)
    return torch.cat([_attend(q, k, v, scale, window, **options).transpose(1, 2) for q, k, v in examples], dim=1)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, softcap: float = 0, dropout: float = 0
) -> Tensor:
    """Attention for one example, whose queries are those of its last tokens."""
    own, length = query.shape[2], key.shape[2]
    if not softcap and own == length and (window is None or window >= length):
        return F.scaled_dot_product_attention(query, key, value, None, dropout, True, scale=scale, enable_gqa=True)
    mask = torch.ones(own, length, dtype=torch.bool, device=query.device)
    mask = mask.tril(length - own).triu(length - own + 1 - (window or length))
    if not softcap:  # which SDPA lacks
        return F.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale, enable_gqa=True)
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    scores = torch.tanh(query @ key.transpose(2, 3) * (scale / softcap)) * softcap
    weights = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype)
    return F.dropout(weights, dropout) @ value


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding of x[1, H, T, D] by cos and sin[1, T, D], which pairs the two halves of D."""
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def lora_matmul(a: Tensor, b: Tensor, onto: Tensor | None = None) -> Tensor:
    """Returns `a @ b`, added to `onto` if that is given, where one size is LoRA's rank."""
    return a @ b if onto is None else onto.addmm_(a, b)


def cross_entropy(logits: Tensor, targets: Tensor, likeliest: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns each row's loss and likeliest token, and overwrites logits[S, V] with the gradient of the summed loss.

    Of equally likely tokens the first counts, as in greedy decoding.
    """
    rows = torch.arange(len(targets), device=targets.device)
    likeliest = logits.argmax(-1) if likeliest is None else likeliest
    logits.sub_(logits[rows, likeliest, None])
    margins = logits[rows, targets]
    totals = logits.exp_().sum(-1)
    logits.div_(totals[:, None])[rows, targets] -= 1
    return totals.log() - margins, likeliest


def add_fixed_point(total: Tensor, values: Tensor, scale: float) -> None:
    """Adds `values[N] * scale`, rounded to whole numbers, to the int64 total[N]. It may overwrite `values`."""
    size = slice_size(total)
    for part, some in zip(total.split(size), values.split(size), strict=True):
        part.add_(some.mul_(scale).round_().long())


def slice_size(tensor: Tensor) -> int:
    """Returns how many elements to work on at a time: on a CPU, few enough to stay in its cache."""
    return 2**24 if tensor.is_cuda else 2**18

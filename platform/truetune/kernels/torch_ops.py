"""Each operation in plain torch. These define what a kernel computes, and run wherever there is no other version."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truetune.kernels.key_values import KeyValues
from truetune.kernels.logits import IDENTITY, LogitTransform
from truetune.kernels.packed_batch import PackedBatch

SINK_WIDTH = 8  # CUDA's kernels take heads in multiples of this


def attention(
    query: Tensor, key: Tensor, value: Tensor, batch: PackedBatch, scale: float, window: int | None, **options: Any
) -> Tensor:
    """Causal attention within each example: query[1, H, T, D] and key, value[1, K, T, D] into [1, T, H, D].

    A token sees the last `window` tokens, or all. `options` are the layer's `softcap`, `dropout` and `sinks`.
    """
    if query.is_cuda or "softcap" in options:  # on CUDA, grouped heads would send SDPA to its quadratic kernel
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    keys, values = (batch.unshared(states, 2).split(batch.key_lengths, 2) for states in (key, value))
    examples = zip(query.split(batch.query_lengths, 2), keys, values, strict=True)
    return torch.cat([_attend(q, k, v, scale, window, **options).transpose(1, 2) for q, k, v in examples], dim=1)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    softcap: float = 0,
    dropout: float = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention for one example, whose queries are those of its last tokens."""
    own, length, grouped = query.shape[2], key.shape[2], query.shape[1] != key.shape[1]
    if not softcap and sinks is None and own == length and (window is None or window >= length):
        return F.scaled_dot_product_attention(query, key, value, None, dropout, True, scale=scale, enable_gqa=grouped)
    mask = torch.ones(own, length, dtype=torch.bool, device=query.device)
    mask = mask.tril(length - own).triu(length - own + 1 - (window or length))
    if sinks is not None:
        if softcap:
            raise NotImplementedError("its attention has both sinks and a soft cap")
        query, key, value = _with_sink(query, key, value, sinks / scale)
        mask = F.pad(mask, (0, 1), value=True)
        out = F.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale, enable_gqa=grouped)
        return out[..., :-SINK_WIDTH]
    if not softcap:  # which SDPA lacks
        return F.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale, enable_gqa=grouped)
    scores = torch.tanh(query @ key.transpose(2, 3) * (scale / softcap)) * softcap
    weights = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype)
    return F.dropout(weights, dropout) @ value


def _with_sink(query: Tensor, key: Tensor, value: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Adds a token with no value, whose key meets each head's queries at scores[H] in a dimension of its own."""
    extra = F.pad(scores.view(1, -1, 1, 1).to(query.dtype), (0, SINK_WIDTH - 1))
    key, value = (F.pad(states, (0, SINK_WIDTH, 0, 1)) for states in (key, value))
    key[:, :, -1, -SINK_WIDTH] = 1
    return torch.cat([query, extra.expand(*query.shape[:3], -1)], -1), key, value


def decode(
    query: Tensor,
    cache: KeyValues,
    positions: Tensor,
    longest: int,
    scale: float,
    window: int | None,
    softcap: float = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention for one new token of each of B rows: query[1, H, B, D] into [1, B, H, D].

    The tokens are at positions[B], which are below `longest`, and are in the cache already.
    """
    rows, groups, shared = len(positions), cache.keys.shape[1], cache.shared
    keys, values = (held[:rows, :, : longest - shared] for held in (cache.keys, cache.values))
    query = (query[0].transpose(0, 1) * scale).unflatten(1, (groups, -1)).to(keys.dtype)  # [B, K, G, D]
    scores = torch.cat([torch.einsum("bkgd,kpd->bkgp", query, cache.shared_keys), query @ keys.mT], -1).float()
    scores = torch.tanh(scores / softcap) * softcap if softcap else scores
    behind = positions[:, None] - torch.arange(longest, device=positions.device)
    scores.masked_fill_(((behind < 0) | (behind >= (window or longest)))[:, None, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(1, groups, -1, 1).expand(rows, -1, -1, -1)], -1)
    weights = scores.softmax(-1).to(values.dtype)
    out = weights[..., shared:longest] @ values
    out += torch.einsum("bkgp,kpd->bkgd", weights[..., :shared], cache.shared_values)
    return out.flatten(1, 2)[None]


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The rotary embedding of query[1, H, T, D] and key[1, K, T, D] by cos and sin[1, T, D]. It pairs D's halves."""

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    return rotate(query), rotate(key)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def decode_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor | None = None, b: Tensor | None = None, scale: float = 1.0
) -> Tensor | None:
    """Returns `x @ weight.T + bias + scale * x @ a.T @ b.T` for a sampler's few rows; or None, for the usual way."""
    return None


def lora_matmul(a: Tensor, b: Tensor, onto: Tensor | None = None) -> Tensor:
    """Returns `a @ b`, added to `onto` if that is given, where one size is LoRA's rank."""
    return a @ b if onto is None else onto.addmm_(a, b)


def cross_entropy(
    outputs: Tensor,
    targets: Tensor,
    transform: LogitTransform = IDENTITY,
    grad_scale: float = 1.0,
    argmax: Callable[[Tensor], Tensor] = lambda logits: logits.argmax(-1),
) -> tuple[Tensor, Tensor]:
    """Returns each row's loss and likeliest token, from a head's outputs[S, V]. Of equals the first counts.

    It overwrites `outputs` with `grad_scale` times the gradient of the summed loss.
    """
    logits, rows = transform.apply(outputs), torch.arange(len(targets), device=targets.device)
    slope, likeliest = transform.slope(logits), argmax(logits)
    logits.sub_(logits[rows, likeliest, None])
    margins = logits[rows, targets]
    totals = logits.exp_().sum(-1)
    logits.div_(totals[:, None])[rows, targets] -= 1
    outputs.copy_(transform.backward(logits, slope, grad_scale))  # in fp32 they are the same tensor
    return totals.log() - margins, likeliest


def add_fixed_point(total: Tensor, values: Tensor, scale: float) -> None:
    """Adds each row of `values[K, N] * scale`, rounded to whole numbers, to the int64 total[N]. It may spoil them."""
    size = slice_size(total)
    for row in values:
        for part, some in zip(total.split(size), row.split(size), strict=True):
            part.add_(some.float().mul_(scale).round_().long())


def from_fixed_point(total: Tensor, unit: float) -> Tensor:
    """Returns the int64 total[N] times `unit`, in fp32. It may do so in the memory of `total`."""
    flat, size = torch.empty_like(total, dtype=torch.float32), slice_size(total)
    for units, values in zip(total.split(size), flat.split(size), strict=True):
        torch.mul(units, unit, out=values)
    return flat


def sums_of_squares(values: Tensor, scale: Tensor) -> Tensor:
    """Rounds each `(values[N] * scale)²` to a whole number, and returns int64 sums of at most `slice_size` of them."""
    return torch.stack([(some * scale).square_().round_().long().sum() for some in values.split(slice_size(values))])


def largest_magnitude(tensors: Sequence[Tensor]) -> Tensor:
    """Returns the largest absolute value in any of the tensors, in fp32; NaN if there is one."""
    return torch.stack([extreme.float() for each in tensors for extreme in each.aminmax()]).abs().max()


def slice_size(tensor: Tensor) -> int:
    """Returns how many elements to work on at a time: on a CPU, few enough to stay in its cache."""
    return 2**24 if tensor.is_cuda else 2**18

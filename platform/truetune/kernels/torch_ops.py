"""Each operation in plain torch. These define what a kernel must compute, and run wherever no faster version does."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truetune.kernels.key_values import KeyValues
from truetune.kernels.logits import IDENTITY, LogitTransform
from truetune.kernels.packed_batch import PackedBatch
from truetune.kernels.rounding import round_stochastically

SINK_WIDTH = 8  # the dimensions that a sink adds to a head: CUDA's kernels need widths in multiples of 8


def attention(
    query: Tensor, key: Tensor, value: Tensor, batch: PackedBatch, scale: float, window: int | None, **options: Any
) -> Tensor:
    """Returns causal attention within each example of a packed batch.

    It takes query[1, H, T, D] and key, value[1, K, T, D], and returns [1, T, H, D]. A token sees the last `window`
    tokens of its example, or with None all of them. `options` are the layer's `softcap`, `dropout` and `sinks`.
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
    """Returns attention for one example. With a shared prefix, only the example's last tokens have queries."""
    own, length = query.shape[2], key.shape[2]  # the numbers of queries and of keys
    grouped = query.shape[1] != key.shape[1]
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
    if not softcap:
        return F.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale, enable_gqa=grouped)
    # SDPA has no soft cap, so this case is written out.
    scores = torch.tanh(query @ key.transpose(2, 3) * (scale / softcap)) * softcap
    weights = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype)
    return F.dropout(weights, dropout) @ value


def _with_sink(query: Tensor, key: Tensor, value: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns query, key and value with an attention sink appended as one more token.

    A sink takes part of the softmax's weight and has a value of zero. Every head is widened by SINK_WIDTH dimensions.
    In the first new dimension the sink's key is 1 and each query is its head's entry of scores[H], so their product is
    that score.
    """
    extra = F.pad(scores.view(1, -1, 1, 1).to(query.dtype), (0, SINK_WIDTH - 1))
    key, value = (F.pad(states, (0, SINK_WIDTH, 0, 1)) for states in (key, value))
    key[:, :, -1, -SINK_WIDTH] = 1
    return torch.cat([query, extra.expand(*query.shape[:3], -1)], -1), key, value


def store(cache: KeyValues, key: Tensor, value: Tensor, rows: Tensor, positions: Tensor) -> None:
    """Writes N tokens' key and value[1, K, N, D] into the cache, at rows[N] and positions[N]."""
    # The indices are for neighbouring dimensions, from the first on. With any others, a GPU that is told to be
    # deterministic copies the whole cache, there and back.
    at = rows[:, None], torch.arange(key.shape[1], device=rows.device), positions[:, None] - cache.shared
    for held, states in (cache.keys, key), (cache.values, value):
        held[at] = states[0].transpose(0, 1).to(held.dtype)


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
    """Returns attention for the newest token of each of B rows, over the keys and values in `cache`.

    It takes query[1, H, B, D] and returns [1, B, H, D]. The new tokens must already be in the cache, at positions[B].
    `longest` is the length of the longest row.
    """
    rows = len(positions)
    groups = cache.keys.shape[1]
    shared = cache.shared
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
    """Applies the rotary embedding to query[1, H, T, D] and key[1, K, T, D], given cos and sin[1, T, D].

    As in Llama, dimension `i` of a head rotates together with dimension `i + D / 2`.
    """

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    return rotate(query), rotate(key)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def decode_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor | None = None, b: Tensor | None = None, scale: float = 1.0
) -> Tensor | None:
    """Returns None, which tells the caller to use the ordinary linear kernel.

    Other versions return `x @ weight.T + bias + scale * x @ a.T @ b.T`, by code that is tuned for the few rows that the
    sampler feeds at a time. `a` and `b` are LoRA's matrices.
    """
    return None


def lora_matmul(a: Tensor, b: Tensor, onto: Tensor | None = None) -> Tensor:
    """Returns `a @ b`, or adds it to `onto` in place. One of the dimensions is LoRA's rank, and so is small."""
    return a @ b if onto is None else onto.addmm_(a, b)


def lora_down(x: Tensor, keep: Tensor | None, a: Tensor, scale: float) -> Tensor:
    """Returns LoRA's low-rank product, `scale * (x[T, I] * keep) @ a[R, I].T`. `keep` is dropout's mask, if any."""
    return ((x if keep is None else x * keep) @ a.T).mul_(scale)


def lora_backward(x: Tensor, keep: Tensor | None, a: Tensor, grad_low: Tensor, grad_x: Tensor | None) -> Tensor:
    """Returns the gradient of `a` in `(x * keep) @ a.T`, from that product's `grad_low`.

    Given a mask and `grad_x`, it also adds the gradient of `x` to that. With no mask, the base's matmul adds it.
    """
    if keep is None:
        return (x.T @ grad_low).T
    if keep.device.type == "cpu":  # convert it once, or each use below would
        keep = keep.to(x.dtype)
    grad_a = ((x * keep).T @ grad_low).T
    if grad_x is not None:
        grad_x.addcmul_(grad_low @ a, keep)
    return grad_a


def cross_entropy(
    outputs: Tensor,
    targets: Tensor,
    transform: LogitTransform = IDENTITY,
    grad_scale: float = 1.0,
    argmax: Callable[[Tensor], Tensor] = lambda logits: logits.argmax(-1),
) -> tuple[Tensor, Tensor]:
    """Returns each row's cross-entropy loss and likeliest token, from a head's outputs[S, V].

    It overwrites `outputs` with `grad_scale` times the gradient of the summed loss. If several tokens are equally
    likely, the lowest id counts as the likeliest.
    """
    logits = transform.apply(outputs)
    rows = torch.arange(len(targets), device=targets.device)
    slope = transform.slope(logits)
    likeliest = argmax(logits)
    logits.sub_(logits[rows, likeliest, None])
    margins = logits[rows, targets]
    totals = logits.exp_().sum(-1)
    logits.div_(totals[:, None])[rows, targets] -= 1
    outputs.copy_(transform.backward(logits, slope, grad_scale))  # in fp32 they are the same tensor
    return totals.log() - margins, likeliest


def distillation(
    outputs: Tensor,
    teacher: Tensor,
    targets: Tensor,
    transform: LogitTransform,
    temperature: float,
    alpha: float,
    grad_scale: float,
) -> Tensor:
    """Returns distillation's five figures for each row, [5, S], from a head's outputs[S, V] and a teacher's logits.

    They are the cross-entropy, the KL divergence at the temperature, the teacher's own cross-entropy, whether the
    target is the likeliest token, and whether the two models agree on that token. The KL is over the tokens that both
    have. `outputs` are overwritten with `grad_scale` times the gradient of `alpha * T² * KL + (1 - alpha) * CE`.
    """
    logits, teacher = transform.apply(outputs), teacher.float()
    slope = transform.slope(logits)
    shared = min(logits.shape[1], teacher.shape[1])
    soft, teachers_soft = (each[:, :shared] / temperature for each in (logits, teacher))
    agrees = soft.argmax(-1) == teachers_soft.argmax(-1)
    divergences, grad_soft = divergence(teachers_soft.log_softmax(-1), soft)
    losses, likeliest = cross_entropy(logits, targets)
    logits.mul_(1 - alpha)[:, :shared].add_(grad_soft, alpha=alpha * temperature)
    outputs.copy_(transform.backward(logits, slope, grad_scale))
    teachers_losses = F.cross_entropy(teacher, targets, reduction="none")
    return torch.stack([losses, divergences, teachers_losses, likeliest == targets, agrees])


def divergence(teacher: Tensor, soft: Tensor) -> tuple[Tensor, Tensor]:
    """Returns KL(teacher ‖ student) at each token, and its gradient with respect to `soft`.

    `teacher` holds log-probabilities. `soft` holds the student's logits, and is overwritten.
    """
    student = soft.log_softmax(-1)
    probs = teacher.exp()
    terms = torch.sub(teacher, student, out=soft).mul_(probs)
    terms.masked_fill_(probs == 0, 0)  # a token that the teacher rules out adds nothing, and not 0 times infinity
    return terms.sum(-1), student.exp_().sub_(probs)


def store_rounded(target: Tensor, values: Tensor, key: int) -> None:
    """Writes the fp32 `values` into the bf16 `target`, each rounded up or down by a draw that follows from `key`."""
    columns = torch.arange(key, key + values.shape[-1], dtype=torch.int32, device=values.device)
    target.copy_(round_stochastically(values.view(torch.int32), columns, "bfloat16").view(torch.float32))


def add_fixed_point(total: Tensor, values: Tensor, scale: float) -> None:
    """Adds each row of `values[K, N] * scale`, rounded to integers, to the int64 total[N]. May overwrite `values`."""
    size = slice_size(total)
    for row in values:
        for part, some in zip(total.split(size), row.split(size), strict=True):
            part.add_(some.float().mul_(scale).round_().long())


def from_fixed_point(total: Tensor, unit: float) -> Tensor:
    """Returns the int64 total[N] times `unit`, in fp32. The result overwrites the first half of `total`'s memory."""
    flat = total.view(torch.float32)[: len(total)]
    size = slice_size(total)
    for number, (units, values) in enumerate(zip(total.split(size), flat.split(size), strict=True)):
        # Each slice overwrites earlier ones, which have been read. Only the first overwrites itself.
        torch.mul(units if number else units.clone(), unit, out=values)
    return flat


def sums_of_squares(values: Tensor, scale: Tensor) -> Tensor:
    """Rounds each `(values[N] * scale)²` to an integer, and returns int64 partial sums of these squares.

    Each partial sum covers at most `slice_size` values, so the caller can choose a `scale` at which none overflows.
    """
    return torch.stack([(some * scale).square_().round_().long().sum() for some in values.split(slice_size(values))])


def largest_magnitude(tensors: Sequence[Tensor]) -> Tensor:
    """Returns the largest absolute value in any of the tensors, in fp32, or NaN if any value is NaN."""
    return torch.stack([extreme.float() for each in tensors for extreme in each.aminmax()]).abs().max()


def slice_size(tensor: Tensor) -> int:
    """Returns how many elements to work on at a time: on a CPU, few enough to stay in its cache."""
    return 2**24 if tensor.is_cuda else 2**18

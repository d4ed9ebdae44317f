"""The operations that have a version for CUDA. `reference.py` says what each computes."""

from typing import Any

import torch
from torch import Tensor

from truetune.kernels import reference
from truetune.kernels.packed_batch import PackedBatch


def attention(
    query: Tensor, key: Tensor, value: Tensor, batch: PackedBatch, scale: float, window: int | None, **options: float
) -> Tensor:
    """Runs all examples in one flash kernel, whose backward pass is deterministic when torch is told to be."""
    from torch.nn.attention.varlen import varlen_attn

    fits = value.dtype != torch.float32 and query.shape[-1] == value.shape[-1] in (64, 96, 128, 256)
    if options or not fits or torch.cuda.get_device_capability(value.device) < (8, 0):
        return reference.attention(query, key, value, batch, scale, window, **options)
    # The rotary embedding may have widened the queries and keys, and autocast doesn't know this operator.
    query, key, value = (x[0].transpose(0, 1).to(value.dtype) for x in (query, *map(batch.unshared, (key, value))))
    bounds = batch.starts[0], batch.starts[1], max(batch.query_lengths), max(batch.key_lengths)
    before = -1 if window is None else window - 1
    output: Any = varlen_attn(query, key, value, *bounds, scale=scale, window_size=(before, 0), enable_gqa=True)
    return output[None]

"""The operations that have a version for CUDA. `torch_ops.py` says what each computes.

They are torch's or Liger's where those exist, and none of these uses atomics once torch is told to be deterministic.
Liger and Triton are imported on use, so that a kernel that lacks them fails its check like any other.
"""

import functools
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from truetune import compat
from truetune.errors import private_part, require_extra
from truetune.kernels import torch_ops
from truetune.kernels.packed_batch import PackedBatch

FLASH_WIDTHS = {*range(8, 193, 8), 256}  # of a head; some GPUs have no backward pass for those in between


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, batch: PackedBatch, scale: float, window: int | None, **options: float
) -> Tensor:
    """Runs all examples in one call of torch's flash kernel. An example's queries line up with its last keys."""
    width = query.shape[-1]
    if options or value.itemsize != 2 or width != value.shape[-1] or width not in FLASH_WIDTHS:
        return torch_ops.attention(query, key, value, batch, scale, window, **options)
    # The rotary embedding may have widened the queries and keys, and autocast doesn't know this operator.
    query, key, value = (states.squeeze(0).transpose(0, 1).to(value.dtype) for states in (query, key, value))
    states = query, batch.unshared(key, 0), batch.unshared(value, 0)
    bounds = *batch.starts, max(batch.query_lengths), max(batch.key_lengths)
    before = -1 if window is None or window >= max(batch.key_lengths) else window - 1
    return compat.varlen_attention(*states, *bounds, scale=scale, window_size=(before, 0))[None]


@functools.cache
def _liger(function: str) -> Any:
    require_extra("gpu", "liger_kernel", "It")
    return private_part(f"liger_kernel.ops.{function}").apply


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    # "gemma" computes in fp32 throughout. In place, the backward pass would overwrite a residual's gradient.
    return _liger("rms_norm:LigerRMSNormFunction")(x, weight, eps, 0.0, "gemma", False)


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Overwrites `query` and `key`, and reads only the first half of `cos` and `sin`, which the second repeats."""
    return _liger("rope:LigerRopeFunction")(query, key, cos, sin)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _liger("swiglu:LigerSiLUMulFunction")(gate, up)


def largest_magnitude(tensors: Sequence[Tensor]) -> Tensor:
    """Takes many tensors in each launch."""
    return torch.nn.utils.get_total_norm(tensors, torch.inf).float()


def in_triton(name: str) -> Callable[..., Any]:
    """Returns a function that calls the one of this name in `triton_kernels.py`."""
    return lambda *arguments: getattr(import_module("truetune.kernels.triton_kernels"), name)(*arguments)

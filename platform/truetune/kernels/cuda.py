"""The CUDA versions of the kernels. `torch_ops.py` defines each operation.

They come from torch or Liger where those have one. None uses atomics once torch is told to be deterministic. Liger and
Triton are imported on first use, so a missing library only makes its kernels fail their check.
"""

import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from truetune import compat
from truetune.errors import private_part, require_extra
from truetune.kernels import torch_ops
from truetune.kernels.packed_batch import PackedBatch

# The head widths that go to the flash kernel. Some GPUs have no backward pass for widths between 192 and 256.
FLASH_WIDTHS = {*range(8, 193, 8), 256}
SMS = 128  # about how many blocks a large GPU runs at once
LONG_ENOUGH = 2**20  # pairs of a query and a key, below which a call of its own would cost more than it saves


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, batch: PackedBatch, scale: float, window: int | None, **options: float
) -> Tensor:
    """Runs causal attention for a micro-batch in torch's flash kernel. Only far longer examples get their own calls.

    An example with a shared prefix has fewer queries than keys, and the kernel aligns its queries with its last keys.
    Inputs that the kernel can't take go to `torch_ops.attention`.
    """
    width = query.shape[-1]
    if options or value.itemsize != 2 or width != value.shape[-1] or width not in FLASH_WIDTHS:
        return torch_ops.attention(query, key, value, batch, scale, window, **options)
    # The rotary embedding may have made the queries and keys fp32, and autocast doesn't cast for this operator.
    query, key, value = (states.squeeze(0).transpose(0, 1).to(value.dtype) for states in (query, key, value))
    key, value = batch.unshared(key, 0), batch.unshared(value, 0)
    calls = batch.runs(_long_examples(batch, heads=query.shape[1]))
    queries = query.split([call.queries for call in calls]) if len(calls) > 1 else [query]
    keys, values = ((x.split([call.keys for call in calls]) if len(calls) > 1 else [x]) for x in (key, value))
    outputs = []
    for call, *states in zip(calls, queries, keys, values, strict=True):
        before = -1 if window is None or window >= call.longest_key else window - 1  # earlier tokens in sight, or all
        bounds = call.query_starts, call.key_starts, call.longest_query, call.longest_key
        outputs.append(compat.varlen_attention(*states, *bounds, scale=scale, window_size=(before, 0)))
    return (torch.cat(outputs) if len(calls) > 1 else outputs[0])[None]


def _long_examples(batch: PackedBatch, heads: int) -> tuple[int, ...]:
    """Returns the indexes of the examples that should each have a call of their own.

    The deterministic backward pass gives one block to each example and head, unless that leaves SMs with none. So an
    example whose blocks take over twice as long as an even share of the work would keep the other SMs waiting.
    """
    pairs = [queries * keys for queries, keys in zip(batch.query_lengths, batch.key_lengths, strict=True)]
    even_share = sum(pairs) * heads / SMS
    return tuple(index for index, own in enumerate(pairs) if own > max(2 * even_share, LONG_ENOUGH))


@functools.cache
def _liger(function: str) -> Any:
    """Imports one of Liger's autograd functions, named as `module:class`, and returns its `apply`."""
    require_extra("gpu", "liger_kernel", "It")
    return private_part(f"liger_kernel.ops.{function}").apply


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Returns the RMSNorm of `x`, by Liger's kernel."""
    # The casting mode "gemma" computes in fp32 throughout. False turns off the in-place backward pass, which
    # would overwrite the gradient of the residual stream.
    return _liger("rms_norm:LigerRMSNormFunction")(x, weight, eps, 0.0, "gemma", False)


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Applies the rotary embedding by Liger's kernel, which overwrites `query` and `key`.

    The kernel reads only the first half of `cos` and `sin`, and assumes that the second half repeats it.
    """
    return _liger("rope:LigerRopeFunction")(query, key, cos, sin)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Returns `silu(gate) * up`, by Liger's kernel."""
    return _liger("swiglu:LigerSiLUMulFunction")(gate, up)


def largest_magnitude(tensors: Sequence[Tensor]) -> Tensor:
    """Returns the largest absolute value in any of the tensors, reading many tensors in each kernel launch."""
    return torch.nn.utils.get_total_norm(tensors, torch.inf).float()


def in_triton(name: str) -> Callable[..., Any]:
    """Returns a wrapper of a function in `gpu/`, named as `module:function`. Triton is imported on the first call."""
    return lambda *arguments, **options: _triton_function(name)(*arguments, **options)


@functools.cache
def _triton_function(name: str) -> Callable[..., Any]:
    return pkgutil.resolve_name(f"truetune.kernels.gpu.{name}")

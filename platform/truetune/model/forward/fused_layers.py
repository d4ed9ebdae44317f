"""Finds a model's norms, rotary embeddings and gated MLPs that compute just what a kernel does.

Norms and rotations are recognised by trying them, and a gated MLP by its parts. The parity check then tests the whole.
"""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from truetune.kernels import torch_ops
from truetune.kernels.table import Kernels

ROTARY = "apply_rotary_pos_emb"  # what transformers' attention layers call, from their own files
GATED = {"gate_proj", "up_proj", "down_proj", "act_fn"}


def fused_layer(module: Any, kernels: Kernels) -> Callable[..., Any] | None:
    """Returns a replacement for the module's `forward` that uses a kernel, if there is one."""
    forward = inspect.unwrap(type(module).forward)
    names = set(forward.__code__.co_names)
    if type(module).__name__.endswith("RMSNorm") and kernels.has_own("rms_norm"):
        return _fused_norm(module, kernels)
    if names == GATED and type(module.act_fn).__name__ in ("SiLU", "SiLUActivation") and kernels.has_own("swiglu"):
        return lambda x: module.down_proj(kernels.swiglu(module.gate_proj(x), module.up_proj(x)))
    if ROTARY in names and kernels.has_own("rotary") and _rotates_halves(forward.__globals__.get(ROTARY)):
        # The layer's own code, with globals of its own, so that no other model is touched.
        scope = forward.__globals__ | {ROTARY: partial(_fused_rotary, forward.__globals__[ROTARY], kernels)}
        function = FunctionType(forward.__code__, scope, None, forward.__defaults__, forward.__closure__)
        return MethodType(function, module)
    return None


def _fused_norm(module: Any, kernels: Kernels) -> Callable[[Tensor], Tensor] | None:
    with suppress(Exception), torch.no_grad():  # a norm of another kind can fail in any way
        [width], eps = module.weight.shape, getattr(module, "variance_epsilon", None) or module.eps
        trial, weight = copy.copy(module), _test_values(width)
        vars(trial)["weight"] = weight  # it hides the parameter, from this copy alone
        x = _test_values(2, width) * torch.tensor([[1], [eps**0.5]])
        found = type(module).forward(trial, x)
        for offset in (0, 1) if len(inspect.signature(module.forward).parameters) == 1 else ():  # Gemma's adds 1
            if torch.allclose(found, torch_ops.rms_norm(x, weight + offset, eps), atol=1e-5):
                return lambda x: kernels.rms_norm(x, module.weight.float() + 1 if offset else module.weight, eps)
    return None


def _rotates_halves(function: Any) -> bool:
    inputs, cos, sin = [_test_values(1, heads, 3, 8) for heads in (2, 1)], *_test_values(2, 1, 3, 8)
    with suppress(Exception):  # as for norms
        pairs = zip(function(*inputs, cos, sin), torch_ops.rotary(inputs[0], inputs[1], cos, sin), strict=True)
        return all(torch.allclose(found, expected, atol=1e-5) for found, expected in pairs)
    return False


def _test_values(*shape: int) -> Tensor:
    return torch.arange(1, torch.Size(shape).numel() + 1).square().sin().view(shape)


def _fused_rotary(
    own: Any, kernels: Kernels, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *more: Any, **options: Any
) -> Any:
    """Rotates query[1, H, T, D] and key[1, K, T, D], and leaves any other kind of call to the model's `own`."""
    fits = all(len(x) == 1 and cos.shape == sin.shape == (1, *x.shape[2:]) for x in (query, key))
    if more or options or not fits or cos.requires_grad:
        return own(query, key, cos, sin, *more, **options)
    return kernels.rotary(query, key, cos, sin)

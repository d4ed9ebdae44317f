"""A layer's norms, rotary embedding and gated activation, each as one native sweep.

Norms and rotations are recognised by trying them, and a gated MLP by its parts. The proof then checks the whole model.
"""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from truetune.kernels.compiler import call

ROTARY = "apply_rotary_pos_emb"  # what transformers' attention layers call, from their own files
GATED = {"gate_proj", "up_proj", "down_proj", "act_fn"}


def fused_forward(module: nn.Module) -> Callable[..., Any] | None:
    """What can take the place of the module's `forward`, if anything."""
    forward = inspect.unwrap(type(module).forward)
    names = set(forward.__code__.co_names)
    if type(module).__name__.endswith("RMSNorm"):
        return _norm_of(module)
    if names == GATED and type(module.act_fn).__name__ in ("SiLU", "SiLUActivation"):
        return partial(_gated, module)
    if ROTARY in names and _rotates_halves(own := forward.__globals__.get(ROTARY)):
        # The layer's own code, in a scope of its own, so that no other model is touched.
        scope = forward.__globals__ | {ROTARY: partial(_rotary, own)}
        return MethodType(
            FunctionType(forward.__code__, scope, None, forward.__defaults__, forward.__closure__), module
        )
    return None


def _norm_of(module: Any) -> Callable[[Tensor], Tensor] | None:
    """Gemma's multiply by one plus their weight."""
    with suppress(Exception), torch.no_grad():  # a norm of another kind can fail in any way
        [width], eps = module.weight.shape, getattr(module, "variance_epsilon", None) or module.eps
        trial, weight = copy.copy(module), _wave(width)
        trial._parameters = {"weight": weight}
        x = _wave(2, width) * torch.tensor([[1], [eps**0.5]])
        found = type(module).forward(trial, x)
        for offset in (0, 1) if len(inspect.signature(module.forward).parameters) == 1 else ():
            if torch.allclose(found, _Norm.apply(x, weight + offset, eps), atol=1e-5):
                return lambda x: _Norm.apply(x, module.weight + 1 if offset else module.weight, eps)
    return None


def _rotates_halves(function: Any) -> bool:
    query, key, cos, sin = _wave(1, 2, 3, 8), _wave(1, 1, 3, 8), _wave(1, 3, 8), _wave(1, 3, 8).flip(-1)
    with suppress(Exception):  # as for norms
        pairs = zip(function(query, key, cos, sin), _rotary(None, query, key, cos, sin), strict=True)
        return all(torch.allclose(*pair, atol=1e-5) for pair in pairs)
    return False


def _wave(*shape: int) -> Tensor:
    return torch.arange(1, torch.Size(shape).numel() + 1).square().sin().view(shape)


def _rotary(own: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *more: Any, **options: Any) -> Any:
    """query[1, H, T, D] and key[1, K, T, D], by cos and sin[1, T, D]."""
    fits = all(len(x) == 1 and cos.shape == sin.shape == (1, *x.shape[2:]) for x in (query, key))
    if more or options or not fits or cos.requires_grad or cos.dtype != torch.float32:
        return own(query, key, cos, sin, *more, **options)
    cos, sin = cos.contiguous(), sin.contiguous()
    return _Rotary.apply(query, cos, sin), _Rotary.apply(key, cos, sin)


def _gated(module: Any, x: Tensor) -> Tensor:
    return module.down_proj(_Gate.apply(module.gate_proj(x), module.up_proj(x)))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        assert x.dtype == weight.dtype == torch.float32 and x.shape[-1:] == weight.shape
        x = x.contiguous()
        out, inverses = torch.empty_like(x), x.new_empty(x.shape[:-1])
        call("norm", inverses.numel(), len(weight), x, weight, float(eps), out, inverses)
        ctx.save_for_backward(x, weight, inverses)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverses = ctx.saved_tensors
        grad_x, grad_weight = torch.empty_like(x), torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        call(
            "norm_backward", inverses.numel(), len(weight), x, weight, inverses, grad.contiguous(), grad_x, grad_weight
        )
        return grad_x, grad_weight, None


class _Rotary(torch.autograd.Function):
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
    rows = x.transpose(1, 2).contiguous()  # as a projection left it, so this copies nothing
    call("rotate", *rows.shape[1:], rows, cos, sin, backward, out := torch.empty_like(rows))
    return out.transpose(1, 2)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        assert gate.dtype == up.dtype == torch.float32 and gate.shape == up.shape
        gate, up = gate.contiguous(), up.contiguous()
        ctx.save_for_backward(gate, up)
        call("gate", gate.numel(), gate, up, out := torch.empty_like(gate))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grads = torch.empty_like(gate), torch.empty_like(up)
        call("gate_backward", gate.numel(), gate, up, grad.contiguous(), *grads)
        return grads

"""A faster `forward` for linear layers: one autograd function that computes both the base layer and its LoRA."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from truetune.kernels.table import Kernels
from truetune.model.device import Device
from truetune.model.weights import dora
from truetune.model.weights.quantised import QuantisedLinear

IS_DECODING = ContextVar("is_decoding", default=False)  # true while the sampler feeds one token to each row


def fused_linear(module: nn.Module, device: Device) -> Callable[[Tensor], Tensor] | None:
    """Returns a replacement for the `forward` of a linear layer, with or without LoRA, or None for any other module."""
    base = module.base_layer if type(module) is lora.Linear else module
    return partial(_forward, module, base, device) if type(base) in (nn.Linear, Conv1D, QuantisedLinear) else None


def _can_fuse(layer: Any) -> bool:
    """Returns whether the LoRA layer is in a state that `_forward` implements.

    That is: only the default adapter is active, it is neither disabled nor merged, it is plain LoRA or DoRA, and its
    dropout is torch's own.
    """
    is_on = layer.active_adapters == ["default"] and not (layer.disable_adapters or layer.merged)
    is_known = not layer.lora_variant or dora.magnitudes(layer) is not None
    return is_on and is_known and type(layer.lora_dropout["default"]) in (nn.Dropout, nn.Identity)


def _forward(module: Any, base: Any, device: Device, x: Tensor) -> Tensor:
    """Computes a linear layer. `module` is PEFT's LoRA layer around `base`, or without LoRA is `base` itself."""
    has_lora = module is not base
    if has_lora and not _can_fuse(module):
        return type(module).forward(module, x)
    weight = base if isinstance(base, QuantisedLinear) else _dense(base, device)
    bias = None if base.bias is None else base.bias.to(device.dtype)
    rows = x.reshape(-1, x.shape[-1]).to(device.dtype)
    a = b = keep = None
    scale = keep_prob = 1.0
    if has_lora:
        a, b = (matrix["default"].weight.to(device.dtype) for matrix in (module.lora_A, module.lora_B))
        scale = module.scaling["default"]
        if module.training and (dropout := getattr(module.lora_dropout["default"], "p", 0)):
            keep, keep_prob = dropout_mask(rows, dropout)
    if a is not None and b is not None and module.lora_variant:  # DoRA
        kept = rows if keep is None else rows * keep / keep_prob
        ratios = dora.ratios(
            module.lora_magnitude_vector["default"].weight, _dense(base, device), a, b, scale, device.kernels
        )
        out = _Linear.apply(kept, weight, None, a, b, None, scale, device.kernels) * ratios
        if keep is not None:  # as in PEFT, what dropout takes away still goes through the base, unscaled
            out = out + _Linear.apply(rows - kept, weight, None, None, None, None, 1.0, device.kernels)
        out = (out if bias is None else out + bias).to(device.dtype)
    else:
        out = None
        if IS_DECODING.get() and isinstance(weight, Tensor):
            out = device.kernels.decode_linear(rows, weight, bias, a, b, scale)
        if out is None:
            out = _Linear.apply(rows, weight, bias, a, b, keep, scale / keep_prob, device.kernels)
    return out.view(*x.shape[:-1], out.shape[-1])


def _dense(base: Any, device: Device) -> Tensor:
    """Returns the layer's weight as [outputs, inputs], in the device's precision. Conv1D stores it transposed."""
    return (base.weight.T if isinstance(base, Conv1D) else base.weight).to(device.dtype)


def dropout_mask(x: Tensor, dropout: float) -> tuple[Tensor, float]:
    """Returns a uint8 mask shaped like `x`, which is 1 where an element is kept, and the probability of a 1.

    The mask follows torch's seeded generator. On a CPU, torch's own draw would cost as much as the layer's matmul, so
    torch only seeds NumPy, whose raw bits (16 for each element) cost a tenth of that.
    """
    if x.device.type != "cpu":
        return torch.empty_like(x, dtype=torch.uint8).bernoulli_(1 - dropout), 1 - dropout
    threshold = round(dropout * 2**16)
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(math.ceil(x.numel() / 4))  # 64 bits each
    keep = bits.view(np.uint16)[: x.numel()] >= threshold
    return torch.from_numpy(keep.view(np.uint8)).view(x.shape), 1 - threshold / 2**16


class _Linear(torch.autograd.Function):
    """Computes `x[T, I] @ weight[O, I].T + bias + scale * (x * keep) @ a[R, I].T @ b[O, R].T` under autograd.

    `a` and `b` are LoRA's matrices, and `keep` is its dropout mask; each may be None. The only activations saved for
    the backward pass are the mask, a small [T, R] product, and `x`, which layers with the same input share.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | QuantisedLinear,
        bias: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        keep: Tensor | None,
        scale: float,
        kernels: Kernels,
    ) -> Tensor:
        if isinstance(weight, Tensor):
            out = kernels.linear(x, weight, bias)
            dense = weight
            ctx.quantised = None
        else:
            out = weight.times(x, kernels.linear)
            dense = None
            ctx.quantised = weight
            out = out if bias is None else out.add_(bias)
        low = None  # LoRA's low-rank product, [T, R]
        if a is not None and b is not None:
            low = kernels.lora_matmul(x if keep is None else x * keep, a.T).mul_(scale)
            kernels.lora_matmul(low, b.T, onto=out)
        ctx.save_for_backward(x if a is not None or ctx.needs_input_grad[1] else None, dense, a, b, keep, low)
        ctx.scale = scale
        ctx.kernels = kernels
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, keep, low = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        linear, matmul = ctx.kernels.linear, ctx.kernels.lora_matmul
        grad_x = None
        if needs_x:
            grad_x = ctx.quantised.times(grad, linear, backward=True) if ctx.quantised else linear(grad, weight.T)
        grad_weight = linear(grad.T, x.T) if needs_weight else None
        grad_bias = grad.sum(0) if needs_bias else None
        grad_a = grad_b = None
        if a is not None:
            if keep is not None and keep.device.type == "cpu":  # convert it once, or each use below would
                keep = keep.to(x.dtype)
            grad_low = matmul(grad, b).mul_(ctx.scale)
            grad_a = matmul((x if keep is None else x * keep).T, grad_low).T
            grad_b = matmul(grad.T, low)
            if grad_x is not None and keep is None:
                matmul(grad_low, a, onto=grad_x)
            elif grad_x is not None and keep is not None:
                grad_x.addcmul_(matmul(grad_low, a), keep)
        return grad_x, grad_weight, grad_bias, grad_a, grad_b, None, None, None

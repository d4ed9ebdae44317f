"""A faster `forward` for linear layers: one autograd function for a layer and its LoRA, or for several layers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from truetune.kernels.prepared import DenseWeight, LoraTerm, PreparedWeight
from truetune.kernels.table import Kernels
from truetune.model.forward.prepared_weights import IS_DECODING, PreparedWeights, matrix_of
from truetune.model.weights import dora
from truetune.model.weights.quantised import QuantisedLinear


@dataclass(frozen=True)
class _Layer:
    """One layer's operands in one call: it computes `x @ W.T + bias + scale * (x * keep) @ a.T @ b.T`."""

    lasting: PreparedWeight | None  # W, if it stays prepared between calls
    weight: Tensor | None  # and else W[O, I] itself, which each product casts for itself, so that no copy is kept
    bias: Tensor | None
    a: Tensor | None = None  # LoRA's [R, I]
    b: Tensor | None = None  # and its [O, R]
    keep: Tensor | None = None  # dropout's mask, [T, I]
    scale: float = 1.0


def fused_linear(module: nn.Module, weights: PreparedWeights) -> Callable[[Tensor], Tensor] | None:
    """Returns a replacement for the `forward` of a linear layer, with or without LoRA, or None for any other module."""
    return (lambda x: _forward(module, weights, x)) if is_linear(module) else None


def is_linear(module: object) -> bool:
    """Returns whether the module is a linear layer of a kind that we know, with or without LoRA."""
    return type(_base_of(module)) in (nn.Linear, Conv1D, QuantisedLinear)


def side_by_side(modules: Sequence[Any], weights: PreparedWeights, x: Tensor) -> list[Tensor]:
    """Returns the outputs of linear layers that have one input, such as a layer's queries, keys and values.

    The input is made ready for the matmul once, and its gradient is summed in place.
    """
    if any(module is not _base_of(module) and (module.lora_variant or not _can_fuse(module)) for module in modules):
        return [module(x) for module in modules]
    rows = x.reshape(-1, x.shape[-1]).to(weights.device.dtype)
    outputs = _products(rows, [_operands(module, weights, rows) for module in modules], weights.device.kernels)
    return [out.view(*x.shape[:-1], out.shape[-1]) for out in outputs]


def _base_of(module: Any) -> Any:
    return module.base_layer if type(module) is lora.Linear else module


def _can_fuse(layer: Any) -> bool:
    """Returns whether the LoRA layer is in a state that `_forward` implements.

    That is: only the default adapter is active, it is neither disabled nor merged, it is plain LoRA or DoRA, and its
    dropout is torch's own.
    """
    is_on = layer.active_adapters == ["default"] and not (layer.disable_adapters or layer.merged)
    is_known = not layer.lora_variant or dora.magnitudes(layer) is not None
    return is_on and is_known and type(layer.lora_dropout["default"]) in (nn.Dropout, nn.Identity)


def _forward(module: Any, weights: PreparedWeights, x: Tensor) -> Tensor:
    """Computes one linear layer. `module` is PEFT's LoRA layer, or without LoRA the model's own."""
    has_lora = module is not _base_of(module)
    if has_lora and module.merged:  # PEFT merges and unmerges through `weight.data`, which torch doesn't count
        weights.forget(module.base_layer)
        out = type(module).forward(module, x)
        weights.forget(module.base_layer)
        return out
    if has_lora and not _can_fuse(module):
        return type(module).forward(module, x)
    if has_lora and module.lora_variant:
        return _dora_forward(module, weights, x)
    [out] = side_by_side([module], weights, x)
    return out


def _dora_forward(module: Any, weights: PreparedWeights, x: Tensor) -> Tensor:
    device, kernels = weights.device, weights.device.kernels
    rows = x.reshape(-1, x.shape[-1]).to(device.dtype)
    layer = _operands(module, weights, rows)
    assert layer.a is not None and layer.b is not None
    scale = module.scaling["default"]
    # The layer's own scale is larger by what dropout leaves out. Here that factor applies to the base too.
    kept = rows if layer.keep is None else rows * layer.keep * (layer.scale / scale)
    magnitudes = module.lora_magnitude_vector["default"].weight
    base, a, b = module.base_layer, layer.a, layer.b
    ratios = weights.once_for_decoding(
        module, lambda: dora.ratios(magnitudes, matrix_of(base, base.weight).to(device.dtype), a, b, scale, kernels)
    )
    [out] = _products(kept, [replace(layer, bias=None, keep=None, scale=scale)], kernels)
    out = out * ratios
    if layer.keep is not None:  # as in PEFT, what dropout takes away still goes through the base, unscaled
        [rest] = _products(rows - kept, [_Layer(layer.lasting, layer.weight, bias=None)], kernels)
        out = out + rest
    out = (out if layer.bias is None else out + layer.bias).to(device.dtype)
    return out.view(*x.shape[:-1], out.shape[-1])


def _operands(module: Any, weights: PreparedWeights, rows: Tensor) -> _Layer:
    """Gathers a layer's tensors in the device's precision, and in training draws its dropout mask for these rows."""
    base = _base_of(module)
    lasting = weights.lasting(base)
    weight = None if lasting else matrix_of(base, weights.cast(base.weight) if IS_DECODING.get() else base.weight)
    bias = None if base.bias is None else weights.cast(base.bias)
    if module is base:
        return _Layer(lasting, weight, bias)
    a, b = weights.cast(module.lora_A["default"].weight), weights.cast(module.lora_B["default"].weight)
    keep, keep_prob = None, 1.0
    if module.training and (dropout := getattr(module.lora_dropout["default"], "p", 0)):
        keep, keep_prob = dropout_mask(rows, dropout)
    return _Layer(lasting, weight, bias, a, b, keep, module.scaling["default"] / keep_prob)


def _products(x: Tensor, layers: Sequence[_Layer], kernels: Kernels) -> Sequence[Tensor]:
    """Returns each layer's output for x[T, I], under autograd if that is on."""
    if torch.is_grad_enabled():
        tensors = [each for layer in layers for each in (layer.weight, layer.bias, layer.a, layer.b)]
        return _Linears.apply(x, layers, kernels, *tensors)
    if IS_DECODING.get() and kernels.has_own("decode_linear"):
        outputs = [_decoded(x, layer, kernels) for layer in layers]
        if all(out is not None for out in outputs):
            return [out for out in outputs if out is not None]
    return [out for out, _ in _computed(x, layers, kernels)]


def _decoded(x: Tensor, layer: _Layer, kernels: Kernels) -> Tensor | None:
    """Returns a layer's output by the kernel for the sampler's few rows, or None if that can't take its weight."""
    weight = layer.lasting.weight if isinstance(layer.lasting, DenseWeight) else layer.weight
    return None if weight is None else kernels.decode_linear(x, weight, layer.bias, layer.a, layer.b, layer.scale)


def _computed(x: Tensor, layers: Sequence[_Layer], kernels: Kernels) -> list[tuple[Tensor, Tensor | None]]:
    """Returns each layer's output, with LoRA's low-rank product [T, R] if it has one. It runs outside autograd."""
    operands: dict[type, Tensor] = {}  # x, as each kind of prepared weight takes it
    results = []
    for layer in layers:
        prepared = _prepared(layer.lasting, layer.weight, x.dtype, kernels)
        if type(prepared) not in operands:
            operands[type(prepared)] = prepared.operand(x)
        low = lora_share = None
        if layer.a is not None and layer.b is not None:
            low = kernels.lora_down(x, layer.keep, layer.a, layer.scale)
            lora_share = LoraTerm(low, layer.b.T)
        results.append((prepared.times(operands[type(prepared)], layer.bias, lora_share), low))
    return results


def _prepared(
    lasting: PreparedWeight | None, weight: Tensor | None, dtype: torch.dtype, kernels: Kernels
) -> PreparedWeight:
    if lasting:
        return lasting
    assert weight is not None
    return kernels.prepared(weight.to(dtype), lasts=False)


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


class _Linears(torch.autograd.Function):
    """Computes some `_Layer`s of one input x[T, I] under autograd.

    The only activations saved for the backward pass are `x`, and each layer's mask and small [T, R] product. Each
    layer's weight, bias, `a` and `b` are passed again as `tensors`, so that autograd gives them their gradients.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, layers: Sequence[_Layer], kernels: Kernels, *tensors: Any) -> tuple[Tensor, ...]:
        outputs, lows = zip(*_computed(x, layers, kernels), strict=True)
        needs_x = any(layer.a is not None for layer in layers) or any(ctx.needs_input_grad[3::4])
        saved = [x if needs_x else None]
        for layer, low in zip(layers, lows, strict=True):
            saved += [layer.weight, layer.a, layer.b, layer.keep, low]
        ctx.save_for_backward(*saved)
        # No tensor of a call may stay in `ctx` itself, or activation checkpointing couldn't free it.
        ctx.layers = [(layer.lasting, layer.scale) for layer in layers]
        ctx.kernels = kernels
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        kernels, needs_x = ctx.kernels, ctx.needs_input_grad[0]
        grad_x, of_tensors = None, []
        for number, (grad, (lasting, scale)) in enumerate(zip(grads, ctx.layers, strict=True)):
            weight, a, b, keep, low = saved[5 * number : 5 * number + 5]
            needs_weight, needs_bias = ctx.needs_input_grad[3 + 4 * number : 5 + 4 * number]
            grad_low = None if a is None else kernels.lora_matmul(grad, b).mul_(scale)
            if needs_x:
                back = _prepared(lasting, weight, grad.dtype, kernels).transposed
                # Under dropout, LoRA's share has to be masked, so `lora_backward` adds it.
                lora_share = LoraTerm(grad_low, a) if grad_low is not None and keep is None else None
                grad_x = back.times(back.operand(grad), lora=lora_share, onto=grad_x)
            grad_a = grad_b = None
            if a is not None:
                grad_a = kernels.lora_backward(x, keep, a, grad_low, None if keep is None else grad_x)
                grad_b = kernels.lora_matmul(grad.T, low)
            grad_weight = kernels.linear(grad.T, x.T) if needs_weight else None
            of_tensors += [grad_weight, grad.sum(0) if needs_bias else None, grad_a, grad_b]
        return grad_x, None, None, *of_tensors

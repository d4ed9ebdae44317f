"""The layers of linear attention on a CPU. `c/recurrent.c` defines them."""

from typing import Any

import torch
from torch import Tensor

from truetune.kernels.compiler import call


class DeltaRule(torch.autograd.Function):
    """Takes query and key[B, T, H, K], value[B, T, H, V], and gate and beta[B, T, H]. Returns [B, T, H, V]."""

    @staticmethod
    def forward(ctx: Any, *given: Tensor) -> Tensor:
        query, key, value, gate, beta = inputs = [each.contiguous() for each in given]
        assert query.shape == key.shape and query.shape[:3] == value.shape[:3] == gate.shape == beta.shape
        out = torch.empty_like(value)
        call("delta_rule", *query.shape, value.shape[3], *inputs, out, _scratch(query))
        ctx.save_for_backward(*inputs)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        query, _, value, *_ = inputs = ctx.saved_tensors
        grads = tuple(map(torch.zeros_like, inputs))
        scratch = _scratch(query)
        call("delta_rule_backward", *query.shape, value.shape[3], *inputs, grad.contiguous(), *grads, scratch)
        return grads


def _scratch(query: Tensor) -> Tensor:
    return query.new_empty(call("thread_count") * call("delta_rule_scratch", query.shape[1], query.shape[3]))


class Convolution(torch.autograd.Function):
    """Returns SiLU of each channel's causal convolution, given x[B, T, C] and weight[taps, C]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        x, weight = x.contiguous(), weight.contiguous()
        assert weight.shape[1:] == x.shape[2:]
        out = torch.empty_like(x)
        call("convolution", *x.shape, len(weight), x, weight, out)
        ctx.save_for_backward(x, weight)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        grads = torch.zeros_like(x), torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        call(
            "convolution_backward", *x.shape, len(weight), x, weight, grad.contiguous(), *grads, x.new_empty(x.shape[2])
        )
        return grads

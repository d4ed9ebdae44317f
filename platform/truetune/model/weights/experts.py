"""Runs a mixture's experts under LoRA, or in 4 bits.

PEFT adds LoRA's update to the whole stack of experts, and autograd keeps that second copy of every layer's. Here each
expert's LoRA is applied to that expert's tokens instead.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn

from truetune.model.weights.architecture import is_plain_experts
from truetune.model.weights.quantised_experts import STACKS, QuantisedStack

ALIGNMENT = 8  # the grouped matmul needs rows of a multiple of 16 bytes


def replace_experts(module: nn.Module) -> None:
    """Gives our `forward` to each module of experts in `module` that has LoRA, or that is in 4 bits."""
    for child in module.children():
        experts: Any = child
        adapters = {}
        while isinstance(experts, ParamWrapper):  # PEFT wraps the module once for each adapted weight
            adapters[experts.parameter_name] = experts
            experts = experts.base_layer
        if not is_plain_experts(experts):
            replace_experts(child)
        elif adapters or getattr(experts, STACKS, None):
            child.forward = functools.partial(_forward, experts, adapters)


def copied_stacks(model: nn.Module) -> list[Tensor]:
    """Returns the stacks that PEFT's own code adapts, and so copies: those of experts that we can't run."""
    wrappers = [each for each in model.modules() if isinstance(each, ParamWrapper)]
    return [each.get_param() for each in wrappers if not is_plain_experts(each.get_base_layer())]


@dataclass(frozen=True)
class _Groups:
    """Rows that are sorted by their experts. Expert `e` has those up to ends[e]."""

    ends: Tensor  # [E], in int32

    @functools.cached_property
    def _counts(self) -> list[int]:
        return self.ends.diff(prepend=self.ends.new_zeros(1)).tolist()

    def times(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Multiplies each row of x[N, I] by its expert's matrix in matrices[E, I, O], under autograd."""
        is_aligned = all(size % ALIGNMENT == 0 for size in matrices.shape[1:])
        if x.is_cuda and x.dtype == torch.bfloat16 and is_aligned:
            return F.grouped_mm(x, matrices, offs=self.ends)
        return torch.cat([rows @ matrix for rows, matrix in zip(x.split(self._counts), matrices, strict=True)])


def _forward(
    experts: Any, adapters: dict[str, Any], hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Returns the weighted sum of each token's experts, given hidden_states[T, D] and its choices and weights[T, K]."""
    tokens, choices = top_k_index.shape
    chosen, order = top_k_index.flatten().sort(stable=True)
    count = len(experts.down_proj)
    groups = _Groups(torch.searchsorted(chosen, torch.arange(1, count + 1, device=chosen.device), out_int32=True))

    def project(name: str, x: Tensor) -> Tensor:
        x = x.to(getattr(experts, name).dtype)
        if stack := getattr(experts, STACKS, {}).get(name):
            out = _QuantisedProduct.apply(x, stack, groups, experts.is_transposed)
        else:
            out = groups.times(x, _as_right_operand(getattr(experts, name), experts.is_transposed))
        if (adapter := adapters.get(name)) and not (adapter.disable_adapters or adapter.merged):
            out = out + _lora_share(adapter, x, groups)
        return out + getattr(experts, f"{name}_bias").index_select(0, chosen) if experts.has_bias else out

    x = hidden_states.index_select(0, order // choices)
    x = experts._apply_gate(project("gate_up_proj", x)) if experts.has_gate else experts.act_fn(project("up_proj", x))
    by_token = project("down_proj", x).index_select(0, order.argsort()).view(tokens, choices, -1)
    return (by_token * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _as_right_operand(stack: Tensor, is_transposed: bool) -> Tensor:
    """Returns a stack as [E, I, O]. Most families store it the other way round."""
    return stack if is_transposed else stack.mT


def _lora_share(adapter: Any, x: Tensor, groups: _Groups) -> Tensor:
    """Returns LoRA's share of a product. PEFT keeps the experts' matrices as A[E * R, I] and B[O, R * E]."""
    a, b = adapter.lora_A["default"].weight, adapter.lora_B["default"].weight
    count = len(groups.ends)
    down = a.unflatten(0, (count, -1)).to(x.dtype).mT
    up = b.unflatten(1, (-1, count)).permute(2, 0, 1).to(x.dtype).contiguous().mT
    return groups.times(groups.times(x, down) * adapter.scaling["default"], up)


class _QuantisedProduct(torch.autograd.Function):
    """A product with a stack in 4 bits. Its backward pass makes the dense stack again, which autograd would keep."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stack: QuantisedStack, groups: _Groups, is_transposed: bool) -> Tensor:
        ctx.stack, ctx.groups, ctx.is_transposed = stack, groups, is_transposed
        return groups.times(x, _as_right_operand(stack.weight, is_transposed))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        matrices = _as_right_operand(ctx.stack.weight, ctx.is_transposed).mT
        return ctx.groups.times(grad.to(matrices.dtype).contiguous(), matrices), None, None, None

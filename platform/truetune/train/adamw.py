"""AdamW whose result for an element doesn't depend on where in a tensor the element lies.

torch's CPU kernels round a tensor's last few elements differently from the rest, and which those
are changes with the number of shards. Here each operation is a single correctly rounded one.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from truetune.distributed.reducer import SLICE


class RowwiseAdamW(torch.optim.Optimizer):
    """Its state is that of torch's AdamW, so either carries on from the other's checkpoint."""

    def __init__(
        self, weights: Iterable[Tensor], lr: float, betas: tuple[float, float], eps: float, weight_decay: float
    ) -> None:
        super().__init__(weights, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        [group] = self.param_groups
        rate, (first, second) = group["lr"], group["betas"]
        for weight in (each for each in group["params"] if each.grad is not None):
            if not (state := self.state[weight]):
                state.update(
                    step=torch.zeros(()), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight)
                )
            count = int(state["step"].add_(1))
            tensors = (weight, weight.grad, state["exp_avg"], state["exp_avg_sq"])
            slices = (tensor.view(-1).split(SLICE * 64 if weight.is_cuda else SLICE) for tensor in tensors)
            for values, grad, mean, square in zip(*slices, strict=True):
                mean.mul_(first).add_(grad * (1 - first))
                square.mul_(second).add_((grad * grad).mul_(1 - second))
                size = square.sqrt().mul_(1 / math.sqrt(1 - second**count)).add_(group["eps"])
                values.mul_(1 - rate * group["weight_decay"])
                values.sub_(torch.div(mean, size, out=size).mul_(rate / (1 - first**count)))

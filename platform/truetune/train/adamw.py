"""Calls torch's fused AdamW so that an element's result doesn't depend on how its weight is sharded."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

# On a CPU, the fused kernel rounds the elements after a tensor's last whole SIMD vector differently. So every tensor is
# padded to a multiple of this many elements.
VECTOR = 64
SETTINGS = {"eps": 1e-8, "amsgrad": False, "maximize": False, "fused": True}


class AdamW:
    """AdamW over named weights. With `spares_vectors`, biases and norms get no weight decay."""

    def __init__(
        self,
        weights: dict[str, Tensor],
        weight_decay: float,
        betas: Sequence[float] = (0.9, 0.999),
        spares_vectors: bool = False,
    ) -> None:
        self.weights = weights
        self._weight_decay = weight_decay
        self._spares_vectors = spares_vectors
        self._settings = SETTINGS | {"beta1": betas[0], "beta2": betas[1]}
        self.state: dict[str, dict[str, Tensor]] = {}  # by weight name; an entry is made at the weight's first gradient

    def state_of(self, name: str) -> dict[str, Tensor]:
        """Returns a weight's moments and its count of steps, under torch's names. They start at zero."""
        if name not in self.state:
            weight = self.weights[name]
            moments = {kind: weight.new_zeros(weight.shape) for kind in ("exp_avg", "exp_avg_sq")}
            self.state[name] = moments | {"step": weight.new_zeros((), dtype=torch.float32)}
        return self.state[name]

    @torch.no_grad()
    def step(self, gradient: dict[str, Tensor], lr: float) -> None:
        """Updates each weight that has a gradient."""
        rows_by_decay: dict[float, list[list[Tensor]]] = {}  # a row is [weight, gradient, both moments, step]
        padded: list[tuple[Tensor, Tensor]] = []  # each original with its padded copy
        for name, grad in gradient.items():
            weight, state = self.weights[name], self.state_of(name)
            tensors = [weight, grad.to(weight), state["exp_avg"], state["exp_avg_sq"]]
            if weight.numel() % VECTOR or not weight.is_contiguous():
                copies = [torch.nn.functional.pad(each.flatten(), (0, -each.numel() % VECTOR)) for each in tensors]
                padded += zip(tensors, copies, strict=True)
                tensors = copies
            decay = 0.0 if self._spares_vectors and weight.ndim < 2 else self._weight_decay
            rows_by_decay.setdefault(decay, []).append([*tensors, state["step"]])
        for decay, rows in rows_by_decay.items():
            weights, grads, means, squares, steps = map(list, zip(*rows, strict=True))
            adamw(weights, grads, means, squares, [], steps, lr=lr, weight_decay=decay, **self._settings)  # type: ignore[arg-type]
        for tensor, copy in padded:
            tensor.copy_(copy[: tensor.numel()].view(tensor.shape))

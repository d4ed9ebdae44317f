"""Calls torch's fused AdamW so that an element's result doesn't depend on how its weight is sharded."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from truetune.data.randomness import key
from truetune.kernels.torch_ops import slice_size

# On a CPU, the fused kernel rounds the elements after a tensor's last whole SIMD vector differently. So every tensor is
# padded to a multiple of this many elements.
VECTOR = 64
SETTINGS = {"eps": 1e-8, "amsgrad": False, "maximize": False, "fused": True}
MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamW:
    """AdamW over named weights. With `spares_vectors`, biases and norms get no weight decay.

    With `store_rounded`, which is that kernel, the matrices' moments are kept in bf16. Each is rounded up or down at
    random, since to the nearest a square's mean would never decay. The draws follow from the step and the values.
    """

    def __init__(
        self,
        weights: dict[str, Tensor],
        weight_decay: float,
        betas: Sequence[float] = (0.9, 0.999),
        spares_vectors: bool = False,
        store_rounded: Callable[[Tensor, Tensor, int], None] | None = None,
    ) -> None:
        self.weights = weights
        self._weight_decay = weight_decay
        self._spares_vectors = spares_vectors
        self._store_rounded = store_rounded
        self._settings = SETTINGS | {"beta1": betas[0], "beta2": betas[1]}
        self.state: dict[str, dict[str, Tensor]] = {}  # by weight name; an entry is made at the weight's first gradient

    def state_of(self, name: str) -> dict[str, Tensor]:
        """Returns a weight's moments and its count of steps, under torch's names. They start at zero."""
        if name not in self.state:
            weight = self.weights[name]
            # A draw depends on an element's column, which a shard of a vector has lost.
            dtype = torch.bfloat16 if self._store_rounded and weight.ndim > 1 else weight.dtype
            moments = {kind: weight.new_zeros(weight.shape, dtype=dtype) for kind in MOMENTS}
            self.state[name] = moments | {"step": weight.new_zeros((), dtype=torch.float32)}
        return self.state[name]

    @torch.no_grad()
    def step(self, gradient: dict[str, Tensor], lr: float, number: int = 0) -> None:
        """Updates each weight that has a gradient. `number` is the step's, and keys the rounding of bf16 moments."""
        rows = []
        for name, grad in gradient.items():
            weight, state = self.weights[name], self.state_of(name)
            row = [weight, grad.to(weight), *(state[kind] for kind in MOMENTS), state["step"]]
            if state["exp_avg"].dtype == weight.dtype:
                rows.append(row)
            else:
                self._update_rounded(row, lr, number)
        self._update(rows, lr)

    def _update_rounded(self, row: list[Tensor], lr: float, number: int) -> None:
        """Updates a weight whose moments are in bf16, some rows at a time, with those rows' moments in fp32."""
        assert self._store_rounded
        *tensors, steps = row
        if tensors[0].numel():  # a worker may hold no row of a sharded weight
            at_once = max(1, slice_size(tensors[0]) // tensors[0][0].numel())
            for weight, grad, *moments in zip(*(each.split(at_once) for each in tensors), strict=True):
                wide = [each.float() for each in moments]
                self._update([[weight, grad, *wide, steps.clone()]], lr)
                for kind, moment, values in zip(MOMENTS, moments, wide, strict=True):
                    self._store_rounded(moment, values, key(kind, number) % 2**30)
        steps += 1

    def _update(self, rows: list[list[Tensor]], lr: float) -> None:
        """Calls the fused kernel. A row is a weight, its gradient, both moments and its count of steps."""
        rows_by_decay: dict[float, list[list[Tensor]]] = {}
        padded: list[tuple[Tensor, Tensor]] = []  # each original with its padded copy
        for *tensors, count in rows:
            weight = tensors[0]
            if weight.numel() % VECTOR or not weight.is_contiguous():
                copies = [torch.nn.functional.pad(each.flatten(), (0, -each.numel() % VECTOR)) for each in tensors]
                padded += zip(tensors, copies, strict=True)
                tensors = copies
            decay = 0.0 if self._spares_vectors and weight.ndim < 2 else self._weight_decay
            rows_by_decay.setdefault(decay, []).append([*tensors, count])
        for decay, alike in rows_by_decay.items():
            weights, grads, means, squares, steps = map(list, zip(*alike, strict=True))
            adamw(weights, grads, means, squares, [], steps, lr=lr, weight_decay=decay, **self._settings)  # type: ignore[arg-type]
        for tensor, copy in padded:
            tensor.copy_(copy[: tensor.numel()].view(tensor.shape))

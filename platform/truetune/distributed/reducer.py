"""Sums a step's gradient over micro-batches and workers, so that neither their order nor their number can show.

Each micro-batch's gradient is rounded to 64-bit fixed point, and integer addition is associative.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import compress

import torch
from torch import Tensor

from truetune.distributed.group import Group
from truetune.kernels.reference import slice_size
from truetune.kernels.table import Kernels

GRADIENT_UNIT = 2.0**-44  # far below Adam's epsilon


class Reducer(ABC):
    """Takes each micro-batch's gradient, and gives the step's. Without `exact`, it adds floats.

    `Trainer.step` calls its methods in the order in which they stand here.
    """

    def __init__(
        self, weights: dict[str, Tensor], sizes: dict[str, int], kernels: Kernels, packs_per_step: int, exact: bool
    ) -> None:
        """`weights` are this worker's, and `sizes` how many elements of the sum to keep for each."""
        self.weights, self._kernels, self._exact, self._group = weights, kernels, exact, Group.world()
        self.limit = 2.0**62 * GRADIENT_UNIT / packs_per_step  # no sum wraps around while each pack stays below this
        first = next(iter(weights.values()))
        device = first.device if first.is_cuda else "cpu"  # gloo can't reach MPS
        self._total = torch.zeros(sum(sizes.values()), dtype=torch.int64 if exact else torch.float32, device=device)
        self._parts = dict(zip(sizes, self._total.split(list(sizes.values())), strict=True))
        self._largest: list[list[Tensor]] = []  # for each micro-batch of the pack, each gradient's largest magnitude
        self._used = set[str]()  # the weights that have had a gradient in this step
        self._loss_scale = 1.0

    def start_step(self, loss_scale: float) -> None:
        """Empties the sum. The gradients to come are `loss_scale` times too large."""
        self._total.zero_()
        self._used.clear()
        self._loss_scale = loss_scale

    def start_micro_batch(self) -> None:
        self._largest.append([])

    @abstractmethod
    def add_gradient(self) -> None:
        """Moves the gradient of the backward pass that has just ended into the sum."""

    def pack_is_in_range(self) -> bool:
        """Returns whether the pack's gradient was finite and within `limit`. If not, the step must not be reduced."""
        bound = sum(torch.stack(each).max().float() for each in self._largest if each)
        self._largest.clear()
        return float(bound) < self.limit * self._loss_scale

    def run_fillers(self, run_filler: Callable[[], object]) -> None:  # noqa: B027
        """Ends this worker's micro-batches. If others need it to gather weights, runs dummy ones until they end too."""

    def reduce(self) -> Tensor:
        """Sets `.grad` of this worker's weights to the step's gradient, and returns the norm of the whole.

        A weight that no micro-batch reached gets none, so that AdamW leaves it alone.
        """
        used = self._group.combine([name in self._used for name in self.weights])
        own = []
        for name, weight in compress(self.weights.items(), used):
            grad = self._parts[name][: weight.numel()].to(weight.dtype, copy=True).to(weight.device)
            weight.grad = (grad.mul_(GRADIENT_UNIT) if self._exact else grad).view(weight.shape)
            own.append(self._own_share(grad))
        return torch.tensor(_norm(own, self._group))

    def _own_share(self, grad: Tensor) -> Tensor:
        """Returns the elements that this worker, and no other, counts in the norm."""
        return grad

    def _take(self, name: str, grad: Tensor) -> Tensor:
        """Notes that a weight got this gradient, and returns it flat."""
        self._used.add(name)
        self._largest[-1].append(_largest_magnitude(grad))
        return grad.reshape(-1).to(self._total.device)

    def _add(self, total: Tensor, values: Tensor) -> None:
        if self._exact:  # both factors are powers of two, so the only rounding is to the unit
            self._kernels.add_fixed_point(total, values, 1 / (GRADIENT_UNIT * self._loss_scale))
        else:
            total.add_(values, alpha=1 / self._loss_scale)


class ReplicatedReducer(Reducer):
    """Every worker holds all weights. Each adds up its own packs, and one all-reduce ends the step."""

    def add_gradient(self) -> None:
        for name, weight in self.weights.items():
            if weight.grad is not None:
                self._add(self._parts[name], self._take(name, weight.grad))
                weight.grad = None

    def reduce(self) -> Tensor:
        self._group.all_reduce(self._total)
        return super().reduce()

    def _own_share(self, grad: Tensor) -> Tensor:
        return grad.tensor_split(self._group.size)[self._group.rank]


def _largest_magnitude(values: Tensor) -> Tensor:
    least, most = values.aminmax()
    return torch.maximum(-least, most)


def _norm(grads: list[Tensor], group: Group) -> float:
    """Returns the norm of all workers' flat `grads`. Its squares are summed as integers, so the split can't show."""
    grads = [grad for grad in grads if len(grad)] or [grads[0].new_zeros(1)]
    largest = float(torch.stack([_largest_magnitude(grad) for grad in grads]).max())
    [exponent] = group.combine([math.frexp(max(largest, GRADIENT_UNIT))[1]], "MAX")
    size = slice_size(grads[0])
    scale = math.sqrt(2**62 / size) / 2.0**exponent  # a power of two, at which a slice's squares just fit an int64
    sums = [(values * scale).square_().round_().long().sum() for grad in grads for values in grad.split(size)]
    high, low = group.combine(divmod(sum(torch.stack(sums).tolist()), 2**40))  # in two halves, which can't overflow
    return math.sqrt(high * 2**40 + low) / scale

"""Sums a step's gradient over micro-batches and workers, so that neither their order nor their number can show.

Each micro-batch's gradient is rounded to 64-bit fixed point, and integer addition is associative.
Nothing here reads from the device: what the host must know is returned as tensors, for the trainer to read at one go.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from truetune.distributed.group import Group
from truetune.kernels.table import Kernels
from truetune.kernels.torch_ops import slice_size

GRADIENT_UNIT = 2.0**-44  # far below Adam's epsilon
ALIGNMENT = 64  # elements; each weight's part of the sum starts at a multiple, for kernels that load vectors


@dataclass(frozen=True)
class StepGradient:
    """The gradient of this worker's weights. One that no micro-batch reached has none, and AdamW leaves it alone."""

    flat: Tensor
    by_weight: dict[str, Tensor]  # views of `flat`
    squares: Tensor  # on the device; `Reducer.norm` makes the norm of them


class Reducer(ABC):
    """Takes each micro-batch's gradient, and gives the step's. Without `exact`, it adds floats.

    `Trainer.forward_backward` calls its methods in the order in which they stand here.
    """

    def __init__(
        self,
        weights: dict[str, Tensor],
        sizes: dict[str, int],
        kernels: Kernels,
        packs_per_step: int,
        exact: bool,
        group: Group,
    ) -> None:
        """`weights` are this worker's, and `sizes` how many elements of the sum each has, in the sum's order."""
        self.weights, self._kernels, self._exact, self._group = weights, kernels, exact, group
        self.limit = 2.0**62 * GRADIENT_UNIT / packs_per_step  # no sum wraps around while each pack stays below this
        self._spans, length = dict[str, slice](), 0
        for name, size in sizes.items():
            self._spans[name] = slice(length, length + size)
            length += size + -size % ALIGNMENT
        first = next(iter(weights.values()))
        device = first.device if first.is_cuda else "cpu"  # gloo can't reach MPS
        self._total = torch.zeros(length, dtype=torch.int64 if exact else torch.float32, device=device)
        self._largest: list[list[Tensor]] = []  # for each micro-batch of the pack, its gradients' largest magnitudes
        self._used = set[str]()  # the weights that have had a gradient in this step
        self._loss_scale = 1.0

    def start_step(self, loss_scale: float) -> None:
        """Empties the sum. The gradients to come are `loss_scale` times too large."""
        self._total.zero_()
        self._used.clear()
        self._largest.clear()
        self._loss_scale = loss_scale

    def start_micro_batch(self, is_last: bool = False) -> None:
        """`is_last` says that this worker adds nothing after it, so the sum can start to leave meanwhile."""
        self._largest.append([])

    @abstractmethod
    def add_gradient(self) -> None:
        """Moves the gradient of the backward pass that has just ended into the sum."""

    def end_pack(self) -> Tensor:
        """Returns a bound on the pack's gradient, for `is_in_range`."""
        largest, self._largest = self._largest, []
        start = self._total.new_zeros((), dtype=torch.float32)
        return sum((torch.stack(each).max() for each in largest if each), start)

    def run_fillers(self, run_filler: Callable[[], object]) -> None:  # noqa: B027
        """Ends this worker's micro-batches. If others need it to gather weights, runs dummy ones until they end too."""

    def reduce(self) -> StepGradient:
        """Returns the sum over all workers. It is meaningless unless each of their packs `is_in_range`."""
        used = self._group.combine([name in self._used for name in self.weights])
        flat = self._kernels.from_fixed_point(self._total, GRADIENT_UNIT) if self._exact else self._total
        return self._gradient(flat, set(compress(self.weights, used)))

    def added(self, gradient: StepGradient, earlier: Tensor, reached: Iterable[str]) -> StepGradient:
        """Adds a copy of an `earlier` gradient's `flat` to the gradient, in place. `reached` names its weights."""
        return self._gradient(gradient.flat.add_(earlier), {*gradient.by_weight, *reached})

    def is_in_range(self, bound: Tensor) -> bool:
        """Returns whether a pack's gradient was finite and within `limit`."""
        return float(bound) < self.limit * self._loss_scale

    def norm(self, squares: Tensor) -> float:
        """Returns the norm of the whole gradient. Every worker calls it, with its own `StepGradient.squares`."""
        exponent, *halves = squares.tolist()
        high, low = self._group.combine(halves)
        return math.sqrt(high * 2**32 + low) * 2.0**exponent / self._square_range

    def _gradient(self, flat: Tensor, reached: set[str]) -> StepGradient:
        by_weight = {
            name: flat[self._spans[name]][: weight.numel()].view(weight.shape)
            for name, weight in self.weights.items()
            if name in reached
        }
        return StepGradient(flat, by_weight, self._squares(self._own_share(flat)))

    def _squares(self, values: Tensor) -> Tensor:
        """Returns an exponent that all workers share, and the halves of an integer sum, which no split can change."""
        largest = self._group.all_reduce(self._kernels.largest_magnitude([values]), "MAX").clamp(min=GRADIENT_UNIT)
        mantissa, exponent = largest.frexp()
        sums = self._kernels.sums_of_squares(values, self._square_range * mantissa / largest)  # a power of two
        return torch.stack([exponent.long(), (sums >> 32).sum(), (sums & (2**32 - 1)).sum()])

    @property
    def _square_range(self) -> float:
        """The size below which a slice's squares fit an int64."""
        return math.sqrt(2**62 / slice_size(self._total))

    def _own_share(self, flat: Tensor) -> Tensor:
        """Returns the elements that this worker, and no other, counts in the norm."""
        return flat

    def _stretch(self, names: list[str]) -> slice:
        """Returns where some neighbouring weights lie in the sum."""
        return slice(self._spans[names[0]].start, self._spans[names[-1]].stop)

    def _take(self, weights: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        """Takes their gradients from those of the weights that have one, and returns them flat."""
        grads = {}
        for name, weight in weights:
            if weight.grad is not None:
                grads[name], weight.grad = weight.grad.reshape(-1).to(self._total.device), None
        if grads:
            self._used.update(grads)
            self._largest[-1].append(self._kernels.largest_magnitude(list(grads.values())))
        return grads

    def _add(self, total: Tensor, values: Tensor) -> None:
        """Adds each row of values[K, N] to total[N]."""
        if self._exact:  # both factors are powers of two, so the only rounding is to the unit
            self._kernels.add_fixed_point(total, values, 1 / (GRADIENT_UNIT * self._loss_scale))
        else:
            total.add_(values[0] if len(values) == 1 else values.sum(0, dtype=total.dtype), alpha=1 / self._loss_scale)

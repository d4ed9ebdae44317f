"""Sums a step's gradient over micro-batches and workers, with a result that their order and number can't change.

Each micro-batch's gradient is rounded to 64-bit fixed point, and integer addition is associative. The summing never
reads from the device: what the host needs is returned as tensors, which the trainer reads all at once.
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

GRADIENT_UNIT = 2.0**-44  # the value of 1 in the fixed-point sum, far below Adam's epsilon
ALIGNMENT = 64  # each weight's part of the sum starts at a multiple of 64 elements, for kernels that load vectors


@dataclass(frozen=True)
class StepGradient:
    """A step's summed gradient, for the trained weights or shards that this worker holds.

    A weight that got no gradient in any micro-batch is missing from `by_weight`, and AdamW leaves it alone.
    """

    flat: Tensor  # all weights' gradients end to end, in fp32
    by_weight: dict[str, Tensor]  # views of `flat`
    squares: Tensor  # the encoded sum of squares, on the device, from which `Reducer.norm` computes the norm


class Reducer(ABC):
    """Adds up the gradients of a step's micro-batches, over all workers.

    With `exact` the sum is in fixed point, and otherwise in fp32. In a step, the trainer calls `start_step`; then
    `start_micro_batch` and `add_gradient` around each backward pass, and `end_pack` after each pack; and finally
    `run_fillers` and `reduce`.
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
        """Allocates the sum as one flat tensor.

        `weights` are the trained weights or shards that this worker holds. `sizes` gives each weight's number of
        elements in the sum, in the order in which they are laid out.
        """
        self.weights = weights
        self._kernels = kernels
        self._exact = exact
        self._group = group
        # The int64 sum can't overflow as long as every pack's gradient stays below this limit.
        self.limit = 2.0**62 * GRADIENT_UNIT / packs_per_step
        self._spans: dict[str, slice] = {}  # where each weight lies in the sum
        length = 0
        for name, size in sizes.items():
            self._spans[name] = slice(length, length + size)
            length += size + -size % ALIGNMENT  # rounded up to a multiple
        first = next(iter(weights.values()))
        device = first.device if first.is_cuda else "cpu"  # gloo can't reduce tensors on MPS
        self._total = torch.zeros(length, dtype=torch.int64 if exact else torch.float32, device=device)
        self._largest: list[list[Tensor]] = []  # for each micro-batch of the pack, its gradients' largest magnitudes
        self._used = set[str]()  # the weights that have had a gradient in this step
        self._loss_scale = 1.0

    def start_step(self, loss_scale: float) -> None:
        """Zeroes the sum. The step's gradients will arrive multiplied by `loss_scale`, which the sum divides out."""
        self._total.zero_()
        self._used.clear()
        self._largest.clear()
        self._loss_scale = loss_scale

    @property
    @abstractmethod
    def sent(self) -> float:
        """About how many bytes this worker has sent to the others in the latest step."""

    def start_micro_batch(self, is_one_pass: bool = False, is_last: bool = False) -> None:
        """Prepares for a micro-batch's backward pass.

        `is_one_pass` says that each weight will get its whole gradient at once, which can then be added to the sum and
        freed while the pass goes on. If it `is_last` of the worker's step too, finished parts of the sum may be sent.
        """
        self._largest.append([])

    @abstractmethod
    def add_gradient(self) -> None:
        """Moves the gradient of the backward pass that has just ended into the sum."""

    def end_pack(self) -> Tensor:
        """Ends a pack, and returns an upper bound on the magnitude of its gradient's elements, for `is_in_range`."""
        largest, self._largest = self._largest, []
        start = self._total.new_zeros((), dtype=torch.float32)
        return sum((torch.stack(each).max() for each in largest if each), start)

    def run_fillers(self, run_filler: Callable[[], object]) -> None:  # noqa: B027
        """Calls `run_filler`, a dummy micro-batch, for as long as other workers still have real ones.

        Only sharded workers need this, because they gather each layer's weights together.
        """

    def reduce(self) -> StepGradient:
        """Returns the gradient summed over all workers. It is valid only if every pack passed `is_in_range`."""
        used = self._group.combine([name in self._used for name in self.weights])
        flat = self._kernels.from_fixed_point(self._total, GRADIENT_UNIT) if self._exact else self._total
        return self._gradient(flat, set(compress(self.weights, used)))

    def copied(self, gradient: StepGradient) -> StepGradient:
        """Returns a gradient in memory of its own, which the next step's sum won't reuse. Every worker calls it."""
        return self._gradient(gradient.flat.clone(), set(gradient.by_weight))

    def added(self, gradient: StepGradient, earlier: StepGradient) -> StepGradient:
        """Adds a `copied` earlier gradient to `gradient`, in place, and returns their sum."""
        return self._gradient(gradient.flat.add_(earlier.flat), {*gradient.by_weight, *earlier.by_weight})

    def is_in_range(self, bound: Tensor) -> bool:
        """Returns whether a pack's gradient was finite and small enough for the sum, given `end_pack`'s bound."""
        return float(bound) < self.limit * self._loss_scale

    def norm(self, squares: Tensor) -> float:
        """Returns the norm of the whole gradient. Every worker calls it, with its own `StepGradient.squares`."""
        exponent, *halves = squares.tolist()
        high, low = self._group.combine(halves)
        return math.sqrt(high * 2**32 + low) * 2.0**exponent / self._square_range

    def _gradient(self, flat: Tensor, reached: set[str]) -> StepGradient:
        """Wraps the flat sum as a StepGradient, with a view for each weight that `reached` names."""
        by_weight = {
            name: flat[self._spans[name]][: weight.numel()].view(weight.shape)
            for name, weight in self.weights.items()
            if name in reached
        }
        return StepGradient(flat, by_weight, self._squares(self._own_share(flat)))

    def _squares(self, values: Tensor) -> Tensor:
        """Returns the sum of the squares of `values`, encoded as three integers: [exponent, high, low].

        The values are scaled by a power of two that all workers agree on, which `exponent` records. Their squares are
        rounded to integers, so the total doesn't depend on how the values are split among workers. `high` and `low` add
        up the partial sums' upper and lower 32 bits separately, so that neither overflows.
        """
        largest = self._group.all_reduce(self._kernels.largest_magnitude([values]), "MAX").clamp(min=GRADIENT_UNIT)
        mantissa, exponent = largest.frexp()
        sums = self._kernels.sums_of_squares(values, self._square_range * mantissa / largest)  # a power of two
        return torch.stack([exponent.long(), (sums >> 32).sum(), (sums & (2**32 - 1)).sum()])

    @property
    def _square_range(self) -> float:
        """The largest magnitude that scaled values may have, so that the sum of a slice's squares fits in an int64."""
        return math.sqrt(2**62 / slice_size(self._total))

    def _own_share(self, flat: Tensor) -> Tensor:
        """Returns the elements that this worker, and no other, counts in the norm."""
        return flat

    def _stretch(self, names: list[str]) -> slice:
        """Returns the slice of the sum that covers the named weights, which must be consecutive in it."""
        return slice(self._spans[names[0]].start, self._spans[names[-1]].stop)

    def _take(self, weights: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        """Removes the `.grad` of each weight that has one, and returns these gradients flattened, by name.

        It also records their largest magnitude, for `end_pack`.
        """
        grads = {}
        for name, weight in weights:
            if weight.grad is not None:
                grads[name] = weight.grad.reshape(-1).to(self._total.device)
                weight.grad = None
        if grads:
            self._used.update(grads)
            self._largest[-1].append(self._kernels.largest_magnitude(list(grads.values())))
        return grads

    def _add(self, total: Tensor, values: Tensor) -> None:
        """Adds each row of values[K, N], divided by the loss scale, to total[N]."""
        if self._exact:  # both factors are powers of two, so the only rounding is to the unit
            self._kernels.add_fixed_point(total, values, 1 / (GRADIENT_UNIT * self._loss_scale))
        else:
            total.add_(values[0] if len(values) == 1 else values.sum(0, dtype=total.dtype), alpha=1 / self._loss_scale)

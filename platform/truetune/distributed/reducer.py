"""Sums over packs and workers whose result doesn't depend on the order of their terms.

Each term is rounded to 64-bit fixed point, and integer addition is associative.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from truetune.losses.objective import TERMS, LossOutput

GRADIENT_UNIT = 2.0**-44  # far below Adam's epsilon
LOSS_UNIT = 2.0**-28
MAX_TOKEN_LOSS = 1e4
SLICE = 2**18  # elements rounded at a time, few enough to stay in a CPU's cache


@dataclass(frozen=True)
class MetricSums:
    """Totals over some supervised tokens."""

    loss_units: int = 0
    correct: int = 0
    supervised: int = 0
    term_units: dict[str, int] = field(default_factory=dict)

    @staticmethod
    def of(scores: LossOutput) -> "MetricSums | None":
        """None if a loss is NaN, infinite or absurdly large."""
        sums = torch.stack([scores.losses, *scores.terms.values()]).cpu().double()
        totals = [float(values.sum()) for values in sums]
        if not all(abs(total) <= MAX_TOKEN_LOSS * len(scores.losses) for total in totals):
            return None
        loss, *terms = (round(total / LOSS_UNIT) for total in totals)
        return MetricSums(
            loss, int(scores.correct.sum()), len(scores.losses), dict(zip(scores.terms, terms, strict=True))
        )

    def __add__(self, other: "MetricSums") -> "MetricSums":
        terms = other.term_units | {name: n + other.term_units.get(name, 0) for name, n in self.term_units.items()}
        return MetricSums(
            self.loss_units + other.loss_units, self.correct + other.correct, self.supervised + other.supervised, terms
        )

    def over_workers(self) -> "MetricSums":
        """A worker with no pack doesn't know which terms there are, so that is added up too."""
        terms = [n for name in TERMS for n in (name in self.term_units, self.term_units.get(name, 0))]
        loss, correct, supervised, *terms = sum_over_workers([self.loss_units, self.correct, self.supervised, *terms])
        found = {name: n for name, known, n in zip(TERMS, terms[::2], terms[1::2], strict=True) if known}
        return MetricSums(loss, correct, supervised, found)

    @property
    def loss(self) -> float:
        return self.loss_units * LOSS_UNIT / self.supervised

    @property
    def terms(self) -> dict[str, float]:
        return {name: units * LOSS_UNIT / self.supervised for name, units in self.term_units.items()}

    @property
    def cross_entropy(self) -> float:
        return self.terms.get("ce_loss", self.loss)

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.cross_entropy, 700))  # JSON has no infinity

    @property
    def accuracy(self) -> float:
        return self.correct / self.supervised


def sum_over_workers(counts: Sequence[int]) -> list[int]:
    # A group that someone else set up may have NCCL alone.
    on_gpu = dist.is_initialized() and dist.get_backend() == "nccl"
    total = torch.tensor(counts, dtype=torch.int64, device="cuda" if on_gpu else "cpu")
    _all_reduce(total)
    return total.tolist()


def gather_from_workers(texts: list[str]) -> list[str]:
    if not dist.is_initialized():
        return texts
    gathered: list[list[str]] = [[] for _ in range(dist.get_world_size())]
    dist.all_gather_object(gathered, texts)
    return [text for some in gathered for text in some]


class GradientSum:
    """Adds up a step's gradient, pack by pack and then across workers. Without `exact`, as floats."""

    def __init__(self, weights: Sequence[Tensor], packs_per_step: int, exact: bool) -> None:
        self._weights, self._exact = weights, exact
        # No sum of a step's packs can wrap around while each stays below this.
        self.limit = 2.0**62 * GRADIENT_UNIT / packs_per_step
        place = weights[0].device if weights[0].is_cuda else torch.device("cpu")  # gloo can't reach MPS
        sizes = [weight.numel() for weight in weights]
        self._total = torch.zeros(sum(sizes), dtype=torch.int64 if exact else torch.float32, device=place)
        self._parts = self._total.split(sizes)
        self._used = [False] * len(weights)
        self._slice = SLICE * 64 if place.type == "cuda" else SLICE

    def add_pack(self, loss_scale: float = 1.0) -> bool:
        """Moves the weights' `.grad` into the sum. False, with nothing added, on NaN or overflow."""
        grads = [(w.grad, part) for w, part in zip(self._weights, self._parts, strict=True) if w.grad is not None]
        self._used = [used or w.grad is not None for used, w in zip(self._used, self._weights, strict=True)]
        for weight in self._weights:
            weight.grad = None
        extremes = torch.stack([extreme for grad, _ in grads for extreme in grad.aminmax()])
        if not float(extremes.abs().max()) < self.limit * loss_scale:
            return False
        for grad, part in grads:
            flat = grad.reshape(-1).to(part.device)
            if not self._exact:
                part.add_(flat, alpha=1 / loss_scale)
                continue
            for values, total in zip(flat.split(self._slice), part.split(self._slice), strict=True):
                # Both factors are powers of two, so the only rounding is to the unit.
                total.add_(values.mul_(1 / (GRADIENT_UNIT * loss_scale)).round_().long())
        return True

    def finish(self) -> Tensor:
        """Leaves the sum over all workers in the weights' `.grad`, starts again from zero, and returns its norm."""
        _all_reduce(self._total)
        for weight, part, used in zip(self._weights, self._parts, sum_over_workers(self._used), strict=True):
            if not used:  # AdamW then leaves it alone
                continue
            grad = part.to(weight.dtype, copy=True).view(weight.shape).to(weight.device)
            weight.grad = grad.mul_(GRADIENT_UNIT) if self._exact else grad
        self.discard()
        return torch.nn.utils.get_total_norm([weight.grad for weight in self._weights if weight.grad is not None])

    def discard(self) -> None:
        self._total.zero_()
        self._used = [False] * len(self._weights)


def _all_reduce(values: Tensor) -> None:
    if dist.is_initialized() and dist.get_world_size() > 1:
        dist.all_reduce(values)

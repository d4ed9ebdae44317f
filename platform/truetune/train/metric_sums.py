"""Sums of losses and metrics over packs and workers. They are integers, so the order of adding can't change them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from truetune.distributed.group import Group
from truetune.losses.objective import LossOutput

UNIT = 2.0**-28  # a pack's sum is rounded to a whole number of these units
MAX_LOSS = 1e4  # a mean loss above this is treated like NaN


@dataclass(frozen=True)
class MetricSums:
    """The summed loss, hits and metrics of some packs. Add two with `+`, and read the result from `means`."""

    loss_units: int = 0
    correct: int = 0
    count: int = 0  # what the sums are divided by: supervised tokens, unless the objective counts something else
    metric_units: dict[str, int] = field(default_factory=dict)  # the objective's own metrics
    # The total and count of each metric that was measured while sampling, already summed over all workers. In `means`,
    # each replaces any other metric of the same name.
    measured: Mapping[str, tuple[float, int]] = field(default_factory=dict)

    @staticmethod
    def of(output: LossOutput) -> "MetricSums | None":
        """Returns the sums of one pack's losses and metrics, or None if any is NaN, infinite or absurdly large."""
        rows = torch.stack([output.losses, *output.metrics.values()]).double()
        totals = [float(values.sum()) for values in rows]
        count = len(output.losses)
        if not all(abs(total) <= MAX_LOSS * count for total in totals):
            return None
        loss, *metrics = (round(total / UNIT) for total in totals)
        return MetricSums(loss, int(output.correct.sum()), count, dict(zip(output.metrics, metrics, strict=True)))

    def __add__(self, other: "MetricSums") -> "MetricSums":
        terms = {name: self._units_of(name) + other._units_of(name) for name in other.metric_units | self.metric_units}
        loss = self.loss_units + other.loss_units
        correct = self.correct + other.correct
        measured = dict(self.measured)
        for name, (total, count) in other.measured.items():
            earlier_total, earlier_count = measured.get(name, (0.0, 0))
            measured[name] = earlier_total + total, earlier_count + count
        return MetricSums(loss, correct, self.count + other.count, terms, measured)

    def _units_of(self, metric: str) -> int:
        """Returns a metric's sum. Where no `ce_loss` is reported, the loss itself is the cross-entropy."""
        return self.metric_units.get(metric, self.loss_units if metric == "ce_loss" else 0)

    def all_reduce(self, group: Group, metrics: Sequence[str]) -> "MetricSums":
        """Returns the sums over all workers. Every worker calls it.

        `metrics` names the objective's metrics, since a worker that had no pack doesn't know them.
        """
        own = [self.loss_units, self.correct, self.count, *(self.metric_units.get(name, 0) for name in metrics)]
        loss, correct, count, *terms = group.combine(own)
        return MetricSums(loss, correct, count, dict(zip(metrics, terms, strict=True)))

    @property
    def means(self) -> dict[str, float]:
        """The mean loss, the perplexity, the accuracy and the mean of each of the objective's metrics."""
        count = self.count or 1  # GRPO may have nothing to run
        metrics = {name: units * UNIT / count for name, units in self.metric_units.items() if self.count}
        metrics |= {name: total / count for name, (total, count) in self.measured.items() if count}
        loss = self.loss_units * UNIT / count
        perplexity = math.exp(min(metrics.get("ce_loss", loss), 700))  # capped, since JSON has no infinity
        return {"loss": loss, "perplexity": perplexity, "accuracy": self.correct / count} | metrics

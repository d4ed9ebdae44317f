"""Which step is the best, and when to stop early. Both follow from the validation history alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from truetune.job.method import FINE_TUNING, Better, Directions, Method

if TYPE_CHECKING:
    from truetune.job.schema import Job, Train

History = Sequence[dict[str, float]]
# For every other built-in metric, higher is better.
LOWER = ("loss", "perplexity", "unstopped", "invented_tools", "invalid_arguments", "calibration_error", "failed_calls")


def better(metric: str, declared: Directions) -> Better | None:
    """Returns whether a metric is better "lower" or "higher", or None if neither. Its name may start with val_.

    `declared` has the directions of the objective's metrics and of the user's own.
    """
    name = metric.removeprefix("val_")
    if name in declared:
        return declared[name]
    return "lower" if name in LOWER or name.startswith("loss_") else "higher"


def is_validated(train: "Train", step: int, ends_epoch: bool) -> bool:
    """Returns whether the job asks for a validation after a step."""
    return ends_epoch or bool(train.eval_every and step % train.eval_every == 0)


@dataclass(frozen=True)
class Criterion:
    """The metric that chooses a run's best step and a sweep's best trial, with the direction that is better."""

    metric: str = "val_loss"  # as it is named in logs and in train.best_by
    better: Better | None = "lower"
    method: Method = FINE_TUNING  # translates the loop's names for metrics into those names

    @staticmethod
    def of(job: "Job") -> "Criterion":
        """Returns the criterion that the job's train.best_by names."""
        [metric] = job.method.shown({job.train.best_by: 0})
        return Criterion(metric, better(metric, job.directions), job.method)

    def cost(self, value: float) -> float:
        """Returns the metric's value, negated if need be so that lower is better."""
        return value if self.better == "lower" else -value

    def costs(self, history: History) -> dict[int, float]:
        """Returns the metric's `cost` at each step that was validated, by step number."""
        points = map(self.method.shown, history)
        return {int(point["step"]): self.cost(point[self.metric]) for point in points if self.metric in point}

    def best_step(self, history: History) -> int | None:
        """Returns the earliest of the best steps. Step 0 doesn't count, since it is the base model."""
        costs = self.costs(history)
        return min((step for step in costs if step > 0), key=costs.__getitem__, default=None)

    def is_out_of_patience(self, history: History, patience: int | None) -> bool:
        """Returns whether at least `patience` validations have come after the best step without beating it."""
        best = self.best_step(history)
        return bool(patience and best and sum(step > best for step in self.costs(history)) >= patience)

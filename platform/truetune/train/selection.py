"""Which step is the best, and when to stop early. Both follow from the validation history alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from truetune.job.method import FINE_TUNING, Better, Directions, Method

if TYPE_CHECKING:
    from truetune.job.schema import Job

History = Sequence[dict[str, float]]
LOWER = ("loss", "perplexity", "unstopped", "invented_tools", "invalid_arguments")  # every other built-in is a score


def better(metric: str, declared: Directions) -> Better | None:
    """Returns which way a metric, with or without its val_, is better; or None if neither way is.

    `declared` has the directions of the objective's metrics and of the user's own.
    """
    name = metric.removeprefix("val_")
    if name in declared:
        return declared[name]
    return "lower" if name in LOWER or name.startswith("loss_") else "higher"


@dataclass(frozen=True)
class Criterion:
    """The figure that chooses a run's best step, and a sweep's best trial."""

    metric: str = "val_loss"  # under the name that people see
    better: Better | None = "lower"
    method: Method = FINE_TUNING  # which gives the loop's figures those names

    @staticmethod
    def of(job: "Job") -> "Criterion":
        [metric] = job.method.shown({job.train.best_by: 0})
        return Criterion(metric, better(metric, job.directions), job.method)

    def cost(self, value: float) -> float:
        """Returns the metric's value, negated if need be so that lower is better."""
        return value if self.better == "lower" else -value

    def costs(self, history: History) -> dict[int, float]:
        """Returns the cost of each step that has the metric."""
        points = map(self.method.shown, history)
        return {int(point["step"]): self.cost(point[self.metric]) for point in points if self.metric in point}

    def best_step(self, history: History) -> int | None:
        """Returns the earliest of the best steps. Step 0 doesn't count, since it is the base model."""
        costs = self.costs(history)
        return min((step for step in costs if step > 0), key=costs.__getitem__, default=None)

    def is_out_of_patience(self, history: History, patience: int | None) -> bool:
        """Returns whether `patience` validations have followed the best."""
        best = self.best_step(history)
        return bool(patience and best and sum(step > best for step in self.costs(history)) >= patience)

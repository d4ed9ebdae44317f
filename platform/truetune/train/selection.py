"""Which step is the best, and when to stop early. Both follow from the validation history alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from truetune.job.schema import Job

History = Sequence[dict[str, float]]
Better = Literal["higher", "lower"]
Directions = Mapping[str, Better | None]  # of the user's own metrics; None where the user has stated none
LOWER = ("perplexity", "unstopped", "cut_off", "rejected_reward", "invented_tools", "invalid_arguments")  # and losses
NEITHER = ("entropy", "answer_length", "logprob_gap", "top_k_mass", "teacher_loss")


def better(metric: str, own: Directions) -> Better | None:
    """Returns which way a metric, with or without its val_, is better; or None if that isn't known."""
    name = metric.removeprefix("val_")
    if name in own:
        return own[name]
    if name in NEITHER:
        return None
    is_loss = name == "loss" or name.startswith("loss_") or (name.endswith("_loss") and "/" not in name)
    return "lower" if is_loss or name in LOWER else "higher"


def has_rewards(figures: Mapping[str, float]) -> bool:
    """Returns whether the figures are GRPO's. A user's metric may be named `reward`, but can't have a slash."""
    return any("rewards/" in name for name in figures)


def named(figures: Mapping[str, float], of_rewards: bool = False) -> dict[str, float]:
    """Returns the loop's figures under the names that people see.

    The loop's accuracy is of tokens, and under GRPO what it calls a validation loss is minus the reward.
    """
    shown, of_rewards = {}, of_rewards or has_rewards(figures)
    for name, value in figures.items():
        if of_rewards and name.startswith("val_loss"):
            shown[name.replace("val_loss", "val_reward", 1)] = 0 - value
        else:
            shown[name.replace("accuracy", "token_accuracy") if name in ("accuracy", "val_accuracy") else name] = value
    return shown


@dataclass(frozen=True)
class Criterion:
    """The figure that chooses a run's best step, and a sweep's best trial."""

    metric: str = "val_loss"  # as people see it
    better: Better | None = "lower"

    @staticmethod
    def of(job: "Job") -> "Criterion":
        [metric] = named({job.train.best_by: 0}, of_rewards=bool(job.grpo))
        return Criterion(metric, better(metric, job.eval.directions if job.eval else {}))

    def cost(self, value: float) -> float:
        """Returns the metric's value, negated if need be so that lower is better."""
        return value if self.better == "lower" else -value

    def costs(self, history: History) -> dict[int, float]:
        """Returns the cost of each step that has the metric."""
        points = map(named, history)
        return {int(point["step"]): self.cost(point[self.metric]) for point in points if self.metric in point}

    def best_step(self, history: History) -> int | None:
        """Returns the earliest of the best steps. Step 0 doesn't count, since it is the base model."""
        by_step = self.costs(history)
        return min(filter(None, by_step), key=by_step.__getitem__, default=None)

    def is_out_of_patience(self, history: History, patience: int | None) -> bool:
        """Returns whether `patience` validations have followed the best."""
        best = self.best_step(history)
        return bool(patience and best and sum(step > best for step in self.costs(history)) >= patience)

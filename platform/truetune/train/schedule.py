"""The learning rate of each step."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from truetune.job.schema import Train


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, and then `train.lr_scheduler`. Under `wsd`, only the decay follows from the run's length."""

    train: "Train"
    total_steps: int
    epoch_steps: tuple[int, int]  # the numbers of steps in the first epoch and in the last, each taken whole

    @cached_property
    def warmup_steps(self) -> int:
        train, is_wsd = self.train, self.train.lr_scheduler == "wsd"
        span = self.epoch_steps[0] if is_wsd else self.total_steps
        if train.warmup_ratio is None:
            return min(train.warmup_steps, _fifth(span))
        steps = math.ceil(round(train.warmup_ratio * span, 6))  # in floats, 0.07 * 100 is just over 7
        return min(steps, _fifth(span)) if is_wsd else steps

    @cached_property
    def decay_start(self) -> int | None:
        """Under `wsd`, the last step before the decay. A longer run has the same steps up to there."""
        if self.train.lr_scheduler != "wsd":
            return None
        return max(0, self.total_steps - (self.train.decay_steps or _fifth(min(self.total_steps, self.epoch_steps[1]))))

    def rate(self, step: int) -> float:
        """Returns the learning rate of `step`, which counts from 1."""
        peak, warmup, start = self.train.learning_rate, self.warmup_steps, self.decay_start
        rising = peak * step / warmup if step <= warmup else peak
        if start is not None:
            return min(rising, self._falling(step, start)) if step > start else rising
        return rising if step <= warmup or self.train.lr_scheduler == "constant" else self._falling(step, warmup + 1)

    def _falling(self, step: int, top: int) -> float:
        """Returns the rate of a decay from the full rate at the step `top` to the floor just after the run."""
        train = self.train
        progress = min(1, (step - top) / max(1, self.total_steps + 1 - top))  # a user's DataLoader may outrun the run
        left = (1 + math.cos(math.pi * progress)) / 2 if train.lr_scheduler == "cosine" else 1 - progress
        floor = train.learning_rate * train.lr_min_factor
        return floor + (train.learning_rate - floor) * left

    def warnings(self) -> list[str]:
        if self.decay_start is None:
            return (
                ["train.decay_steps is not used: it belongs to train.lr_scheduler: wsd."]
                if self.train.decay_steps
                else []
            )
        if self.warmup_steps <= max(1, self.decay_start):
            return []
        return [
            f"The rate never reaches train.learning_rate: the warm-up takes {self.warmup_steps} steps, and the decay "
            f"begins after step {self.decay_start}. Lower train.warmup_steps or train.decay_steps."
        ]


def _fifth(steps: int) -> int:
    return max(1, steps // 5)

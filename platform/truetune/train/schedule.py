"""The learning rate of each step."""

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from truetune.job.schema import Train


def warmup_steps(train: "Train", total_steps: int) -> int:
    """Returns the number of warm-up steps. `train.warmup_steps` is capped at a fifth of the run."""
    if train.warmup_ratio is not None:
        return math.ceil(round(train.warmup_ratio * total_steps, 6))  # in floats, 0.07 * 100 is just over 7
    return min(train.warmup_steps, max(1, total_steps // 5))


def learning_rate(train: "Train", step: int, total_steps: int) -> float:
    """Returns the learning rate of `step`, which counts from 1: a linear warm-up, and then `train.lr_scheduler`."""
    done = step - 1
    warmup = warmup_steps(train, total_steps)
    if done < warmup:
        return train.learning_rate * step / warmup
    if train.lr_scheduler == "constant":
        return train.learning_rate
    progress = min(1, (done - warmup) / max(1, total_steps - warmup))  # a user's DataLoader may outrun total_steps
    left = 1 - progress if train.lr_scheduler == "linear" else (1 + math.cos(math.pi * progress)) / 2
    floor = train.learning_rate * train.lr_min_factor
    return floor + (train.learning_rate - floor) * left

"""Decides which logged rewards are points on a worker's reward curve."""

from dataclasses import dataclass
from typing import Any

from truetune.signals.parsing.shapes import Shape

Data = dict[str, Any]


@dataclass(slots=True)
class RewardCurve:
    last: Data | None = None  # the last point
    _shape: Shape | None = None
    _is_placed: bool = False  # whether any reward came with a step, an epoch or a loss

    def admits(self, shape: Shape, data: Data) -> bool:
        """Returns whether the reward is a step's. One that a reward function printed becomes `sample_reward`."""
        if shape.is_closing and shape.is_qualified and self.last:
            data["train_reward"] = data.pop("reward")  # beside the closing mean of the loss
            return False
        self._is_placed |= shape.places_reward
        if shape.places_reward or (shape.averages_reward and not self._is_placed):
            return True
        data["sample_reward"] = data.pop("reward")
        return False

    def step_after(self, carried: int | None) -> int:
        """Returns the step of a reward that names none: the one that the log is at, unless that has its reward."""
        used = self.last["step"] if self.last else -1
        return carried if carried is not None and carried > used else max(used, 0) + 1

    def add(self, shape: Shape, data: Data) -> None:
        """Takes the reward as a point, or drops it if it is the last one again, perhaps rounded differently."""
        last = self.last
        if last and last["step"] == data["step"]:
            one, other = data["reward"], last["reward"]
            if one == other or (shape is not self._shape and are_same_rounded(one, other)):
                last["reward"] = max(other, data.pop("reward"), key=lambda value: len(repr(value)))
                return
        self.last, self._shape = data, shape


def are_same_rounded(one: float, other: float) -> bool:
    """Returns whether two figures agree to the shorter one's last decimal, of which it must have at least two."""
    digits = min(len(repr(value).partition(".")[2]) for value in (one, other))
    return digits > 1 and abs(one - other) <= 0.6 * 10.0**-digits

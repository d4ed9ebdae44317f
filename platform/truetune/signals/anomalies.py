"""Detects loss spikes, exploding and vanished gradients, and metrics that are NaN or infinite."""

import math
from dataclasses import dataclass, field
from typing import Any

MIN_POINTS = 5  # points before any is judged against the others
WINDOW = 20  # points that the running mean mostly reflects
HUGE_GRADIENT = 1e4
STILL_STEPS = 3
UNBOUNDED = ("best", "min", "max", "limit", "clip")  # such a value often starts out as infinity


@dataclass(slots=True)
class _RunningStats:
    count: int = 0
    mean: float = 0.0
    variance: float = 0.0

    def add(self, value: float) -> None:
        count = self.count = self.count + 1
        share, gap = 1 / (count if count < WINDOW else WINDOW), value - self.mean
        self.mean += share * gap
        self.variance = (1 - share) * (self.variance + share * gap * gap)


@dataclass(slots=True)
class AnomalyDetector:
    """Judges each step of one loss curve against the steps before it."""

    losses: _RunningStats = field(default_factory=_RunningStats)
    norms: _RunningStats = field(default_factory=_RunningStats)
    nans: float = 0  # the most that the log's own counter has shown
    still: int = 0  # the latest steps that had a loss and no gradient
    has_rewards: bool = False

    def check(self, data: dict[str, Any]) -> dict[str, Any] | None:
        """Records a step's metrics, and returns an anomaly's data if the loss or the gradient norm jumped."""
        found = None
        norm, loss = data.get("grad_norm"), data.get("loss")
        self.has_rewards |= "reward" in data  # a step that reuses the last one's samples logs none
        if self.has_rewards:  # a policy gradient's loss says nothing, and a step of flat groups has no gradient
            norm, loss = norm or None, None
        if isinstance(norm, (int, float)) and abs(norm) < 1e100:
            usual = self.norms
            if (usual.count >= MIN_POINTS and norm > 10 * usual.mean > 0) or norm > HUGE_GRADIENT > 10 * usual.mean:
                found = _anomaly("exploding_gradient", "grad_norm", norm, usual)
            self.still = self.still + 1 if norm == 0 and isinstance(loss, (int, float)) and loss > 1 else 0
            if self.still == STILL_STEPS:
                message = f"grad_norm has been 0 for {STILL_STEPS} steps, at a loss of {loss:.4g}. The model is dead."
                found = {"anomaly": "no_gradient", "metric": "grad_norm", "value": 0, "message": message}
            usual.add(norm)
        if isinstance(loss, (int, float)) and abs(loss) < 1e100:
            usual = self.losses
            rise = loss - usual.mean
            is_large = rise > 0.1 and rise > 0.5 * usual.mean > 0
            if is_large and usual.count >= MIN_POINTS and rise * rise > 36 * usual.variance:  # six standard deviations
                found = _anomaly("loss_spike", "loss", loss, usual)
            usual.add(loss)
        return found


def not_finite(data: dict[str, Any]) -> dict[str, Any] | None:
    """Returns an anomaly's data for the first metric that is NaN or infinite, if there is one."""
    for name, value in data.items():
        if type(value) is float and not math.isfinite(value) and not any(word in name.lower() for word in UNBOUNDED):
            return {"anomaly": "not_finite", "metric": name, "value": value, "message": f"{name} is {value}."}
    return None


def _anomaly(kind: str, name: str, value: float, usual: _RunningStats) -> dict[str, Any]:
    before = f", after about {usual.mean:.4g}" if usual.count else ""
    return {"anomaly": kind, "metric": name, "value": value, "message": f"{name} jumped to {value:.4g}{before}."}

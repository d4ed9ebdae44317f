"""The one shape that every signal takes."""

import json
import math
from dataclasses import dataclass
from typing import Any

# The events whose numbers are metrics.
METRIC_EVENTS = ("training_step", "validation", "training")
NO_METRICS = frozenset(
    ["step", "total_steps", "total_epochs", "progress_pct", "completed", "pid", "PID", "rank", "RANK"]
)
_encode = json.JSONEncoder(allow_nan=False, check_circular=False).encode


@dataclass(slots=True)
class Event:
    timestamp: float  # Unix seconds
    component: str
    event_type: str
    data: dict[str, Any]

    def to_json(self) -> str:
        """JSON has no NaN or infinity, so they are written as text."""
        fields = {
            "timestamp": self.timestamp,
            "component": self.component,
            "event_type": self.event_type,
            "data": self.data,
        }
        try:
            return _encode(fields)
        except ValueError:
            return _encode(_finite(fields))

    @property
    def metrics(self) -> dict[str, float]:
        """The numbers to plot against `data["step"]`."""
        if self.event_type not in METRIC_EVENTS or type(step := self.data.get("step")) is not int or abs(step) >= 2**63:
            return {}
        return {name: value for name, value in self.data.items() if name not in NO_METRICS and is_finite(value)}


def is_finite(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e308


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value

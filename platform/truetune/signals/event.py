"""The one shape that every signal takes."""

import json
from dataclasses import dataclass
from typing import Any

# The events whose numbers are metrics.
METRIC_EVENTS = ("training_step", "validation", "training")


@dataclass(frozen=True)
class Event:
    timestamp: float  # Unix seconds
    component: str
    event_type: str
    data: dict[str, Any]

    def to_json(self) -> str:
        return json.dumps(vars(self), allow_nan=False)

    @property
    def metrics(self) -> dict[str, float]:
        """The numbers to plot against `data["step"]`."""
        if self.event_type not in METRIC_EVENTS or type(self.data.get("step")) is not int:
            return {}
        return {name: value for name, value in self.data.items() if name != "step" and type(value) in (int, float)}

"""The event: the record that every log line or logged value is turned into."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

# Event types whose numbers aren't metrics. Those of training_step, validation, test, training and a log's own are.
NON_METRIC_TYPES = frozenset(
    "progress checkpoint config init inference warning error anomaly state_change "
    "list_signal tensor_signal protobuf_signal".split()
)
NON_METRIC_KEYS = frozenset(
    ["step", "total_steps", "total_epochs", "progress_pct", "completed", "pid", "PID", "rank", "RANK", "_step"]
)
TRAIN_SAMPLE = "train_sample"  # takes the place of `validation` and of `val` in a run that has no val manifest
COMPARED_RUN = "compared_run"  # the key of an event's run, in a table that holds several


@dataclass(slots=True)
class Event:
    timestamp: float  # Unix seconds
    component: str
    event_type: str
    data: dict[str, Any]

    def to_json(self) -> str:
        """Returns one line of JSON. NaN and infinity, which JSON lacks, are written as strings."""
        fields = {
            "timestamp": self.timestamp,
            "component": self.component,
            "event_type": self.event_type,
            "data": self.data,
        }
        try:
            return to_json(fields, inf_nan_mode="strings", ensure_ascii=True).decode()
        except ValueError:  # half a character, which is no UTF-8
            return json.dumps(json.loads(json.dumps(fields), parse_constant=str))

    @property
    def has_metrics(self) -> bool:
        step = self.data.get("step")
        return self.event_type not in NON_METRIC_TYPES and type(step) is int and abs(step) < 2**63

    @property
    def prefix(self) -> str:
        """Returns what keeps its metrics' names apart from those of the other runs in its table, if there are any."""
        return f"{self.data[COMPARED_RUN]}/" if COMPARED_RUN in self.data else ""

    @property
    def metrics(self) -> dict[str, float]:
        """Returns the finite numbers to plot against `data["step"]`."""
        if not self.has_metrics:
            return {}
        return {name: value for name, value in self.data.items() if name not in NON_METRIC_KEYS and is_finite(value)}


def is_finite(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e308

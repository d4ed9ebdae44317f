"""Events' numbers as an MLflow run's metrics, with one point for each metric and step."""

import re
from collections.abc import Iterable
from typing import Any

from truetune.signals.event import Event

MAX_METRICS = 200


class Curves:
    def __init__(self, client: Any, run: Any) -> None:
        self._client, self._id = client, run.info.run_id
        self._names = dict[str, str]()
        self._sent = {
            name: {point.step: point.value for point in client.get_metric_history(self._id, name)}
            for name in run.data.metrics
        }

    def send(self, events: Iterable[Event]) -> None:
        """The first that was logged wins, with its own timestamp. After an error, start with a new `Curves`."""
        from mlflow.entities import Metric

        points = []
        for name, step, value, event in self._points(events):
            if step not in (sent := self._sent.setdefault(name, {})):
                sent[step] = value
                points.append(Metric(name, value, min(max(round(event.timestamp * 1000), 0), 2**53), step))
        if points:
            self._client.log_batch(self._id, metrics=points, synchronous=True)

    def agree_with(self, events: Iterable[Event]) -> bool:
        """Whether the events could be those that the run's points came from."""
        firsts: dict[tuple[str, int], float] = {}
        for name, step, value, _ in self._points(events):
            firsts.setdefault((name, step), value)
        return all(self._sent.get(name, {}).get(step, value) == value for (name, step), value in firsts.items())

    def _points(self, events: Iterable[Event]) -> Iterable[tuple[str, int, float, Event]]:
        for event in events:
            for name, value in event.metrics.items():
                if name not in self._names and len(self._names) < MAX_METRICS:
                    # MLflow takes a name for a path.
                    parts = (re.sub(r"[^\w.\- ]", "_", part).strip(". ") for part in name[:200].split("/"))
                    self._names[name] = "/".join(filter(None, parts)) or "_"
                if name in self._names:
                    yield self._names[name], event.data["step"], float(value), event

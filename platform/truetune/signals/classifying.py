"""Gives a parsed line's event its type, and adds the anomalies that its numbers show."""

from typing import Any

from truetune.signals.anomalies import not_finite
from truetune.signals.curve import Curve
from truetune.signals.event import NON_METRIC_TYPES, Event
from truetune.signals.parsing.shapes import Shape

COMPONENTS = {"training_step": "trainer", "validation": "evaluator", "test": "evaluator"}


def classified(shape: Shape, event: Event, curve: Curve, is_finite: bool) -> list[Event]:
    """Returns the event, classified, and any anomalies. `is_finite` says all its numbers are known to be finite."""
    data = event.data
    if shape.anomaly == "out_of_memory":
        data.pop("loss", None)
        return [Event(event.timestamp, "device", "anomaly", data | {"anomaly": shape.anomaly})]
    if "mfu" in data and data["mfu"] < 0:  # as some write before they know it
        del data["mfu"]
    kind = event.event_type = curve.classify(shape, event)
    event.component = COMPONENTS.get(kind, event.component)
    events = _with_anomalies(event, curve, is_finite)
    if shape.anomaly and kind not in COMPONENTS:
        events[0].event_type, events[0].data["anomaly"] = "anomaly", shape.anomaly
    name = shape.nan_counter
    if name and data.get(name, 0) > curve.detector.nans:
        count = curve.detector.nans = data[name]
        found = {"anomaly": "not_finite", "metric": name, "value": count, "message": f"{name} is {count}."}
        events.append(_anomaly_event(event, found))
    return events


def _with_anomalies(event: Event, curve: Curve, is_finite: bool) -> list[Event]:
    """Returns the event and its anomaly, if any; only the anomaly if the loss or every metric isn't finite."""
    data = event.data
    if event.event_type in ("config", "progress", "anomaly"):
        return [event]
    found = None if is_finite else not_finite(data)
    found = found or (None if event.event_type in NON_METRIC_TYPES else curve.detector.check(data))
    if not found:
        return [event]
    metric = found["metric"]
    if found["anomaly"] == "not_finite" and (
        metric in ("loss", "val_loss", "test_loss") or event.metrics.keys() <= {"epoch"}
    ):
        return [Event(event.timestamp, "loss" if "loss" in metric else event.component, "anomaly", data | found)]
    return [event, _anomaly_event(event, found)]


def as_stated(event: Event, curve: Curve) -> list[Event]:
    """Returns an event that states its own type as it is, followed by any anomaly."""
    if not event.has_metrics:
        return [event]
    found = not_finite(event.data) or curve.detector.check(event.data)
    return [event, _anomaly_event(event, found)] if found and "raw_message" not in event.data else [event]


def _anomaly_event(event: Event, anomaly: dict[str, Any]) -> Event:
    context = {name: event.data[name] for name in ("step", "epoch", "raw_message") if name in event.data}
    return Event(event.timestamp, "optimizer" if "grad" in anomaly["metric"] else "loss", "anomaly", context | anomaly)

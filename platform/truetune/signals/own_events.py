"""Reads back the lines that `Event.to_json` writes, as Truetune's workers do. Nothing about them is guessed."""

from dataclasses import replace
from typing import Any

from truetune.job.method import FINE_TUNING
from truetune.signals.event import Event, is_finite

_NOT_FINITE = ("NaN", "Infinity", "-Infinity")


def as_event(given: dict[str, Any]) -> Event | None:
    """Returns the event that the dict holds, if it has that form. An earlier release's gets today's names."""
    match given:
        case {"timestamp": at, "component": str(component), "event_type": str(kind), "data": dict(data)}:
            if len(given) != 4 or not is_finite(at):
                return None
        case _:
            return None
    event = Event(at, component, kind, data)
    if event.has_metrics:
        data.update({name: float(value) for name, value in data.items() if value in _NOT_FINITE})
        if _has_earlier_names(data):
            is_reward = any("rewards/" in name for name in data)  # those logs say in no other way that they are GRPO's
            event.data = replace(FINE_TUNING, headline="reward" if is_reward else "loss").shown(data)
    return event


def _has_earlier_names(data: dict[str, Any]) -> bool:
    """Returns whether a worker called token accuracy `accuracy`, and so also minus GRPO's reward `val_loss`."""
    is_step = "accuracy" in data and "supervised_tokens" in data
    is_validation = "val_accuracy" in data and "val_perplexity" in data and "val_loss" in data
    return (is_step or is_validation) and all(isinstance(value, int | float) for value in data.values())

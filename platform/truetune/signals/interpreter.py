"""Anything that a training process emits, into events."""

import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from truetune.signals import prefixes, topics, values
from truetune.signals.anomalies import not_finite
from truetune.signals.curve import Curve
from truetune.signals.event import METRIC_EVENTS, Event
from truetune.signals.mappings import SPECIAL, as_event, numbers_of, parse_mapping, table_row, take_special
from truetune.signals.names import words_of
from truetune.signals.shapes import NESTED, NUMBER, SLOT, Shape, shape_of_keys, shape_of_text, split_glued
from truetune.signals.tracebacks import OPENING, Traceback

MAX_SHAPES, MAX_WORKERS = 1024, 256
MAX_TEXT = 8192  # characters of a line that are searched for numbers, unless it is JSON
WEIGHT = ("state_change", "progress", "training", "validation", "training_step", "error", "anomaly")
K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Pattern:
    match_count: int
    confidence: float


class Interpreter:
    """Give one log's signals to one interpreter, in order: a step or an epoch carries over to later lines."""

    def __init__(self) -> None:
        self.signal_count = 0
        self._shapes: dict[Hashable, Shape] = {}
        self._curves: dict[str | None, Curve] = {}
        self._tracebacks: dict[str | None, Traceback] = {}
        self._clock: float | None = None  # the last time that the log itself gave

    @property
    def learned_patterns(self) -> dict[str, Pattern]:
        """By shape: a line with # for each number, or a mapping's keys."""
        return {
            key.replace(SLOT, "#") if isinstance(key, str) else repr(key): Pattern(shape.match_count, shape.confidence)
            for key, shape in self._shapes.items()
        }

    def interpret(self, signal: Any) -> Event:
        """Never raises. Where a signal holds several events, such as a point and a spike, gives the weightiest."""
        now = time.time()
        try:
            if isinstance(signal, str | bytes):
                text = values.text_of(signal)
                events = [event for line in prefixes.plain(text).split("\n") for event in self.read_line(line, now)]
                events = events or [Event(now, "system", "state_change", {})]
            else:
                self.signal_count += 1
                text, events = None, self._read_value(signal, now)
        except Exception:  # a value can do anything when it is looked at
            return Event(now, "system", "state_change", {"raw_message": values.text_of(signal)})
        event = max(
            reversed(events), key=lambda each: WEIGHT.index(each.event_type) if each.event_type in WEIGHT else 1.5
        )
        if event.event_type == "anomaly" and events[-2:-1] and events[-1] is event:
            event.data = events[-2].data | event.data
        if text is not None and "exception" not in event.data:
            event.data["raw_message"] = text
        return event

    def read_line(self, line: str, now: float, worker: str | None = None) -> list[Event]:
        """`line` has been through `prefixes.plain`. `now` stands in until the log gives a time."""
        if not line or line.isspace():
            self._curve(None).is_wiped |= len(line) > 8
            return []
        self.signal_count += 1
        text, level, logger = line, None, None
        if line[0] in prefixes.STARTS and (found := prefixes.PREFIX.match(line)) and found.end():
            if found["time"]:
                self._clock = prefixes.seconds_of(found, now)
            text, worker, level = line[found.end() :], found["actor"] or found["rank"] or worker, found["level"]
            logger = level and (
                found["piped"] or found["dashed"] or found["logger"] or found["coloned"] or found["boxed"]
            )
        now = self._clock or now
        if (self._tracebacks or text.endswith(OPENING)) and (
            events := self._trace(text, line, worker, now)
        ) is not None:
            return events
        events = self._read_text(text.strip(), worker, topics.LEVELS.get(level or ""), now)
        for event in events:
            if "raw_message" in event.data:
                event.data["raw_message"] = line.replace(NESTED, "").rstrip()
            if worker:
                event.data["worker"] = worker
            if logger and found and (found["piped"] or logger in topics.COMPONENTS):
                event.component = logger
        return events

    def unfinished(self) -> list[Event]:
        """At a log's end: tracebacks that it cut short."""
        cut = [each for each in self._tracebacks.values() if each.is_open and "exception" not in each.event.data]
        self._tracebacks.clear()
        for traceback in cut:
            traceback.close()
        return [traceback.event for traceback in cut]

    def _trace(self, text: str, line: str, worker: str | None, now: float) -> list[Event] | None:
        """None for a line that is no part of a traceback."""
        if traceback := self._tracebacks.get(worker):
            is_told = "exception" in traceback.event.data
            if not text.strip() or traceback.take(text):
                return [traceback.event] if not is_told and not traceback.is_open else []
            del self._tracebacks[worker]
        if not text.endswith(OPENING) or len(self._tracebacks) >= MAX_WORKERS:
            return None
        self._tracebacks[worker] = Traceback(Event(now, "system", "error", {"worker": worker} if worker else {}))
        return []

    def _read_text(self, text: str, worker: str | None, level: str | None, now: float) -> list[Event]:
        if text[:1] == "{" and (mapping := parse_mapping(text)) is not None:
            return self._read_mapping(mapping, worker, level, now, text)
        curve = self._curve(worker)
        if curve.header and (row := table_row(curve.header, text)):
            return self._read_mapping(row, worker, level, now, text)
        parts = NUMBER.split(text[:MAX_TEXT].replace(SLOT, " "))
        shape = self._shape(SLOT.join(parts[::2]), shape_of_text)
        if shape.is_glued and len(pieces := split_glued(text)) > 1:
            self.signal_count -= len(pieces)
            return [event for piece in pieces for event in self.read_line(piece, now, worker)]
        data = dict(shape.constants)
        for name, slot, scale in shape.fields:
            number = parts[2 * slot + 1]
            value = int(number) if number.isdigit() and len(number) < 300 else float(number.replace(",", ""))
            data[name] = value if scale == 1 else float(f"{value * scale:.12g}")
        curve.header = shape.header or curve.header
        data["raw_message"] = text
        return self._events(shape, data, curve, level or shape.kind, now)

    def _read_value(self, signal: Any, now: float) -> list[Event]:
        if isinstance(signal, Mapping):
            return self._read_mapping(values.plain_data(signal), None, None, now, None)
        if values.is_tensor(signal):
            return [Event(now, "system", "tensor_signal", values.describe_tensor(signal))]
        if isinstance(signal, list | tuple):
            return [Event(now, "system", "list_signal", values.describe_list(signal))]
        if values.is_protobuf(signal):
            return [
                Event(
                    now,
                    topics.component_of(words_of(type(signal).__name__)),
                    "protobuf_signal",
                    values.describe_protobuf(signal),
                )
            ]
        kind = "error" if isinstance(signal, BaseException) else "state_change"
        return [Event(now, "system", kind, {"raw_message": values.text_of(signal)})]

    def _read_mapping(
        self, given: dict[str, Any], worker: str | None, level: str | None, now: float, text: str | None
    ) -> list[Event]:
        curve = self._curve(worker)
        if len(given) == 4 and (event := as_event(given)):  # such as a line of our own logs
            return self._judged(event, curve)
        stated = {} if SPECIAL.isdisjoint(given) else take_special(given)
        numbers, rest, message = numbers_of(given)
        shape = self._shape((*numbers, message), lambda key: shape_of_keys(key[:-1], key[-1]))
        found = list(numbers.values())
        data: dict[str, Any] = {
            name: found[slot] if scale == 1 else found[slot] * scale for name, slot, scale in shape.fields
        }
        data = rest | data if text is None else rest | data | {"raw_message": text}
        kind = stated.get("event_type") or stated.get("level") or level or shape.kind
        events = self._events(shape, data, curve, kind, stated.get("timestamp", now))
        if "event_type" in stated and (events[0].event_type != "anomaly"):
            events[0].event_type = stated["event_type"]
        events[0].component = stated.get("component", events[0].component)
        return events

    def _events(self, shape: Shape, data: dict[str, Any], curve: Curve, kind: str, now: float) -> list[Event]:
        if shape.anomaly == "out_of_memory":
            data.pop("loss", None)
            return [Event(now, "device", "anomaly", data | {"anomaly": shape.anomaly})]
        if data.get("mfu", 0) < 0:  # as some write before they know it
            del data["mfu"]
        kind = curve.place(shape, data, kind)
        component = {"training_step": "trainer", "validation": "evaluator"}.get(kind, shape.component)
        events = self._judged(Event(now, component, kind, data), curve)
        if shape.anomaly and kind not in ("training_step", "validation"):
            events[0].event_type, data["anomaly"] = "anomaly", shape.anomaly
        if shape.nan_counter and (count := data.get(shape.nan_counter, 0)) > curve.watch.nans:
            curve.watch.nans = count
            found = {
                "anomaly": "not_finite",
                "metric": shape.nan_counter,
                "value": count,
                "message": f"{shape.nan_counter} is {count}.",
            }
            events.append(_beside(events[0], found))
        return events

    def _judged(self, event: Event, curve: Curve) -> list[Event]:
        """A point that is an anomaly is still a point, unless its loss is no number."""
        data = event.data
        if event.event_type in ("config", "progress", "anomaly"):
            return [event]
        found = not_finite(data) or (curve.watch.look(data) if event.event_type in METRIC_EVENTS else None)
        if not found:
            return [event]
        if found["anomaly"] == "not_finite" and (
            found["metric"] in ("loss", "val_loss") or not event.metrics.keys() - {"epoch"}
        ):
            return [
                Event(
                    event.timestamp, "loss" if "loss" in found["metric"] else event.component, "anomaly", data | found
                )
            ]
        return [event, _beside(event, found)]

    def _shape(self, key: K, work_out: Callable[[K], Shape]) -> Shape:
        if (shape := self._shapes.get(key)) is None:
            if len(self._shapes) >= MAX_SHAPES:
                common = sorted(self._shapes.items(), key=lambda each: -each[1].match_count)
                self._shapes = dict(common[: MAX_SHAPES // 2])
            shape = self._shapes[key] = work_out(key)
        shape.match_count += 1
        return shape

    def _curve(self, worker: str | None) -> Curve:
        if (curve := self._curves.get(worker)) is None:
            if len(self._curves) >= MAX_WORKERS:
                del self._curves[next(iter(self._curves))]
            curve = self._curves[worker] = Curve()
        return curve


def _beside(event: Event, anomaly: dict[str, Any]) -> Event:
    place = {name: event.data[name] for name in ("step", "epoch", "raw_message") if name in event.data}
    return Event(event.timestamp, "optimizer" if "grad" in anomaly["metric"] else "loss", "anomaly", place | anomaly)

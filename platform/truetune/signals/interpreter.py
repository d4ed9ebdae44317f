"""Turns signals (the log lines, dicts, tensors and other values that a training process emits) into events."""

import json
import math
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from truetune.signals.classifying import as_stated, classified
from truetune.signals.curve import Curve
from truetune.signals.event import COMPARED_RUN, Event
from truetune.signals.own_events import as_event
from truetune.signals.parsing import documents, logfmt, pairs, prefixes, topics, values
from truetune.signals.parsing.bars import NESTED, split_glued
from truetune.signals.parsing.mappings import SPECIAL, name_value, numbers_of, parse_mapping, take_special
from truetune.signals.parsing.names import MEASURES, split_of, words_of
from truetune.signals.parsing.phrases import NUMBER, SLOT
from truetune.signals.parsing.shapes import Shape, shape_of_mapping, shape_of_text
from truetune.signals.parsing.tables import Table, table_under
from truetune.signals.parsing.tracebacks import OPENING, Traceback

MAX_SHAPES, MAX_WORKERS = 1024, 256
MAX_TEXT = 8192  # characters of a line that are searched for numbers, unless it is JSON
PRIORITY = ("state_change", "progress", "training", "test", "validation", "training_step", "error", "anomaly")
BROKEN_HISTORY = "The history is cut short or isn't valid JSON, so none of it is read."
_TRAILING = f" \t{NESTED}"
K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Pattern:
    """How often a line format has been seen, and the confidence, from 0 to 1, in how it is read."""

    match_count: int
    confidence: float


class Interpreter:
    """Turns one log's signals into events. Give them in order: a step or an epoch carries over to later lines.

    `file_name` is the log's, which is all that names the metric in a TensorBoard export.
    """

    def __init__(self, file_name: str = "") -> None:
        self._file_name = file_name
        self._document: documents.LoggedDocument | None = None
        self._opened_at = 0.0  # when that began
        self.signal_count = 0
        self._shapes: dict[Hashable, Shape] = {}
        self._curves: dict[str | None, Curve] = {}
        self._tracebacks: dict[str | None, Traceback] = {}
        self._clock: float | None = None  # the last time that the log itself gave

    @property
    def learned_patterns(self) -> dict[str, Pattern]:
        """Returns the formats seen so far, keyed by the line with # for each number, or by a mapping's keys."""
        return {
            key.replace(SLOT, "#") if isinstance(key, str) else repr(key): Pattern(shape.match_count, shape.confidence)
            for key, shape in self._shapes.items()
        }

    def interpret(self, signal: Any) -> Event:
        """Returns the signal's event: the most important if it has several, as a loss spike does. Never raises."""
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
            reversed(events), key=lambda each: PRIORITY.index(each.event_type) if each.event_type in PRIORITY else 1.5
        )
        if event.event_type == "anomaly" and events[-2:-1] and events[-1] is event:
            event.data = events[-2].data | event.data
        if text is not None and "exception" not in event.data:
            event.data["raw_message"] = text
        return event

    def read_line(self, line: str, now: float, worker: str | None = None) -> list[Event]:
        """Returns the events of a line that `prefixes.plain` has cleaned. `now` is used until the log gives a time."""
        if not line or line.isspace():
            self._curve(None).bar_erased |= len(line) > 8
            return []
        self.signal_count += 1
        if self._document or (line[0] in "{[" and documents.opens_document(line.rstrip())):
            return self._read_document(line, now)
        return self._read_line(line, now, worker)

    def _read_line(self, line: str, now: float, worker: str | None) -> list[Event]:
        # A row comes first, since its first cell can look like a prefix.
        if (curve := self._curves.get(worker)) and curve.table and curve.table.is_bare:
            events = self._read_row(curve.table, line, line, worker, self._clock or now)
            if events is not None:
                return events
        text, level, logger = line, None, None
        if line[0] in prefixes.STARTS and (found := prefixes.PREFIX.match(line)) and found.end():
            if found["time"]:
                self._clock = prefixes.seconds_of(found, now)
            elif found["clock"]:
                self._clock = prefixes.glog_seconds(found, now)
            text, worker = line[found.end() :], found["actor"] or found["rank"] or worker
            level = found["glog"] or found["letter"] or found["level"]
            logger = level and (
                found["piped"] or found["dashed"] or found["logger"] or found["coloned"] or found["boxed"]
            )
        if text[:1] == "t" and (start := logfmt.OPENING.match(text)) and (at := prefixes.given_seconds(start[2])):
            self._clock, text, level = at, text[start.end() :], start[3].upper() if start[3] else level
        now = self._clock or now
        if self._tracebacks or text.endswith(OPENING):
            events = self._read_traceback(text, worker, now)
            if events is not None:
                return events
        events = self._read_text(text, line.rstrip(_TRAILING), worker, level and topics.LEVELS.get(level), now)
        if not (worker or logger):
            return events
        for event in events:
            if worker:
                event.data["worker"] = worker
            if logger and found and (found["piped"] or logger in topics.COMPONENTS):
                event.component = logger
        return events

    def unfinished(self) -> list[Event]:
        """Returns an event for each traceback or JSON value that the log cut short. Call it at the log's end."""
        events = self._end_document(self._clock or self._opened_at) if self._document else []
        cut = [each for each in self._tracebacks.values() if each.is_open and "exception" not in each.event.data]
        self._tracebacks.clear()
        for traceback in cut:
            traceback.close()
        return events + [traceback.event for traceback in cut]

    def _read_document(self, line: str, now: float) -> list[Event]:
        """Adds the line to the JSON value that spans lines, and returns its events once it ends."""
        if not self._document:
            self._document, self._opened_at = documents.LoggedDocument(), now
        if self._document.take(line):
            return self._end_document(now) if self._document.depth <= 0 else []
        return self._end_document(now) + self._read_line(line, now, None)

    def _end_document(self, now: float) -> list[Event]:
        assert self._document
        lines, self._document = self._document.lines, None
        text = "\n".join(lines)
        events = self._read_json(documents.parse_json(text), text, text, None, None, self._clock or now)
        return [event for line in lines for event in self._read_line(line, now, None)] if events is None else events

    def _read_json(
        self, value: Any, text: str, line: str, worker: str | None, level: str | None, now: float
    ) -> list[Event] | None:
        """Returns the events of the value that `text` was parsed to, or None if the text is to be read as prose."""
        if value is None:
            return _warnings([BROKEN_HISTORY], now) if documents.is_history(text) else None
        if type(value) is dict and "event_type" in value and (event := as_event(value)):
            return as_stated(event, self._curve(worker))
        if "[" in text and (history := documents.history_in(value, self._file_name)):
            records, doubts = history
            events = _warnings(doubts, now)
            for record in map(values.plain_data, self._curve(worker).unread(records)):
                events += self._read_mapping(record, worker, level, now, json.dumps(record))
            return events
        if not isinstance(value, dict):
            return None
        is_deep = len(text) > 200 and text.count("{") + text.count("[") > 8
        return self._read_mapping(values.plain_data(value) if is_deep else value, worker, level, now, line)

    def _read_row(self, table: Table, text: str, line: str, worker: str | None, now: float) -> list[Event] | None:
        """Returns the events of a row of the table, or None if the text is not one."""
        if (records := table.records(text)) is None:
            return None
        events, table.doubts = _warnings(table.doubts, now), []
        for run, record in records:
            own = self._read_mapping(record, run or worker, None, now, line[:MAX_TEXT], table.outranked)
            if run:
                for event in own:
                    event.data[COMPARED_RUN] = run
            events += own
        return events

    def _read_traceback(self, text: str, worker: str | None, now: float) -> list[Event] | None:
        """Adds the line to the worker's traceback and returns any finished event, or None if it is not part of one."""
        if traceback := self._tracebacks.get(worker):
            was_reported = "exception" in traceback.event.data
            if not text.strip() or traceback.take(text):
                return [traceback.event] if not was_reported and not traceback.is_open else []
            del self._tracebacks[worker]
        if not text.endswith(OPENING) or len(self._tracebacks) >= MAX_WORKERS:
            return None
        self._tracebacks[worker] = Traceback(Event(now, "system", "error", {"worker": worker} if worker else {}))
        return []

    def _read_text(self, whole: str, line: str, worker: str | None, level: str | None, now: float) -> list[Event]:
        text, events = whole.strip(), None
        curve = self._curves.get(worker) or self._curve(worker)
        if text[:1] == "{":
            events = self._read_json(parse_mapping(text), text, line, worker, level, now)
        elif text[:1] == "[" and documents.START.match(text):
            events = self._read_json(documents.parse_json(text), text, line, worker, level, now)
        elif text[:5] == "step:" and pairs.OPENING.match(text) and (record := pairs.parse_pairs(text)):
            events = self._read_mapping(record, worker, level, now, line)
        elif curve.table:
            events = self._read_row(curve.table, whole, line, worker, now)
        if events is not None:
            return events
        parts = NUMBER.split(text[:MAX_TEXT].replace(SLOT, " "))
        shape = self._shape(SLOT.join(parts[::2]), shape_of_text)
        if shape.is_logfmt:
            return self._read_mapping(logfmt.parse_logfmt(text), worker, level, now, line)
        if shape.is_header:
            curve.table = table_under(whole, self._file_name)
            curve.table.is_bare = whole.startswith(line)
            if not shape.level:
                return [Event(now, shape.component, "state_change", {"raw_message": line})]
        if shape.is_glued and len(pieces := split_glued(text)) > 1:
            self.signal_count -= len(pieces)
            return [event for piece in pieces for event in self.read_line(piece, now, worker)]
        data, is_finite = _fill(shape, parts)
        if curve.heading or shape.heading:
            curve.apply_heading(shape, data, is_indented=whole[:1].isspace())
        data["raw_message"] = line
        return classified(shape, Event(now, shape.component, _kind(shape, level), data), curve, is_finite)

    def _read_value(self, signal: Any, now: float) -> list[Event]:
        if isinstance(signal, Mapping):
            return self._read_mapping(values.plain_data(signal), None, None, now, None)
        if values.is_tensor(signal):
            return [Event(now, "system", "tensor_signal", values.describe_tensor(signal))]
        if isinstance(signal, list | tuple):
            return [Event(now, "system", "list_signal", values.describe_list(signal))]
        if values.is_protobuf(signal):
            component = topics.component_of(words_of(type(signal).__name__))
            return [Event(now, component, "protobuf_signal", values.describe_protobuf(signal))]
        kind = "error" if isinstance(signal, BaseException) else "state_change"
        return [Event(now, "system", kind, {"raw_message": values.text_of(signal)})]

    def _read_mapping(
        self,
        given: dict[str, Any],
        worker: str | None,
        level: str | None,
        now: float,
        text: str | None,
        outranked: frozenset[str] | None = None,
    ) -> list[Event]:
        curve = self._curves.get(worker) or self._curve(worker)
        if len(given) == 4 and (event := as_event(given)):
            return as_stated(event, curve)
        if "value" in given:
            name_value(given)
        stated = {} if SPECIAL.isdisjoint(given) else take_special(given, text is not None)
        numbers, rest, message = numbers_of(given)
        if "event_type" in stated and split_of(words_of(stated["event_type"][:40])):
            message += " " + stated["event_type"][:40]
        signature: tuple[Any, ...] = (*numbers, message, outranked) if outranked else (*numbers, message)
        shape = self._shape(signature, shape_of_mapping)
        found = list(numbers.values())
        for name, slot, scale in shape.fields:
            rest[name] = found[slot] if scale == 1 else _scaled(found[slot], scale)
        is_finite = math.isfinite(sum(found))
        if message and MEASURES.isdisjoint(rest) and isinstance(prose := rest.get("msg") or rest.get("message"), str):
            parts = NUMBER.split(prose[:MAX_TEXT].replace(SLOT, " "))
            inner = self._shape(SLOT.join(parts[::2]), shape_of_text)
            if any(name in MEASURES for name, _, _ in inner.fields) or not MEASURES.isdisjoint(inner.constants):
                shape, rest, is_finite = inner, _fill(inner, parts)[0] | rest, False
        if text is not None:
            rest["raw_message"] = text
            if stated and stated.get("timestamp", 0) > 1e8:
                self._clock = stated["timestamp"]
        kind = stated.get("event_type") or _kind(shape, stated.get("level") or level)
        event = Event(stated.get("timestamp", now), shape.component, kind, rest)
        events = classified(shape, event, curve, is_finite)
        if stated:
            event.event_type = stated.get("event_type", event.event_type)
            events[0].component = stated.get("component", events[0].component)
        return events

    def _shape(self, key: K, parse: Callable[[K], Shape]) -> Shape:
        """Returns the cached shape for `key`, parsing it on first sight. A full cache drops its rarer half."""
        if (shape := self._shapes.get(key)) is None:
            if len(self._shapes) >= MAX_SHAPES:
                common = sorted(self._shapes.items(), key=lambda each: -each[1].match_count)
                self._shapes = dict(common[: MAX_SHAPES // 2])
            shape = self._shapes[key] = parse(key)
        shape.match_count += 1
        return shape

    def _curve(self, worker: str | None) -> Curve:
        if worker not in self._curves:
            if len(self._curves) >= MAX_WORKERS:
                del self._curves[next(iter(self._curves))]
            self._curves[worker] = Curve()
        return self._curves[worker]


def _fill(shape: Shape, parts: list[str]) -> tuple[dict[str, Any], bool]:
    """Returns the data of a line that NUMBER has split into `parts`, and whether it is known to be all finite."""
    data, total = shape.constants.copy(), 0.0
    for name, slot, scale in shape.fields:
        number = parts[2 * slot + 1]
        if number.isdigit() and len(number) < 300:
            value: float = int(number)
        else:
            value = float(number.replace(",", "") if "," in number else number)
        data[name] = value if scale == 1 else _scaled(value, scale)
        total += value
    return data, not shape.constants and math.isfinite(total)


def _scaled(value: float, scale: float) -> float:
    return value / (1 / scale) if scale < 1 else value * scale  # 80.5 * 0.01 isn't 0.805


def _kind(shape: Shape, level: str | None) -> str:
    """Returns a line's event type. The level in its prefix or its field wins over what its message says."""
    level = level or shape.level
    return level if level and level != topics.INFO and not shape.is_harmless else shape.kind


def _warnings(doubts: list[str], now: float) -> list[Event]:
    return [Event(now, "system", "warning", {"message": doubt}) for doubt in doubts]

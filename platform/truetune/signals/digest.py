"""Summarises a log's events in bounded memory: counts by type, loss and reward curves, latest metrics and problems."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from truetune.signals.event import COMPARED_RUN, TRAIN_SAMPLE, Event, is_finite

PROBLEM_TYPES = ("warning", "error", "anomaly")
MAX_POINTS, MAX_PROBLEMS, MAX_NAMES = 512, 200, 200
LOSSES = ("loss", "val_loss", f"{TRAIN_SAMPLE}_loss", "test_loss")
REWARDS = ("reward", "val_reward", f"{TRAIN_SAMPLE}_reward", "test_reward")
CURVES = (*REWARDS, *LOSSES)
OF_A_SOURCE = "val_reward/"  # in a validation of several data sources

Point = tuple[int, float]


@dataclass
class Series:
    count: int = 0
    last: Point = (0, 0)
    least: Point | None = None
    greatest: Point | None = None
    points: list[Point] = field(default_factory=list)  # evenly thinned
    returns: int = 0  # the times that a point was at an earlier step, or gave the last step another value
    _every: int = 1

    def add(self, point: Point) -> None:
        if self.count % self._every == 0:
            self.points.append(point)
            if len(self.points) > MAX_POINTS:
                self.points, self._every = self.points[::2], 2 * self._every
        if self.count and point[0] <= self.last[0] and point != self.last:
            self.returns += 1
        self.count, self.last = self.count + 1, point
        if self.least is None or point[1] < self.least[1]:
            self.least = point
        if self.greatest is None or point[1] > self.greatest[1]:
            self.greatest = point


@dataclass
class Problem:
    kind: str
    step: int | None
    message: str
    count: int = 0


@dataclass
class Digest:
    is_one_run: bool = False  # of ours, whose resume only repeats steps: a curve then has each once
    kinds: Counter[str] = field(default_factory=Counter)
    # By the figure's name. Those of a table with several runs follow, as "run/loss".
    curves: dict[str, Series] = field(default_factory=lambda: {name: Series() for name in CURVES})
    _latest: dict[str, Any] = field(default_factory=dict)
    _problems: dict[tuple[str, str], Problem] = field(default_factory=dict)

    @property
    def latest(self) -> dict[str, float]:
        """Returns each metric's last value."""
        return Event(0, "", "training", self._latest).metrics

    @property
    def problems(self) -> list[Problem]:
        """Returns each distinct problem once, with warnings last."""
        return sorted(self._problems.values(), key=lambda each: each.kind == "warning")

    def add(self, event: Event) -> None:
        self.kinds[event.event_type] += 1
        if event.has_metrics:
            data = event.data
            if self.is_one_run and "raw_message" in data:  # what a library printed in a worker
                return
            names: Sequence[str] = CURVES
            if event.event_type != "training_step" or "reward" in data:
                names = [*names, *(name for name in data if name.startswith(OF_A_SOURCE))]
            if COMPARED_RUN in data:
                prefix = event.prefix
                names = [prefix + name for name in names]
                data = {prefix + name: value for name, value in event.metrics.items()} | {"step": data["step"]}
            if len(self._latest) < MAX_NAMES:
                self._latest.update(data)
            else:
                self._latest.update((name, data[name]) for name in data if name in self._latest)
            for name in names:
                if name in data and is_finite(data[name]):
                    if series := self.curves.get(name):
                        if not (self.is_one_run and series.count and data["step"] <= series.last[0]):
                            series.add((data["step"], data[name]))
                    elif len(self.curves) < MAX_NAMES:
                        self.curves.setdefault(name, Series()).add((data["step"], data[name]))
        elif event.event_type in PROBLEM_TYPES:
            message = str(event.data.get("message") or event.data.get("raw_message") or event.data)[:1000]
            room = MAX_PROBLEMS // (2 if event.event_type == "warning" else 1)  # warnings can't crowd the rest out
            key = event.event_type, message
            if key in self._problems or len(self._problems) < room:
                step = event.data.get("step")
                self._problems.setdefault(key, Problem(key[0], step if is_finite(step) else None, message)).count += 1


def is_reward(curve: str) -> bool:
    """Returns whether a curve of a digest is of rewards, and not of losses."""
    return OF_A_SOURCE in curve or curve.endswith("reward")

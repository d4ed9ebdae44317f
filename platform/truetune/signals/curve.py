"""Decides which logged losses are points on a worker's loss curve, and at which step, from the lines before them."""

import math
from dataclasses import dataclass, field
from typing import Any

from truetune.signals.anomalies import AnomalyDetector
from truetune.signals.buffering import Buffering
from truetune.signals.event import Event
from truetune.signals.parsing.mappings import numbers_of
from truetune.signals.parsing.names import HELD_OUT_METRICS
from truetune.signals.parsing.shapes import Shape
from truetune.signals.parsing.tables import Table
from truetune.signals.redraws import Redraws
from truetune.signals.reward_curve import RewardCurve, are_same_rounded

Data = dict[str, Any]
NO_MEASUREMENTS = ("config", "checkpoint")


@dataclass(slots=True)
class Curve:
    """What one worker has logged so far: its step, its epoch, its last loss and its last progress bar."""

    detector: AnomalyDetector = field(default_factory=AnomalyDetector)
    table: Table | None = None  # whose rows may follow
    heading: str = ""  # the split whose figures may follow, indented
    bar_erased: bool = False  # whether a bar was just erased, to print above it
    _epoch: float | None = None
    _step: int | None = None  # the latest that any line gave
    _from_bar: bool = False
    # A counter that starts again in each epoch:
    _counted_in: float | None = None
    _peak: int = 0
    _total: int = 0
    _offset: int = 0
    # The last point:
    _point: Data | None = None
    _point_label: str = ""
    _point_shape: Shape | None = None
    _had_step: bool = False
    _val_step: int = -1
    _validation: Data | None = None  # the last one's step and figures
    _test_step: int = -1
    _stepless: list[Data] = field(default_factory=list)  # the last point and validation, if they named no step
    _set_aside: Event | None = None  # since that point, a loss that was taken for a mean or an estimate
    _set_aside_label: str = ""
    _buffering: Buffering = field(default_factory=Buffering)
    _redraws: Redraws = field(default_factory=Redraws)
    _rewards: RewardCurve = field(default_factory=RewardCurve)

    def classify(self, shape: Shape, event: Event) -> str:
        """Returns the event's type. Fills in its step and epoch, and keeps `loss` only if it is a curve point."""
        data, kind = event.data, event.event_type
        if kind in NO_MEASUREMENTS and not shape.is_bar:
            for name in ("loss", "val_loss", "test_loss"):
                if name in data:
                    data[f"{kind}_{name}"] = data.pop(name)
            return kind
        has_step, has_epoch = "step" in data, "epoch" in data
        if has_epoch:
            self._epoch = data["epoch"]
        if shape.is_bar:
            self._redraws.read_bar(shape, data, self._epoch)
            has_step = shape.counts_steps
        else:
            self._redraws.end_bar()
            if "val_loss" in data and "loss" in data and has_step and not shape.is_record:
                self._redraws.read_step(data, is_point="epoch" in data or shape.loss_label == self._point_label)
        has_reward = "reward" in data and self._rewards.admits(shape, data)
        held_out = ""
        if not HELD_OUT_METRICS.isdisjoint(data):
            held_out = (
                "validation" if any(name.startswith("val_") for name in HELD_OUT_METRICS & data.keys()) else "test"
            )
        is_validation = held_out == "validation"
        if has_step:
            self._update_step(shape, data, shape.is_held_out or (bool(held_out) and "loss" not in data))
        if "loss" in data:
            kind = "training_step" if self._is_point(shape, event, has_step, has_epoch) else held_out or "training"
        elif held_out:
            kind = held_out
        elif has_reward:
            kind = "validation" if kind == "validation" else "training"
            self._place_reward(shape, data)
        elif shape.is_bar:
            return "progress"
        elif kind in ("state_change", "training") and shape.has_metrics:
            if self._step is None:
                return "config" if "lr" in data else kind
            kind = "training"
        else:
            is_count = kind == "state_change" or (kind == "validation" and not shape.has_metrics)
            return "progress" if has_step and is_count else kind
        if "step" not in data:
            last = self._val_step if is_validation else self._test_step
            is_stuck = held_out and self._point is None and last >= (self._step or 0)
            data["step"] = last + 1 if is_stuck else self._step or 0
            self._stepless = [*self._stepless[-1:], data] if is_validation else self._stepless
        if has_reward:
            self._rewards.add(shape, data)
        if is_validation:
            self._val_step = data["step"]
            if kind == "validation" and self._repeats_validation(data):
                kind = "training"
        elif held_out:
            self._test_step = data["step"]
        if not has_epoch and self._epoch is not None:
            data["epoch"] = self._epoch
        return kind

    def apply_heading(self, shape: Shape, data: Data, is_indented: bool) -> None:
        """Gives the figures that are indented under a heading such as "Test results:" to its split."""
        if shape.heading or not is_indented or "step" in data:
            self.heading = shape.heading
            return
        for name in ("loss", "accuracy", "perplexity", "reward"):
            for given in (name, f"val_{name}"):
                if given in data and not (given == "loss" and shape.is_qualified and not shape.is_averaged):
                    data[f"{self.heading}_{name}"] = data.pop(given)

    def unread(self, history: list[Data]) -> list[Data]:
        """Returns a history's entries, without those up to the log's step if it repeats the lines before it."""
        last, name = (self._point, "loss") if self._point else (self._rewards.last, "reward")
        if last is None or name not in last:
            return history
        numbers = [numbers_of(entry)[0] for entry in history]
        again = (entry for entry in numbers if entry.get("step") == last["step"])
        if not any(_is_close(last[name], value) for entry in again for value in entry.values()):
            return history
        reached = max(last["step"], self._step or 0)
        return [entry for entry, own in zip(history, numbers, strict=True) if own.get("step", math.inf) > reached]

    def _repeats_validation(self, data: Data) -> bool:
        """Returns whether this is the last validation again, as from another rank, and if so drops its figures."""
        figures = {name: data[name] for name in HELD_OUT_METRICS & data.keys()}
        last, self._validation = self._validation, figures | {"step": data["step"]}
        if last != self._validation:
            return False
        for name in figures:
            del data[name]
        return True

    def _place_reward(self, shape: Shape, data: Data) -> None:
        """Gives a step to a reward that has none, and no loss beside it."""
        if "step" not in data:
            data["step"] = self._rewards.step_after(self._step if self._step or not self._from_bar else None)
            if shape.places_reward and self._point is None:
                self._step, self._stepless = data["step"], [data]

    def _update_step(self, shape: Shape, data: Data, is_validation: bool) -> None:
        """Makes `data["step"]` a global step, also where the log's counter starts again in each epoch."""
        step, total = data["step"], data.get("total_steps", 0)
        if not abs(step) < 2**62:
            del data["step"]
            return
        step = int(step)
        if shape.is_bar and total != self._total and not is_validation:  # another bar
            self._peak = 0
        if self._epoch != self._counted_in and not is_validation:
            is_later = self._counted_in is not None and self._epoch is not None and self._epoch > self._counted_in
            if is_later and (step < self._peak or (step == self._peak == total and "loss" in data)):
                self._offset, self._peak = self._offset + max(self._peak, self._total), 0
            self._counted_in = self._epoch
        if not is_validation:
            self._peak, self._total = max(self._peak, step), int(total) if 0 < total < 2**62 else 0
        data["step"] = self._step = step if shape.is_global else step + self._offset
        if shape.is_bar:
            self._buffering.drawn(self._step, self.bar_erased)
        if self._stepless and not self._buffering.is_on:
            # A bar skips steps, but is drawn afresh after whatever is printed above it.
            if shape.is_bar and self.bar_erased and not self._had_step:
                for earlier in self._stepless:
                    earlier["step"] = max(earlier["step"], self._step)
                    self._val_step = earlier["step"] if "val_loss" in earlier else self._val_step
            self._stepless = []
        self._from_bar, self.bar_erased = shape.is_bar, False
        if shape.is_bar and step == total and self._point is None and "loss" not in data and not self._rewards.last:
            self._step = None  # the bar has ended, so the figures that follow were held back in a buffer

    def _is_point(self, shape: Shape, event: Event, has_step: bool, has_epoch: bool) -> bool:
        """Returns whether the loss is a new point. A mean or an estimate becomes `train_loss`; a repeat is dropped."""
        data, last = event.data, self._point
        has_step = has_step and "step" in data
        if has_step:
            is_other = last is not None and shape.loss_label != self._point_label
            is_mean = shape.is_closing and shape.is_qualified and (last is not None or shape.is_record)
            is_mean = is_mean or (shape.is_record and shape.is_averaged and is_other)
            # Beside a held-out loss, a "train loss" is an estimate over some batches, and not that step's.
            is_estimate = shape.is_qualified and ("val_loss" in data or "test_loss" in data)
            is_estimate = is_estimate and not (has_epoch or shape.is_bar)
            is_estimate = is_estimate and (is_other or (last is None and not shape.is_record))
        else:
            ends_epoch = self._had_step and has_epoch and isinstance(data["epoch"], int) and "lr" not in data
            is_mean = (shape.is_closing and (shape.is_qualified or last is not None)) or ends_epoch
            is_estimate = last is not None and shape.is_qualified and shape.loss_label != self._point_label
        if is_estimate and not is_mean and self._set_aside and self._set_aside_label == shape.loss_label:
            # Twice, with no point between: this is the curve after all.
            last = self._set_aside.data
            last["loss"], self._set_aside.event_type = last.pop("train_loss"), "training_step"
            if not has_step:
                last["step"] = self._step = last["step"] + 1
        elif is_mean or is_estimate:
            data["train_loss"] = data.pop("loss")
            self._set_aside, self._set_aside_label = None if is_mean else event, shape.loss_label
            return False
        self._set_aside = None
        if last is not None and not shape.is_bar and self._repeats(shape, data, last, has_step):
            if len(repr(data["loss"])) > len(repr(last["loss"])):
                last["loss"] = data["loss"]  # readers hold the last events back for this
            del data["loss"]
            if "grad_norm" in data and data["grad_norm"] == last.get("grad_norm"):
                del data["grad_norm"]
            data["step"], self._point_shape = last["step"], None
            return False
        if not has_step:
            used = max(last["step"] if last else -1, self._val_step if self._from_bar else -1)
            carried = self._step if self._step or not self._from_bar else None
            data["step"] = self._step = carried if carried is not None and carried > used else max(used, 0) + 1
            self._stepless = [data]
            if self._from_bar:
                self._buffering.place(data)
                self._step = data["step"]
        self._point, self._point_label, self._point_shape, self._had_step = data, shape.loss_label, shape, has_step
        return True

    def _repeats(self, shape: Shape, data: Data, last: Data, has_step: bool) -> bool:
        """Returns whether this is the last loss again: from another worker or logger, or rounded differently."""
        one, other = data["loss"], last.get("loss")
        if has_step:
            return data["step"] == last["step"] and one == other
        if self._point_shape is None or other is None or shape.fields == self._point_shape.fields:
            return False
        return are_same_rounded(one, other) and self._step == last["step"]


def _is_close(logged: float, value: float) -> bool:
    """Returns whether a history's value is the one that was logged, perhaps with fewer digits or as NaN."""
    return repr(logged) == repr(value) or math.isclose(logged, value, rel_tol=1e-3, abs_tol=1e-4)

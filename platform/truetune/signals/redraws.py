"""Drops the figures that a log only shows again: in a progress bar's next drawing, or beside every later step."""

from dataclasses import dataclass
from typing import Any

from truetune.signals.parsing.shapes import Shape

Data = dict[str, Any]
_OF_TRAINING = ("loss", "reward")


@dataclass(slots=True)
class Redraws:
    """What one worker's last progress bar and last step showed."""

    _training: Any = None  # the bar's training figures
    _others: str | None = None  # its held-out figures
    _ended: float | None = None  # the epoch that it ended
    _is_ahead: bool = False  # whether the bar shows a step's figures before it counts the step
    _full: Data | None = None  # the last drawing, if it was a validation's bar at its end
    _beside_step: tuple[Any, Any, Data] = (None, None, {})  # the last step, its epoch and its held-out figures
    _is_sticky: bool = False  # whether steps are known to show the last validation again

    def read_bar(self, shape: Shape, data: Data, epoch: float | None) -> None:
        """Adds a progress bar's percentage to `data`, and drops the metrics that a redraw only repeats."""
        done, total = data["step"], data["total_steps"]
        data["progress_pct"] = 100 * done / total if 0 < total < 2**62 and abs(done) < 2**62 else 0
        if not shape.counts_steps:
            data["completed"] = data.pop("step")
        loss, training = data.get("loss"), None
        if "loss" in data or "reward" in data:  # a NaN equals nothing, so it is compared as text
            training = loss if loss == loss else "nan", data.get("accuracy"), data.get("reward")
        val_names = _held_out_names(data) if "val_loss" in data or "test_loss" in data else []
        others = repr([data[name] for name in val_names]) if val_names else None
        is_next = (
            done == total and self._ended is not None and self._ended != epoch
        )  # each epoch has only its last line
        if training and training == self._training and not is_next:
            for name in _OF_TRAINING:
                data.pop(name, None)
        elif training and shape.counts_steps:
            self._is_ahead |= done == 0 and self._training is None
            data["step"] += self._is_ahead and done < total
        is_full, first = done == total and not shape.counts_steps, self._full
        if (
            is_full and first and val_names and val_names[0] in first
        ):  # a running mean, which has only now taken in the last batch
            first.update({name: data.pop(name) for name in val_names})  # readers hold the last events back for this
        elif val_names and ((others == self._others and not is_next) or not (shape.counts_steps or is_full)):
            for name in val_names:
                del data[name]
        self._full = (data if val_names and val_names[0] in data else first) if is_full else None
        if shape.counts_steps or (others and is_full):
            self._training, self._others = training or self._training, others or self._others
            self._ended = epoch if done == total else None

    def end_bar(self) -> None:
        """Notes a line that is no bar, so the next full bar is another validation."""
        self._full = None

    def read_step(self, data: Data, is_point: bool) -> None:
        """Drops the held-out figures of a step's line if they are only the last validation's, as NeMo prints them."""
        step, epoch, figures = data["step"], data.get("epoch"), {name: data[name] for name in _held_out_names(data)}
        was_step, was_epoch, was_figures = self._beside_step
        if is_point and figures == was_figures:
            # A line for each epoch, or for each validation, may well measure the same again.
            self._is_sticky |= step == was_step + 1 if epoch is None else epoch == was_epoch
            if self._is_sticky:
                for name in figures:
                    del data[name]
        self._beside_step = step, epoch, figures


def _held_out_names(data: Data) -> list[str]:
    return [name for name in data if name.startswith(("val_", "test_"))]

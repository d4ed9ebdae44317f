"""Shows a run's progress on stderr: one progress bar on a terminal, a few plain lines on a pipe."""

import statistics
import sys
from collections import deque
from datetime import timedelta
from typing import Any, Self

from rich.progress import BarColumn, MofNCompleteColumn, TextColumn

from truetune.cli.bars import ProgressBar
from truetune.errors import counted
from truetune.signals.event import Event

PIPE_LINES = 10  # of steps, and as many of validations
RECENT_STEPS, LEAST_STEPS = 50, 3  # that the time left is worked out from


class RunDisplay:
    def __init__(self) -> None:
        columns = BarColumn(bar_width=24), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
        # Redrawn only when a step ends, to leave the cores to the workers.
        self._bar = ProgressBar(*columns, auto_refresh=False)
        self._task = self._bar.add_task("")
        self._total_steps = 1
        self._metrics: list[str] = []
        self._headline, self._accuracy, self._is_sampled = "loss", "token_accuracy", False
        self._times = deque[float](maxlen=RECENT_STEPS)
        self._is_warm = False
        self._shown: dict[str, int] = {}
        self._printed: set[str] = set()
        self._workers = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def show(self, event: Event) -> None:
        data = event.data
        if "raw_message" in data:  # what a library printed
            return
        match event.event_type:
            case "config":
                self._total_steps = data["total_steps"]
                self._metrics = data["task_metrics"]
                self._headline, self._is_sampled = data["headline"], data["on_policy"]
                self._accuracy = data.get("accuracy", self._accuracy)
                self._print_once(
                    f"{parameters(data['total_parameters'], data['trainable_parameters'])}; "
                    f"{counted(data['examples'], 'example')} in {counted(data['total_steps'], 'step')}, "
                    f"{'up to ' if data['on_policy'] else ''}{data['tokens_per_step']:.0f} tokens per step"
                )
            case "init":
                device, self._is_warm = data["device"], False  # an attempt's first step waits for Ray Data to start
                workers = (
                    f"Workers: {data['workers']}; device {device['type']} ({device['name']}), "
                    f"precision {device['precision']}, {device['path']} path"
                )
                self._printed -= {self._workers} - {workers}  # so that a return to that size is told
                self._print_once(workers)
                self._workers = workers
            case "training_step":
                self._step(data)
            case "validation" | "train_sample" if self._due("validation", data["step"]):
                self._measured(data, "val" if event.event_type == "validation" else event.event_type)
            case "warning" if "message" in data:
                self._print_once(f"Warning: {data['message']}")
            case "anomaly" if "message" in data:
                self._print_once(f"Warning: at step {data.get('step')}, {data['message']}")
            case "state_change" if "message" in data:
                self._bar.stop()
                self._print_once(data["message"])

    def _step(self, data: dict[str, Any]) -> None:
        step, left = data["step"], ""
        if self._is_warm:
            self._times.append(data["time_ms"] / 1000)
        self._is_warm = True
        if len(self._times) >= LEAST_STEPS:
            left = f", {timedelta(seconds=round(statistics.median(self._times) * (self._total_steps - step)))} left"
        name = self._headline
        figures = f"{name} {data[name]:.4f}, {data['tokens_per_sec']:.0f} tokens/s{left}"
        if not self._bar.disable:
            self._bar.update(self._task, total=self._total_steps, completed=step, description=figures)
            self._bar.start()
            self._bar.refresh()
        elif self._due("step", step):
            self._print_once(f"step {step}/{self._total_steps}: {figures}")

    def _measured(self, data: dict[str, Any], prefix: str) -> None:
        figures = {name.removeprefix(f"{prefix}_"): value for name, value in data.items()}
        name, accuracy = self._headline, figures.get(self._accuracy, figures.get("token_accuracy"))
        shown = [f"{prefix}_{name} {figures[name]:.4f}", f"{self._accuracy.replace('_', ' ')} {accuracy:.1%}"]
        if self._is_sampled:
            shown[1] = f"answers of {figures['answer_length']:.1f} tokens"
        shown += [f"{name} {figures[name]:.4f}" for name in self._metrics if name in figures]
        self._print_once(f"step {data['step']}: {', '.join(shown)}")

    def _due(self, kind: str, step: int) -> bool:
        """Returns True once in each tenth of the run, for each kind of line."""
        part = step * PIPE_LINES // self._total_steps
        due, self._shown[kind] = part != self._shown.get(kind), part
        return due

    def _print_once(self, line: str) -> None:
        if line not in self._printed:  # each worker logs the same start and the same warnings
            self._printed.add(line)
            sys.stderr.write(f"{line}\n")


def parameters(total: int, trainable: int) -> str:
    if trainable == total:
        return f"{short_count(total)} parameters, {short_count(trainable)} trainable"
    frozen = total - trainable
    return f"{short_count(frozen)} parameters + {short_count(trainable)} trainable in LoRA = {short_count(total)}"


def short_count(number: int) -> str:
    unit, size = ("B", 1e9) if number >= 1e9 else ("M", 1e6) if number >= 1e6 else ("K", 1e3)
    return f"{number / size:.2f}{unit}"

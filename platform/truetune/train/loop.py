"""The training loop: a generator of reports, off which logging hangs."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal

from truetune.data.examples import Step
from truetune.train.flat_groups import count_flat_step, is_flat_for_too_long, refuse_flat_start
from truetune.train.metric_sums import MetricSums
from truetune.train.state import TrainState
from truetune.train.trainer import ExampleLosses, StepResult, Trainer

Validation = Callable[[], Iterable[Step]]
TaskMetrics = Callable[[int], dict[str, float]]  # of the model as it is after a step


@dataclass(frozen=True)
class Report:
    kind: Literal["training_step", "validation", "training"]  # the logs' event types; "training" ends an epoch
    metrics: dict[str, float]
    answers: Sequence[dict[str, Any]] = ()  # some that the model sampled for the step
    losses: ExampleLosses = field(default_factory=dict)  # of a validation's examples, from all workers


def train(
    trainer: Trainer,
    state: TrainState,
    steps: Iterable[Step],
    validation: Validation,
    task_metrics: TaskMetrics = lambda step: {},
) -> Iterator[Report]:
    """Trains from `state` on until the steps or the patience run out, and keeps it up to date.

    Whenever the loop yields a report or asks for a step, of validation too, a checkpoint can be taken.
    """
    eval_every = trainer.settings.eval_every
    yield from _pending_reports(trainer, state, validation, task_metrics)
    started = time.perf_counter()
    for step in () if stops_early(trainer, state) else steps:
        if step.number != state.step + 1:
            raise RuntimeError(f"Step {step.number} arrived after step {state.step}")
        waited = time.perf_counter() - started
        result = trainer.step(step)
        ended = time.perf_counter()
        seconds = ended - started  # from the end of the step before, so waiting for data, logging and saving all count
        count_flat_step(state, result)
        is_due = step.ends_epoch or bool(eval_every and step.number % eval_every == 0)
        validates = is_due or is_flat_for_too_long(trainer, state)
        state.step, state.epoch, state.lr = step.number, step.epoch, result.lr
        state.epoch_sums += result.sums
        state.epoch_seconds += seconds
        state.validation_pending, state.epoch_end_pending = validates, step.ends_epoch
        of_device = trainer.device_metrics.read(result.step, seconds) if trainer.device_metrics else {}
        metrics = _step_metrics(result, seconds) | of_device | {"wait_ms": 1000 * waited}
        yield Report("training_step", metrics, result.step.shown)
        yield from _pending_reports(trainer, state, validation, task_metrics)
        if validates and stops_early(trainer, state):
            return
        started = time.perf_counter() if validates else ended


def validate(
    trainer: Trainer, step: int, validation: Validation, task_metrics: TaskMetrics, losses: ExampleLosses | None = None
) -> dict[str, float]:
    """Returns the `val_` metrics of the model as it is after a step. It adds this worker's examples to `losses`."""
    by_source = {
        name: trainer.evaluate(some, step, losses) for name, some in groupby(validation(), lambda each: each.source)
    }
    means, chosen = sum(by_source.values(), MetricSums()).means, trainer.objective.validation_metric
    means = {"loss": means[chosen]} | {name: mean for name, mean in means.items() if name not in ("loss", chosen)}
    means |= {f"loss_{name}": sums.means[chosen] for name, sums in by_source.items() if name}
    return {f"val_{name}": mean for name, mean in (means | task_metrics(step)).items()}


def stops_early(trainer: Trainer, state: TrainState) -> bool:
    is_stale = trainer.criterion.is_out_of_patience(state.history, trainer.settings.patience)
    return is_stale or is_flat_for_too_long(trainer, state)


def _pending_reports(
    trainer: Trainer, state: TrainState, validation: Validation, task_metrics: TaskMetrics
) -> Iterator[Report]:
    """Runs the validation and the end-of-epoch report that are still pending, also after a resume."""
    refuse_flat_start(trainer, state)
    when = {"step": state.step, "epoch": state.epoch}
    if state.validation_pending:
        losses: ExampleLosses = {}
        state.history.append(when | validate(trainer, state.step, validation, task_metrics, losses))
        state.validation_pending = False
        state.epoch_end_pending |= stops_early(trainer, state)
        yield Report("validation", state.history[-1], losses=dict(trainer.group.gather(list(losses.items()))))
    if state.epoch_end_pending:
        means = {f"train_{name}": state.epoch_sums.means[name] for name in ("loss", "perplexity")}
        state.history.append(when | means | {"lr": state.lr, "epoch_time_s": state.epoch_seconds})
        state.epoch_end_pending, state.epoch_sums, state.epoch_seconds = False, MetricSums(), 0.0
        yield Report("training", state.history[-1])


def _step_metrics(result: StepResult, seconds: float) -> dict[str, float]:
    step = result.step
    update = {"skipped": 1.0} if result.grad_norm is None else {"grad_norm": result.grad_norm}
    counts = {"tokens": step.tokens, "supervised_tokens": step.supervised}
    timings = {"tokens_per_sec": step.tokens / seconds, "time_ms": 1000 * seconds}
    return {"step": step.number, "epoch": step.epoch, **result.sums.means, "lr": result.lr} | counts | timings | update

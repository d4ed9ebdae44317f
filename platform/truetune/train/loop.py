"""The training loop: a generator of reports, off which logging hangs."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from truetune.data.packs import Step
from truetune.distributed.reducer import MetricSums
from truetune.train.state import TrainState
from truetune.train.trainer import Trainer, Update

Validation = Callable[[], Iterable[Step]]


@dataclass(frozen=True)
class Report:
    kind: Literal["training_step", "validation", "training"]  # the last closes an epoch
    metrics: dict[str, float]


def train(
    trainer: Trainer, progress: TrainState, steps: Iterable[Step], validation: Validation, eval_every: int | None
) -> Iterator[Report]:
    """Carries on from `progress`, and keeps it up to date. Whenever the loop yields a report or asks
    for a step, of validation too, `learner` and `progress` together are a state that can be resumed."""
    yield from _settle(trainer, progress, validation)
    started = time.perf_counter()
    for step in steps:
        if step.number != progress.step + 1:
            raise RuntimeError(f"Step {step.number} arrived after step {progress.step}")
        waited = time.perf_counter() - started
        update = trainer.update(step)
        # From the end of the step before, so that waiting for data, logging and saving all count.
        seconds = (ended := time.perf_counter()) - started
        progress.step, progress.epoch, progress.lr = step.number, step.epoch, update.lr
        progress.epoch_tally += update.tally
        progress.epoch_seconds += seconds
        progress.owes_epoch_end = step.ends_epoch
        progress.owes_validation = validates = step.ends_epoch or bool(eval_every and step.number % eval_every == 0)
        gauges = trainer.gauges.read(step, seconds) if trainer.gauges else {}
        yield _training_step(step, update, seconds, gauges | {"wait_ms": 1000 * waited})
        yield from _settle(trainer, progress, validation)
        started = time.perf_counter() if validates else ended


def _settle(trainer: Trainer, progress: TrainState, validation: Validation) -> Iterator[Report]:
    """Does what the last step left owing."""
    place = {"step": progress.step, "epoch": progress.epoch}
    if progress.owes_validation:
        tally = trainer.evaluate(validation(), progress.step)
        figures = {"loss": tally.cross_entropy, "perplexity": tally.perplexity, "accuracy": tally.accuracy}
        figures |= {name: value for name, value in tally.terms.items() if name != "ce_loss"}
        progress.history.append(place | {f"val_{name}": value for name, value in figures.items()})
        progress.owes_validation = False
        yield Report("validation", progress.history[-1])
    if progress.owes_epoch_end:
        figures = {"train_loss": progress.epoch_tally.loss, "train_perplexity": progress.epoch_tally.perplexity}
        progress.history.append(place | figures | {"lr": progress.lr, "epoch_time_s": progress.epoch_seconds})
        progress.owes_epoch_end, progress.epoch_tally, progress.epoch_seconds = False, MetricSums(), 0.0
        yield Report("training", progress.history[-1])


def _training_step(step: Step, update: Update, seconds: float, gauges: dict[str, float]) -> Report:
    metrics = {
        "step": step.number,
        "epoch": step.epoch,
        "loss": update.tally.loss,
        "perplexity": update.tally.perplexity,
        "accuracy": update.tally.accuracy,
        "lr": update.lr,
        "tokens": step.tokens,
        "supervised_tokens": step.supervised,
        "tokens_per_sec": step.tokens / seconds,
        "time_ms": 1000 * seconds,
    }
    outcome = {"skipped": 1.0} if update.grad_norm is None else {"grad_norm": update.grad_norm}
    return Report("training_step", metrics | update.tally.terms | outcome | gauges)

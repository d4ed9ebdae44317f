"""The training loop: a generator of reports, off which logging hangs."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from truetune.data.packs import Step
from truetune.engine.learner import Learner, Update
from truetune.engine.sums import Tally


@dataclass(frozen=True)
class Report:
    kind: Literal["training_step", "validation", "training"]  # the last closes an epoch
    metrics: dict[str, float]


def train(
    learner: Learner, steps: Iterable[Step], validation: Callable[[], Iterable[Step]], eval_every: int | None
) -> Iterator[Report]:
    yield _validation(learner.evaluate(validation(), 0), 0, 0)
    epoch, epoch_seconds = Tally(), 0.0
    started = time.perf_counter()
    for step in steps:
        update = learner.update(step)
        # From the end of the step before, so that waiting for data and logging both count.
        seconds = (ended := time.perf_counter()) - started
        epoch, epoch_seconds, started = epoch + update.tally, epoch_seconds + seconds, ended
        yield _training_step(step, update, seconds)
        if step.ends_epoch or (eval_every and step.number % eval_every == 0):
            yield _validation(learner.evaluate(validation(), step.number), step.number, step.epoch)
            started = time.perf_counter()
        if step.ends_epoch:
            yield _epoch(step, epoch, update.lr, epoch_seconds)
            epoch, epoch_seconds = Tally(), 0.0


def _training_step(step: Step, update: Update, seconds: float) -> Report:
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
    return Report("training_step", metrics | outcome)


def _validation(tally: Tally, step: int, epoch: int) -> Report:
    figures = {"val_loss": tally.loss, "val_perplexity": tally.perplexity, "val_accuracy": tally.accuracy}
    return Report("validation", {"step": step, "epoch": epoch, **figures})


def _epoch(step: Step, tally: Tally, lr: float, seconds: float) -> Report:
    figures = {
        "train_loss": tally.loss,
        "train_perplexity": tally.perplexity,
        "lr": lr,
        "epoch_time_s": seconds,
    }
    return Report("training", {"step": step.number, "epoch": step.epoch, **figures})

"""The one training loop. Its caller takes the steps; it counts them, validates when that is due, and reports."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal

from truetune.data.examples import Step
from truetune.errors import InputError, TruetuneError
from truetune.losses.objective import Objective
from truetune.train.metric_sums import MetricSums
from truetune.train.state import TrainState
from truetune.train.trainer import Backward, ExampleLosses, StepResult, Trainer

Validation = Callable[[], Iterable[Step]]  # gives the validation steps anew at each call
TaskMetrics = Callable[[int], dict[str, float]]  # scores the model's answers; it is told the last step's number


@dataclass(frozen=True)
class Report:
    """Something that the loop has measured. Every worker gets the same one."""

    kind: Literal["training_step", "validation", "training"]  # the logs' event types; "training" ends an epoch
    metrics: dict[str, float]
    answers: Sequence[dict[str, Any]] = ()  # some that the model sampled for the step
    losses: ExampleLosses = field(default_factory=dict)  # of a validation's examples, from all workers


@dataclass
class Loop:
    """Trains from `state` on, and keeps it up to date.

        for step in loop.steps(planned):
            loop.forward_backward(step)
            loop.optim_step()

    A checkpoint can be taken between any two calls, and between two steps of a validation.
    """

    trainer: Trainer
    state: TrainState
    validation: Validation
    on_report: Callable[[Report], None]
    task_metrics: TaskMetrics = lambda step: {}

    def __post_init__(self) -> None:
        self.is_updating = False  # stays true if an update is interrupted, which leaves the weights and `state` apart
        self._backward: Backward | None = None  # the gradient that `optim_step` will apply
        self._started: float | None = None  # when the next step's time starts; None for whenever that step begins
        self._waited = 0.0

    def steps(self, planned: Iterable[Step]) -> Iterator[Step]:
        """Yields the planned steps until they or the patience run out. It forgets a gradient that was never applied."""
        self.zero_grad()
        self.catch_up()
        self._started = time.perf_counter()
        rest = iter(planned)
        while not self.stops_early and (step := next(rest, None)):
            yield step

    def forward_backward(self, step: Step, objective: Objective | None = None) -> dict[str, float]:
        """Computes a step's gradient, adds it to any that isn't applied yet, and returns this call's metrics."""
        if step.number != self.state.step + 1:
            raise InputError(
                f"forward_backward: it was given step {step.number}, but the next one is {self.state.step + 1}. Each "
                "step of the plan takes exactly one optim_step. To add examples to a step, call forward_backward "
                "again before optim_step."
            )
        self.catch_up()
        if not self._backward:
            now = time.perf_counter()
            self._started = self._started or now
            self._waited = now - self._started
        earlier, self._backward = self._backward, None  # a call that raises has spoilt the earlier gradient too
        self._backward = self.trainer.forward_backward(step, objective, earlier)
        ran = self._backward.parts[-1]
        return {"step": step.number, "epoch": step.epoch} | ran.sums.means | _counts(ran.step)

    def optim_step(self, lr: float | None = None) -> dict[str, float]:
        """Updates the weights, runs any validation that is due, and returns the step's metrics."""
        if not self._backward:
            raise InputError("optim_step: there is no gradient to apply. Call forward_backward first.")
        self.is_updating = True
        result = self.trainer.optim_step(self._backward, lr)
        self._backward = None
        ended = time.perf_counter()
        seconds = ended - (self._started or ended)  # waiting for data, logging and saving all count
        self._count(result, seconds)
        self.is_updating = False
        metrics = self._step_metrics(result, seconds)
        self._started = None if self.state.validation_pending else ended
        self.on_report(Report("training_step", metrics, result.step.shown))
        self.catch_up()
        self._started = self._started or time.perf_counter()
        return metrics

    def zero_grad(self) -> None:
        """Forgets the gradient that `optim_step` would have applied."""
        self._backward = None

    @property
    def has_gradient(self) -> bool:
        return self._backward is not None

    def validate(self, losses: ExampleLosses | None = None) -> dict[str, float]:
        """Returns the `val_` metrics of the model as it is. It adds this worker's examples to `losses`."""
        return validate(self.trainer, self.state.step, self.validation, self.task_metrics, losses)

    def catch_up(self) -> None:
        """Runs the validation and the end-of-epoch report that the last step still owes, also after a resume."""
        state, rule = self.state, self.trainer.objective.stop_rule
        if rule and state.idle_steps == state.step and self._is_idle_for_too_long:
            raise TruetuneError(rule.failure(state.step))  # with a later stop, there is a trained model to keep
        when = {"step": state.step, "epoch": state.epoch}
        if state.validation_pending:
            losses: ExampleLosses = {}
            state.history.append(when | self.validate(losses))
            state.validation_pending = False
            state.epoch_end_pending |= self.stops_early
            everyones = dict(self.trainer.group.gather(list(losses.items())))
            self.on_report(Report("validation", state.history[-1], losses=everyones))
        if state.epoch_end_pending:
            means = {f"train_{name}": state.epoch_sums.means[name] for name in ("loss", "perplexity")}
            state.history.append(when | means | {"lr": state.lr, "epoch_time_s": state.epoch_seconds})
            state.epoch_end_pending = False
            state.epoch_sums, state.epoch_seconds = MetricSums(), 0.0
            self.on_report(Report("training", state.history[-1]))

    def end_epoch(self) -> None:
        """Validates the last step and reports its epoch, unless that has been done. A run's summary needs both."""
        self.catch_up()
        latest = [point for point in self.state.history if point["step"] == self.state.step]
        self.state.validation_pending = not any("val_loss" in point for point in latest)
        self.state.epoch_end_pending = not any("train_loss" in point for point in latest)
        self.catch_up()

    @property
    def stops_early(self) -> bool:
        """Whether train.patience or the objective's own rule ends the run here."""
        is_stale = self.trainer.criterion.is_out_of_patience(self.state.history, self.trainer.settings.patience)
        return is_stale or self._is_idle_for_too_long

    @property
    def idle_warning(self) -> str | None:
        """What to tell the user at the end, if the objective's rule has stopped the run or no step taught anything."""
        state, rule = self.state, self.trainer.objective.stop_rule
        if rule and (state.idle_steps == state.step or self._is_idle_for_too_long):
            return rule.warning(state.idle_steps, state.step)
        return None

    @property
    def _is_idle_for_too_long(self) -> bool:
        rule = self.trainer.objective.stop_rule
        return rule is not None and rule.is_met(self.state.idle_steps, self.trainer.settings.batch_size)

    def _count(self, result: StepResult, seconds: float) -> None:
        """Brings the state up to a step that has just been taken."""
        state, step, rule = self.state, result.step, self.trainer.objective.stop_rule
        state.step, state.epoch, state.lr = step.number, step.epoch, result.lr
        state.idle_steps = state.idle_steps + 1 if rule and rule.is_idle(result.sums.means) else 0
        state.epoch_sums += result.sums
        state.epoch_seconds += seconds
        eval_every = self.trainer.settings.eval_every
        is_asked_for = bool(eval_every and step.number % eval_every == 0)
        state.validation_pending = step.ends_epoch or is_asked_for or self._is_idle_for_too_long
        state.epoch_end_pending = step.ends_epoch

    def _step_metrics(self, result: StepResult, seconds: float) -> dict[str, float]:
        step, device_metrics = result.step, self.trainer.device_metrics
        metrics = {"step": step.number, "epoch": step.epoch, **result.sums.means, "lr": result.lr} | _counts(step)
        metrics |= {"tokens_per_sec": step.tokens / seconds, "time_ms": 1000 * seconds}
        metrics |= {"skipped": 1.0} if result.grad_norm is None else {"grad_norm": result.grad_norm}
        if device_metrics:
            metrics |= device_metrics.read(step, seconds)
        return metrics | {"wait_ms": 1000 * self._waited}


def validate(
    trainer: Trainer, step: int, validation: Validation, task_metrics: TaskMetrics, losses: ExampleLosses | None = None
) -> dict[str, float]:
    """Returns the `val_` metrics of the model as it is after a step. It adds this worker's examples to `losses`."""
    by_source = {
        name: trainer.evaluate(some, step, losses) for name, some in groupby(validation(), lambda each: each.source)
    }
    means = sum(by_source.values(), MetricSums()).means
    chosen = trainer.objective.validation_metric
    means = {"loss": means[chosen]} | {name: mean for name, mean in means.items() if name not in ("loss", chosen)}
    means |= {f"loss_{name}": sums.means[chosen] for name, sums in by_source.items() if name}
    return {f"val_{name}": mean for name, mean in (means | task_metrics(step)).items()}


def _counts(step: Step) -> dict[str, float]:
    return {"tokens": step.tokens, "supervised_tokens": step.supervised}

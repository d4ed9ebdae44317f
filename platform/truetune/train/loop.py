"""The one training loop. The caller drives each step, and the loop counts steps, validates and reports metrics."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal

from truetune.data.examples import Step
from truetune.errors import InputError, TruetuneError
from truetune.losses.objective import Objective
from truetune.train.metric_sums import MetricSums
from truetune.train.selection import is_validated
from truetune.train.state import TrainState
from truetune.train.step_keys import next_steps_key
from truetune.train.trainer import Backward, ExampleLosses, StepResult, Trainer

Validation = Callable[[], Iterable[Step]]  # returns the validation steps from their start, at each call
TaskMetrics = Callable[[int], dict[str, float]]  # scores the model's answers, given the last step's number


@dataclass(frozen=True)
class Report:
    """The metrics of a step, a validation or an epoch, as passed to `on_report`. Every worker gets the same ones."""

    kind: Literal["training_step", "validation", "training"]  # the logs' event types; "training" ends an epoch
    metrics: dict[str, float]
    answers: Sequence[dict[str, Any]] = ()  # a few of the answers that the model sampled in the step
    losses: ExampleLosses = field(default_factory=dict)  # each validation example's loss, from all workers
    own_losses: Sequence[ExampleLosses] = ()  # the one exception: those of this worker's packs of a training step


@dataclass
class Loop:
    """Runs a trainer step by step, starting from `state`, which it keeps up to date.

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
        self.is_updating = False  # stays true if an update is interrupted, since the weights may then not match `state`
        self._backward: Backward | None = None  # the gradient that `optim_step` will apply
        self._is_as_planned = True  # whether that gradient is the job's own loss of one step
        self._started: float | None = None  # when the next step's clock started; None starts it when that step begins
        self._waited = 0.0  # seconds between the start of the step's clock and its forward pass

    def steps(self, planned: Iterable[Step]) -> Iterator[Step]:
        """Yields the planned steps, until they end or the run stops early.

        It first discards any gradient that was never applied, and runs any validation that is due.
        """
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
        else:  # so that it is still there if this call raises
            self._backward = self.trainer.set_aside(self._backward)
        self._backward = self.trainer.forward_backward(step, objective, self._backward)
        self._is_as_planned = objective is None and len(self._backward.parts) == 1
        ran = self._backward.parts[-1]
        return {"step": step.number, "epoch": step.epoch} | ran.sums.means | _counts(ran.step)

    def optim_step(self, lr: float | None = None) -> dict[str, float]:
        """Updates the weights, runs any validation that is due, and returns the step's metrics."""
        if not self._backward:
            raise InputError("optim_step: there is no gradient to apply. Call forward_backward first.")
        self.is_updating = True
        result = self.trainer.optim_step(self._backward, lr)
        own_losses = [each for part in self._backward.parts for each in part.own_losses]
        self._backward = None
        ended = time.perf_counter()
        seconds = ended - (self._started or ended)  # waiting for data, logging and saving all count
        rule = self.trainer.objective.stop_rule
        self.state.idle_steps = self.state.idle_steps + 1 if rule and rule.is_idle(result.sums.means) else 0
        self._count(result, seconds, result.step.content if self._is_as_planned else "")
        self.is_updating = False
        metrics = self._step_metrics(result, seconds)
        self._started = None if self.state.validation_pending else ended
        self.on_report(Report("training_step", metrics, result.step.shown, own_losses=own_losses))
        self.catch_up()
        self._started = self._started or time.perf_counter()
        return metrics

    def pass_over(self, step: Step) -> None:
        """Counts a step whose rows have all been forgotten. It changes no weight, and reports no metrics."""
        if self.trainer.objective.stop_rule and self.state.idle_steps == self.state.step:
            self.state.idle_steps += 1  # the run has still learnt nothing
        self._count(StepResult(MetricSums(), self.trainer.schedule.rate(step.number), None, step), 0.0, step.content)
        self.catch_up()

    def zero_grad(self) -> None:
        """Forgets the gradient that `optim_step` would have applied."""
        self._backward = None

    @property
    def has_gradient(self) -> bool:
        """Whether `forward_backward` has left a gradient that `optim_step` hasn't applied yet."""
        return self._backward is not None

    def validate(self, losses: ExampleLosses | None = None) -> dict[str, float]:
        """Validates the current weights, and returns the `val_` metrics.

        If `losses` is given, the loss of each of this worker's examples is added to it.
        """
        return validate(self.trainer, self.state.step, self.validation, self.task_metrics, losses)

    def catch_up(self) -> None:
        """Runs any validation and end-of-epoch report that are pending in `state`, as they may be after a resume.

        It raises if the objective's stop rule is met and every step so far was idle.
        """
        state, rule = self.state, self.trainer.objective.stop_rule
        if rule and state.idle_steps == state.step and self._is_idle_for_too_long:
            raise TruetuneError(rule.failure(state.step))  # every step was idle, so there is no trained model to keep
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
        """The warning to show at the end if the objective's rule stopped the run, or if every step was idle."""
        state, rule = self.state, self.trainer.objective.stop_rule
        if rule and (state.idle_steps == state.step or self._is_idle_for_too_long):
            return rule.warning(state.idle_steps, state.step)
        return None

    @property
    def _is_idle_for_too_long(self) -> bool:
        rule = self.trainer.objective.stop_rule
        return rule is not None and rule.is_met(self.state.idle_steps, self.trainer.settings.batch_size)

    def _count(self, result: StepResult, seconds: float, content: str) -> None:
        """Updates `state` with a step that has just been taken. `content` is the step's, if that was all it did."""
        state, step = self.state, result.step
        if any(point["step"] == state.step and "train_loss" in point for point in state.history[-2:]):
            # Only now, so that a longer run can go on with the epoch from the checkpoint at which this one ended it.
            state.epoch_sums, state.epoch_seconds = MetricSums(), 0.0
        state.step, state.epoch, state.lr = step.number, step.epoch, result.lr
        state.steps_key = next_steps_key(state.steps_key, content, result.lr)
        state.epoch_sums += result.sums
        state.epoch_seconds += seconds
        self.mark_what_is_due(step.ends_epoch)

    def mark_what_is_due(self, ends_epoch: bool) -> None:
        """Marks whether the step that `state` has reached is to be validated, and its epoch reported."""
        state = self.state
        is_planned = is_validated(self.trainer.settings, state.step, ends_epoch)
        state.validation_pending = is_planned or self._is_idle_for_too_long
        state.epoch_end_pending = ends_epoch

    def _step_metrics(self, result: StepResult, seconds: float) -> dict[str, float]:
        """Returns the metrics that are logged for a training step: its losses, rate, counts and timings."""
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
    """Validates the model after step number `step`, and returns the `val_` metrics.

    With several validation manifests, each also gets a `val_loss_<name>`. If `losses` is given, the loss of each of
    this worker's examples is added to it.
    """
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

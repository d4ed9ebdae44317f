"""Runs one round of a sweep's trials on Ray Tune.

The driver starts and finishes each run, as for `truetune train`. In between, one of Tune's trials runs its
TorchTrainer. The two pass the work and its outcome through a `Mailbox`.
"""

import math
import os
import tempfile
import threading
import time
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import tune

from truetune.errors import BadNumbers, Stopped, TruetuneError, first_line
from truetune.launch import fit
from truetune.launch.coordinator import on_this_node
from truetune.launch.prepare import Prepared, prepare
from truetune.launch.stopping import saving_on_signals
from truetune.launch.sweep_context import Sweep
from truetune.runs import sweeps
from truetune.runs.failure import failure_recorded, translate_errors
from truetune.runs.record import note_trial, read_record
from truetune.runs.sweeps import FAILED, WAITING, Standing
from truetune.session.display import Display
from truetune.session.driver import finish_run, with_store
from truetune.signals.event import Event
from truetune.tracking.sync import tracked
from truetune.train.selection import Criterion

ENVIRONMENT = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # ours saves a checkpoint first
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_WARN_THRESHOLD_S": "inf",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}
PROGRESS_EVERY_S = 30


class Mailbox:
    """A Ray actor with a slot for each trial. The driver leaves the work there, and the trial leaves its outcome."""

    def __init__(self) -> None:
        self._items: dict[int, Any] = {}

    def swap(self, number: int, item: Any = None) -> Any:
        """Puts `item` in the trial's slot, and returns what was there."""
        earlier = self._items.get(number)
        self._items[number] = item
        return earlier


def _train(config: dict[str, int], mailbox: Any, environment: dict[str, str]) -> None:
    """What Tune runs for a trial: takes its work from the mailbox, trains, and leaves the history or the error.

    An error is left rather than raised, so that Ray doesn't wrap it in a traceback.
    """
    os.environ.update(environment)
    if work := ray.get(mailbox.swap.remote(config["number"])):
        try:
            outcome: Any = fit.train(*work)
        except TruetuneError as error:
            outcome = error
        ray.get(mailbox.swap.remote(config["number"], outcome))


@dataclass(frozen=True)
class _Running:
    """A trial that has started. `until_the_end` holds its lock and its MLflow run."""

    prepared: Prepared
    until_the_end: ExitStack


class Round(tune.Callback):
    """Trains some trials to a `share` of their steps, `at_once` at a time.

    It is also the Tune callback that prepares each run on the driver as its trial starts, and finishes it afterwards.
    """

    def __init__(self, sweep: Sweep, numbers: list[int], share: float, at_once: int) -> None:
        self._sweep = sweep
        self._numbers = numbers
        self._share = share
        self._at_once = min(at_once, len(numbers))
        self._mailbox = on_this_node(Mailbox)
        self._stopping = threading.Event()
        self._running: dict[int, _Running] = {}
        self._failures: dict[int, Standing] = {}

    def run(self) -> dict[int, Standing]:
        """Runs the round, and returns each trial's standing by its number."""
        os.environ.update(ENVIRONMENT)
        of_train = {name: value for name, value in os.environ.items() if name.startswith("RAY_TRAIN_")}
        trainable = tune.with_parameters(_train, mailbox=self._mailbox, environment=of_train)
        # On the driver's node, and with no CPU: the workers need those.
        here = {f"node:{ray.util.get_node_ip_address()}": 0.001}
        with ExitStack() as stack:
            stack.push(self._abandon)
            self._stopping = stack.enter_context(saving_on_signals(self._coordinators, self._sweep.display.say))
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="truetune-", ignore_cleanup_errors=True))
            stack.enter_context(redirect_stdout(stack.enter_context(Path(os.devnull).open("w"))))  # Tune's tables
            tune.Tuner(
                tune.with_resources(trainable, tune.PlacementGroupFactory([here])),
                param_space={"number": tune.grid_search(self._numbers)},
                tune_config=tune.TuneConfig(max_concurrent_trials=self._at_once, reuse_actors=True),
                run_config=tune.RunConfig(storage_path=scratch, callbacks=[self], verbose=0),
            ).fit()
        return {number: self._standing(number) for number in self._numbers}

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks for its own restore, which a sweep never uses

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **_: Any) -> None:
        """Prepares the trial's run, and leaves its work in the mailbox."""
        number = trial.config["number"]
        if self._stopping.is_set():
            return
        try:
            self._running[number] = running = self._start(number)
        except TruetuneError as error:
            self._fail(number, error)
            return
        if self._stopping.is_set():
            running.prepared.config.coordinator.stop.remote()
        ray.get(self._mailbox.swap.remote(number, (running.prepared.config, running.prepared.plan_datasets)))

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **_: Any) -> None:
        self._end(trial.config["number"], None)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **_: Any) -> None:
        error = trial.get_error()
        cause = first_line(getattr(error, "cause", error))
        self._end(trial.config["number"], TruetuneError(f"Ray Tune lost the trial ({cause})."))

    def _start(self, number: int) -> _Running:
        """Locks a trial's folder, prepares its run and starts to track it. `_end` undoes the locking and tracking."""
        sweep = self._sweep
        inputs = sweep.inputs(number).reusing(sweep.relatives(number))
        display = self._display(number)
        folder = inputs.folder
        trial = sweep.trials[number]
        with ExitStack() as stack:
            stack.enter_context(folder.lock())

            def track() -> None:
                note_trial(folder, **sweep.entry, overrides=trial.overrides)
                stack.enter_context(tracked(folder, with_store(trial.job)[1], sweep.display.warn))
                stack.enter_context(failure_recorded(folder))
                stack.enter_context(translate_errors(folder))

            prepared = prepare(inputs, display, track, self._at_once, self._share)
            stack.enter_context(display.following(folder))
            return _Running(prepared, stack.pop_all())

    def _end(self, number: int, lost: TruetuneError | None) -> None:
        """Records how a trial has ended: finished, paused, stopped or failed. `lost` is an error of Tune's, if any."""
        running = self._running.pop(number, None)
        if not running:
            if lost:
                self._fail(number, lost)
            return
        from_trial = ray.get(self._mailbox.swap.remote(number))
        outcome = lost or from_trial  # an error, or the history of metrics
        planned = running.prepared.planned
        try:
            with running.until_the_end:
                if isinstance(outcome, BadNumbers):
                    note_trial(planned.inputs.folder, diverged=str(outcome))
                if isinstance(outcome, Exception):
                    raise outcome
                if outcome[-1].pop("paused", None):
                    self._note_pause(running.prepared, outcome[-1])
                else:
                    display = self._sweep.display.warnings_only(f"{self._sweep.trials[number].label}: ")
                    finish_run(planned, outcome, display)
        except Stopped:
            return
        except TruetuneError as error:
            self._fail(number, error)
            return
        finally:
            ray.kill(running.prepared.config.coordinator)
        if (found := self._standing(number)).score is not None:
            metric = Criterion.of(planned.job).metric
            self._sweep.display.say(
                f"{self._sweep.trials[number].label}: {metric} {found.score:.4f} at step {found.step}"
            )

    def _note_pause(self, prepared: Prepared, validation: dict[str, float]) -> None:
        """Adds the validation at which a trial has paused in this round to the trial's record."""
        folder = prepared.planned.inputs.folder
        notes = read_record(folder).sweep
        pauses = notes.pauses if notes else {}
        steps = prepared.planned.data.training.total_steps
        share = self._share
        if validation["step"] > math.ceil(steps * share):  # an earlier command had taken the trial further
            share = validation["step"] / steps
        note_trial(folder, pauses=pauses | {str(self._share): validation | {"share": share}})

    def _fail(self, number: int, error: Exception) -> None:
        self._failures[number] = Standing(FAILED, cause=str(error))
        self._sweep.display.warn(f"{self._sweep.trials[number].label} has {self._standing(number).state}: {error}")

    def _standing(self, number: int) -> Standing:
        """Returns the standing that a trial's folder shows, or else its failure in this round."""
        found = sweeps.standing(self._sweep.trials[number], self._share)
        return self._failures.get(number, found) if found.state == WAITING else found

    def _coordinators(self) -> list[Any]:
        return [running.prepared.config.coordinator for running in list(self._running.values())]

    def _abandon(self, *error: Any) -> None:
        """Closes the records of the trials that an error or an interruption has cut off."""
        for running in self._running.values():
            with suppress(Exception):
                running.until_the_end.__exit__(*error)

    def _display(self, number: int) -> Display:
        """Returns a display for one trial, which shows its warnings and messages, and its step now and then."""
        shared = self._sweep.display
        label = self._sweep.trials[number].label
        shown_at = time.monotonic()
        steps = 0

        def show(event: Event) -> None:
            nonlocal shown_at, steps
            data = event.data
            if event.event_type == "config":
                steps = data["total_steps"]
            elif event.event_type == "training_step" and "raw_message" not in data:
                if time.monotonic() - shown_at > PROGRESS_EVERY_S:
                    shown_at = time.monotonic()
                    name = self._sweep.trials[number].job.method.headline
                    shared.say(f"{label}: step {data['step']}/{steps}, {name} {data[name]:.4f}")
            elif event.event_type in ("warning", "state_change"):
                shared.show(event)  # it shows a message only once, however many trials send it

        return Display(show)

"""One worker's part of a run, from the newest checkpoint to the trained weights' files.

It has two subclasses, which differ in how they end: Ray's workers have the one in `launch/worker/main.py`, and
`truetune.Session` also does the driver's part.
"""

import resource
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice

from truetune.data.examples import Step
from truetune.data.randomness import digest
from truetune.distributed.group import Group
from truetune.distributed.link import Link
from truetune.evaluation.journal import Journal
from truetune.evaluation.scoring.pool import Pool
from truetune.evaluation.vllm import ServerSampler, VllmServer
from truetune.model.device import choose_device
from truetune.preflight.checked_data import PlanName
from truetune.preflight.reuse import Reuse, keyed_progress
from truetune.runs.checkpoints.best import go_back_to_kept, needed_checkpoint
from truetune.runs.checkpoints.start_logprobs import StartLogprobs
from truetune.runs.checkpoints.store import Checkpoints
from truetune.runs.environment import environment_key, environment_of
from truetune.runs.event_log import EventLog
from truetune.runs.failure import translate_errors
from truetune.runs.outputs.shipping import ship
from truetune.runs.record import RunRecord, read_record
from truetune.runs.results.row_losses import write_row_losses
from truetune.runs.results.summary import Metrics, read_summary
from truetune.runs.results.verdict import new_alarm
from truetune.session.answering import log_samples, task_metrics
from truetune.session.checkpointer import Checkpointer
from truetune.session.config import SessionConfig
from truetune.session.host import Host
from truetune.session.loading import record_environment, with_models_here, with_scorers_here
from truetune.session.reusing import Reuser, in_this_environment
from truetune.session.served_policy import ServedPolicy
from truetune.storage.location import Location, locate
from truetune.train.build import build_trainer
from truetune.train.loop import Loop, Report, validate
from truetune.train.state import TrainState, load_adapter, load_state
from truetune.train.step_keys import NO_STEPS
from truetune.train.torch_settings import torch_borrowed

LINK_JUDGED_AT = 3  # the step of an attempt at which the network's share is judged; the first ones warm up


class WorkerSession:
    """Trains a run that is on record. Every worker of the `group` makes one, and then makes the same calls."""

    def __init__(self, config: SessionConfig, host: Host, group: Group, log: EventLog) -> None:
        """Loads the model and the newest whole checkpoint. A finished run gets the weights that it kept."""
        record = read_record(config.folder)
        self._host, self._log, self._method = host, log, record.job.method
        self._checkpoints = Checkpoints(config.folder, record.run_id, config.lasting)
        self._was_finished = config.folder.summary.exists()
        cluster, precision = config.cluster, config.trainer.train.precision
        device, warnings = choose_device(
            bool(cluster.gpus_per_worker), precision, record.device, cluster.cpus_per_worker
        )
        for warning in warnings:
            log.warn(warning)
        self._borrow_torch = partial(torch_borrowed, device, cluster.cpus_per_worker, config.trainer.train.exact)
        with ExitStack() as resources, self._borrow_torch():
            needs = partial(needed_checkpoint, self._checkpoints, config.trainer)
            done = (
                self._kept_step(config, group)
                if self._was_finished
                else self._checkpoints.newest(log.warn, group, needs)
            )
            config = replace(config, trainer=with_models_here(config.trainer, record, host, group))
            self.state = TrainState()  # until the checkpoint is loaded
            journal = Journal.at(config.folder.rollouts, lambda: self.state.step, bool(record.replays))
            self.config = with_scorers_here(config, resources.enter_context(closing(Pool())), device, host, journal)
            self.trainer, self.environment = build_trainer(
                self.config.trainer, device, record.device or {}, log.warn, group
            )
            if config.sampler.url:
                self._sample_by_server(journal, resources)
            if record.pins.adapter:
                load_adapter(self.trainer, config.folder.start_adapter.read_bytes())
            if self._method.needs_start_model:
                self.trainer.keep_start()
            setup_key = self._setup_key()
            reuse = self._usable_reuse(setup_key, done)
            reached = reuse.steps if reuse else done
            if not self._was_finished:
                self._begin(record, done, reached)
            self._link = self._measure_link()
            self._link_judged_at = reached + LINK_JUDGED_AT
            self._start_logprobs = self._fill_start_logprobs(setup_key, done)  # before a checkpoint changes the weights
            self.state = self._load_state(done, setup_key)
            self._checkpointer = resources.enter_context(self._new_checkpointer(self.state))
            self._loop = Loop(
                self.trainer,
                self.state,
                validation=lambda: self._checkpointer.between(self.planned_steps("val")),
                on_report=self._report,
                task_metrics=partial(task_metrics, self.config.tasks, self.trainer, config.folder),
            )
            if reuse:
                with self._working():
                    Reuser(reuse, self._loop, config.folder, log.folder, self._checkpointer.save).run()
            self._resources = resources.pop_all()

    def steps(self) -> Iterator[Step]:
        """Yields the job's steps that are still to be taken, each with this worker's packs."""
        return self._steps_until(self.trainer.total_steps)

    def _steps_until(self, last: int) -> Iterator[Step]:
        if self._was_finished:
            return
        done = self.state.step
        has_steps = done < last and not self._loop.stops_early
        steps = self._loop.steps(islice(self.planned_steps("train", done + 1), last - done) if has_steps else ())
        while True:
            with self._working():  # and not while the caller has the step
                while (step := next(steps, None)) and not step.examples:
                    self._loop.pass_over(step)
                    self._checkpointer.save_or_stop()
            if step is None:
                return
            yield step

    def forward_backward(self, step: Step) -> Metrics:
        """Computes the step's gradient, and returns its `loss` and its other metrics."""
        with self._working():
            return self._method.shown(self._loop.forward_backward(step))

    def optim_step(self, lr: float | None = None) -> Metrics:
        """Updates the weights, then validates and saves if that is due. Returns the step's metrics."""
        with self._working():
            metrics = self._loop.optim_step(lr)
            self._checkpointer.save_or_stop()
        return self._method.shown(metrics)

    def evaluate(self) -> Metrics:
        """Returns the `val_` metrics of the model as it is now. They stay out of the history and choose no step."""
        with self._working():
            return self._method.shown(self._measure())

    def save(self) -> Location | None:
        """Writes a checkpoint, waits for it, and returns its folder. Before the first step there is none."""
        with self._working():
            self._checkpointer.save()
        return self._checkpoints.path(self.state.step) if self.state.step else None

    @property
    def is_done(self) -> bool:
        """Whether the job's steps, or its patience, have run out."""
        return self.state.step >= self.trainer.total_steps or self._loop.stops_early

    def _pause(self) -> Metrics:
        """Saves, and returns the validation by which a sweep judges the run so far."""
        state = self.state
        with self._working():
            self._loop.catch_up()
            self._checkpointer.save()
            metrics = next((each for each in state.history if each["step"] == state.step and "val_loss" in each), None)
            if not metrics:
                metrics = {"step": state.step, "epoch": state.epoch} | self._measure(keeps_answers=True)
                if self.trainer.group.leads:
                    self._log.measured(self._method.shown(metrics), self.config.has_val)
        return metrics

    def _ship(self) -> list[Metrics]:
        """Ends training, and writes the kept step's `adapter/` or `model/`. Returns the history for the summary."""
        trainer, tasks = self.trainer, self.config.tasks
        with self._working():
            self._loop.end_epoch()
            self._checkpointer.save()
        if warning := self._loop.idle_warning:
            self._log.warn(warning)
        with self._borrow_torch(), translate_errors(self.config.folder, self.config.memory_advice):
            kept = go_back_to_kept(trainer, self.state, self._checkpoints)
            ending: Metrics = {"kept_step": kept.step, "reused_steps": self.state.reused_steps}
            ending |= log_samples(tasks, trainer, self._log, "after")
            self._log.write("trainer", "state_change", state="trained", peak_memory_mb=_peak_memory_mb())
            validation = partial(self.planned_steps, "val")
            as_saved = partial(task_metrics, tasks, trainer)
            ending |= ship(trainer, self.config.trainer.model, kept, self._checkpoints, validation, as_saved)
        return [*self.state.history, ending]

    def close(self) -> None:
        """Waits for a checkpoint that is being written, and ends the scorers' processes."""
        self._resources.close()

    def planned_steps(self, plan: PlanName, first: int = 1) -> Iterable[Step]:
        """Returns this worker's share of a plan's steps from `first` on, with all that the loss needs of them."""
        return self._start_logprobs[plan].attached(self._host.steps(plan, first))

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Surrounds all work with the model: sets torch up for it, and turns its errors into advice."""
        folder, advice = self.config.folder, self.config.memory_advice
        with self._borrow_torch(), translate_errors(folder, advice), self._checkpointer.around_scorers():
            yield

    def _sample_by_server(self, journal: Journal, resources: ExitStack) -> None:
        """Has the job's vLLM server sample for the training steps."""
        settings, objective = self.config.sampler, self.trainer.objective
        assert objective.sampling
        server = VllmServer(str(settings.url), "sampler.url", self._host.should_stop)
        folder = locate(settings.folder).absolute() if settings.folder else self.config.folder.served
        policy = resources.enter_context(closing(ServedPolicy(self.trainer.model, server, folder)))
        sampler = ServerSampler(server, policy, replace(journal, kind="train"))
        objective.sampling = replace(objective.sampling, server=sampler)

    def _kept_step(self, config: SessionConfig, group: Group) -> int:
        """Returns the step that a finished run has kept, or 0 if its checkpoint is gone or damaged."""
        step = read_summary(config.folder)["kept_step"]
        return 0 if self._checkpoints.faults(step, group) else step

    def _setup_key(self) -> str:
        """Returns the hash of the job's setup and the workers' environment. It is empty if they aren't alike."""
        everyones = set(self.trainer.group.gather([environment_key(environment_of(self.environment))]))
        return self.config.keys.setup and digest(self.config.keys.setup, *everyones) if len(everyones) == 1 else ""

    def _usable_reuse(self, setup_key: str, done: int) -> Reuse | None:
        """Returns what can be taken from another run after the step `done`, if anything can, and says so."""
        if not self.config.reuse or self._was_finished:
            return None
        reuse = in_this_environment(self.config.reuse, setup_key, environment_of(self.environment))
        if self.trainer.group.any(not all(keyed_progress(reuse.source, hop.step) for hop in reuse.hops)):
            reuse = replace(reuse, hops=(), why_no_more="a checkpoint of it has just been deleted")
        if done:  # a run that has left its job's course doesn't get back to it by another's steps
            own = keyed_progress(self._checkpoints, done)
            if (
                reuse.steps <= done
                or not own
                or own["setup_key"] != setup_key
                or read_record(self.config.folder).departures
            ):
                return None
        if self.trainer.group.leads:
            self._log.write("checkpoint", "state_change", message=reuse.message)
        return reuse if reuse.hops else None

    def _load_state(self, done: int, setup_key: str) -> TrainState:
        """Loads the checkpoint of the step `done`. A key that isn't the same any more is dropped for good."""
        validation_key = self.config.keys.validation
        if not done:
            return TrainState(setup_key=setup_key, steps_key=NO_STEPS, validation_key=validation_key)
        state = load_state(self.trainer, self._checkpoints.path(done))
        return replace(
            state,
            setup_key=setup_key if state.setup_key == setup_key else "",
            validation_key=validation_key if state.validation_key == validation_key else "",
        )

    def _begin(self, record: RunRecord, done: int, reached: int) -> None:
        """Records and logs the start of an attempt that has the step `done`, and trains after the step `reached`."""
        group = self.trainer.group
        record_environment(self.config, record, self.environment, done > 0, self._log, group)
        if not done:
            log_samples(self.config.tasks, self.trainer, self._log, "before")
        elif group.leads:
            self._log.write("checkpoint", "state_change", step=done, message=f"Resuming after step {done}.")
        self._host.begin(reached + 1)

    def _measure_link(self) -> Link | None:
        """Measures and logs the network's speed, if the workers are on several nodes."""
        group = self.trainer.group
        if len(set(group.gather([self._host.node]))) == 1:
            return None
        link = Link.measured(group, self.trainer.device.torch_device)
        if group.leads:
            self._log.write("system", "state_change", message=f"Each worker can send {link.gigabits:.3g} Gbit/s.")
        return link

    def _fill_start_logprobs(self, setup_key: str, done: int) -> dict[PlanName, StartLogprobs]:
        """Loads or computes the log-probabilities of the model before step 1, if the loss needs them."""
        source = self.config.reuse and self.config.reuse.source
        train, val = (
            StartLogprobs(
                self.config.folder,
                self._checkpoints.run_id,
                name,
                setup_key,
                StartLogprobs(source.folder, source.run_id, name) if source else None,
                has_steps=bool(done) or self._was_finished,
            )
            for name in ("mixed" if self.config.is_mixed else "train", "val")
        )

        def say(done: int, parts: int) -> None:
            if done * 10 // parts > (done - 1) * 10 // parts:
                self._log.write(
                    "trainer", "state_change", message=f"Log-probabilities at the start: {done / parts:.0%}"
                )

        if self.config.start_steps:
            train_steps, val_steps = self.config.start_steps
            with self._new_checkpointer(TrainState()) as stops:  # at step 0 it saves nothing, but it heeds a stop
                train.fill(self.trainer, train_steps, stops.between(self._host.steps("start")), say)
                val.fill(self.trainer, val_steps, stops.between(self._host.steps("val")))
        return {"train": train, "start": train, "val": val}

    def _new_checkpointer(self, state: TrainState) -> closing[Checkpointer]:
        timeout = self.config.cluster.timeout_minutes
        return closing(Checkpointer(self.trainer, state, self._checkpoints, self._host, self._log, timeout))

    def _measure(self, keeps_answers: bool = False) -> Metrics:
        """Validates the model as it is, outside the history."""
        folder = self.config.folder if keeps_answers else None
        scores = partial(task_metrics, self.config.tasks, self.trainer, folder)
        return validate(self.trainer, self.state.step, partial(self.planned_steps, "val"), scores)

    def _report(self, report: Report) -> None:
        """Writes what the loop has measured into the run's log and folder. The first worker does it for all."""
        self._checkpointer.visits.add(self.state.step, report.own_losses)
        if not self.trainer.group.leads:
            return
        metrics = self._method.shown(report.metrics)
        if report.kind == "validation":
            self._log.measured(metrics, self.config.has_val)
            write_row_losses(self.config.folder, int(metrics["step"]), report.losses)
            if alarm := new_alarm(self.state.history, self._method):
                self._log.warn(alarm)
        elif report.kind == "training_step":
            self._log.write(
                "trainer", report.kind, **metrics, peak_memory_mb=_peak_memory_mb(), key=self.state.steps_key
            )
            link = self._link if self.state.step == self._link_judged_at else None
            if warning := link and link.warning(self.trainer.reducer.sent, metrics["time_ms"] / 1000):
                self._log.warn(warning, "system")
        else:
            self._log.write("trainer", report.kind, **metrics)
        if report.answers:
            self._log.write("model", "inference", step=self.state.step, answers=report.answers)


def _peak_memory_mb() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // (2**20 if sys.platform == "darwin" else 2**10)

"""When a worker saves a checkpoint, and when it stops. All workers decide alike, between two steps."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from truetune.data.examples import Step
from truetune.errors import Stopped
from truetune.evaluation.scoring.attempt import ScorerError
from truetune.runs.checkpoints.store import Checkpoints
from truetune.runs.checkpoints.visits import VisitLog
from truetune.runs.checkpoints.writer import CheckpointWriter
from truetune.runs.event_log import EventLog
from truetune.session.host import Host
from truetune.train.state import TrainState
from truetune.train.trainer import Trainer

# How often to check for a stop request or a preemption notice; under Ray, each check calls an actor.
LISTEN_EVERY_S = 0.5


class Checkpointer:
    """Saves checkpoints when they are due, and stops the run on request. Every worker makes the same calls."""

    def __init__(
        self, trainer: Trainer, state: TrainState, store: Checkpoints, host: Host, log: EventLog, timeout_minutes: float
    ) -> None:
        self._trainer = trainer
        self._state = state
        self._checkpoints = store
        self._host = host
        self._log = log
        self._leads = trainer.group.leads
        self.visits = VisitLog(store.folder, trainer.group)
        self._writer = CheckpointWriter(trainer, store, timeout_minutes)
        self._unreported: int | None = None  # the step of a checkpoint that is being written
        self._saved = self._progress()
        self._saved_at = self._listened_at = time.monotonic()
        self._preempted: set[str] = set()

    def between(self, steps: Iterable[Step]) -> Iterator[Step]:
        """Yields the given steps, such as a validation's, and calls `save_or_stop` before each."""
        for step in steps:
            self.save_or_stop()
            yield step

    @contextmanager
    def around_scorers(self) -> Iterator[None]:
        """Saves a checkpoint if the block raises a ScorerError or Stopped, and then raises with advice on resuming.

        All workers raise those errors together, so all of them can take part in saving.
        """
        try:
            yield
        except ScorerError as error:
            self.save()
            go_on = f"Then run the same command again, and the run goes on after step {self._state.step}."
            raise ScorerError(f"{error} {go_on}", error.pin) from None
        except Stopped:
            self._stop()

    def save(self) -> None:
        """Saves, unless nothing has happened since the last checkpoint, and waits until it is written."""
        self._start_saving()
        self._finish_saving()

    def close(self) -> None:
        """Waits for any checkpoint that is being written."""
        self._writer.close()

    def _start_saving(self) -> None:
        """Starts to write a checkpoint in the background, unless there is nothing new to save."""
        if self._state.step == 0 or self._progress() == self._saved:
            return
        self._finish_saving()
        self._log.flush_to_disk()  # the steps up to here will never be logged again
        self.visits.save()
        self._writer.start(self._state)
        self._unreported, self._saved, self._saved_at = self._state.step, self._progress(), time.monotonic()

    def _finish_saving(self) -> None:
        """Waits for the checkpoint that is being written, if any, and reports it."""
        if self._unreported is None:
            return
        step, self._unreported = self._unreported, None
        try:
            seconds = self._writer.finish()
        except BaseException:
            self._saved = 0, 0  # so that the next call of `save` tries again
            raise
        path = self._checkpoints.path(step)
        if self._leads:
            self._log.write("checkpoint", "checkpoint", step=step, path=str(path), seconds=seconds)
        self._host.on_checkpoint(step, path)

    def _is_writing(self) -> bool:
        """Returns whether this worker is still writing a checkpoint. If the write has failed, raises why, once."""
        try:
            return self._writer.is_busy()
        except Exception:
            self._finish_saving()
            raise

    def _progress(self) -> tuple[int, int]:
        """Returns a value that changes whenever there is something new to save: a step, or a validation."""
        return self._state.step, len(self._state.history)

    def save_or_stop(self) -> None:
        """Starts a checkpoint if one is due. If the run has been asked to stop, saves and raises Stopped."""
        # Only the first worker's clock counts, or workers would disagree.
        now = time.monotonic()
        step = self._state.step
        settings = self._trainer.settings
        overdue = self._leads and now - self._saved_at >= 60 * settings.checkpoint_minutes
        listens = self._leads and now - self._listened_at >= LISTEN_EVERY_S
        stops = listens and self._host.should_stop()
        flags = [overdue, listens, stops, self._is_writing()]
        overdue, listens, stops, is_writing = map(bool, self._trainer.group.combine(flags))
        if not is_writing:
            self._finish_saving()
        if listens:
            self._listened_at = now
        # A step that is asked for, the best so far or a lasting one is saved only after its validation.
        is_asked_for = settings.checkpoint_every and step % settings.checkpoint_every == 0
        is_best = step == self._trainer.criterion.best_step(self._state.history)
        is_due = (is_asked_for or is_best or step in self._checkpoints.lasting) and not self._state.validation_pending
        if (listens and self._newly_preempted()) or (overdue and not is_writing) or is_due:
            self._start_saving()
        if stops:
            self._stop()

    def _stop(self) -> NoReturn:
        self.save()
        saved = f"after step {self._state.step}, which is saved" if self._state.step else "before the first step"
        raise Stopped(f"Stopped {saved}. Run the same command again to carry on.") from None

    def _newly_preempted(self) -> bool:
        """Returns whether some node has had a preemption notice since the last call, and warns if so."""
        nodes = self._host.preempted_nodes() - self._preempted
        if nodes and self._leads:
            self._log.warn("A worker's node is about to be taken away. Saving.", "system")
        self._preempted |= nodes
        return bool(nodes)

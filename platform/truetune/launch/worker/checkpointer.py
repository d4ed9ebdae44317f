"""When a worker saves a checkpoint, and when it stops. All workers decide alike, between two steps."""

import time
from collections.abc import Iterable, Iterator

import ray
import ray.train

from truetune.data.packs import Step
from truetune.distributed.group import ALONE, Group
from truetune.distributed.reducer import sum_over_workers
from truetune.errors import Stopped
from truetune.launch.worker.config import WorkerConfig
from truetune.runs.checkpoints import Checkpoints
from truetune.runs.event_log import EventLog
from truetune.train.state import TrainState, save_state
from truetune.train.trainer import Trainer

LISTEN_EVERY_S = 0.5  # for a stop or a preemption notice; each costs a call to an actor


class Checkpointer:
    def __init__(
        self,
        config: WorkerConfig,
        checkpoints: Checkpoints,
        trainer: Trainer,
        progress: TrainState,
        log: EventLog,
        group: Group,
    ) -> None:
        self._train, self._coordinator = config.job.train, config.coordinator
        self._checkpoints, self._learner, self._progress, self._log = checkpoints, trainer, progress, log
        self._leads = group.leads
        self._writers = group if trainer.loaded.sharded else ALONE  # unsharded, every worker holds the same state
        self._saved = self._state()
        self._saved_at = self._listened_at = time.monotonic()
        self._preempted: set[str] = set()

    def between(self, steps: Iterable[Step]) -> Iterator[Step]:
        """The same steps, of training or of validation, with a chance to save or stop before each."""
        for step in steps:
            self._pause()
            yield step

    def save(self) -> None:
        """Saves, unless nothing has happened since the last checkpoint."""
        step, started = self._progress.step, time.monotonic()
        if step == 0 or self._state() == self._saved:
            return
        checkpoint = None
        self._log.flush_to_disk()  # the steps up to here will never be logged again
        if self._leads or self._learner.loaded.sharded:
            with self._checkpoints.new(step, self._writers) as folder:
                save_state(self._learner, self._progress, folder)
        if self._leads:
            self._checkpoints.thin_out(step, self._progress.val_losses)
            path = self._checkpoints.path(step)
            self._log.write("checkpoint", "checkpoint", step=step, path=str(path), seconds=time.monotonic() - started)
            checkpoint = ray.train.Checkpoint(path.address, path.filesystem)
        ray.train.report({"step": step}, checkpoint, checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD)
        self._saved, self._saved_at = self._state(), time.monotonic()

    def _state(self) -> tuple[int, int]:
        return self._progress.step, len(self._progress.history)

    def _pause(self) -> None:
        # Only the first worker's clock counts, or workers would disagree.
        now = time.monotonic()
        overdue = self._leads and now - self._saved_at >= 60 * self._train.checkpoint_minutes
        listens = self._leads and now - self._listened_at >= LISTEN_EVERY_S
        stops = listens and ray.get(self._coordinator.stopping.remote())
        overdue, listens, stops = map(bool, sum_over_workers([overdue, listens, stops]))
        if listens:
            self._listened_at = now
        if stops or overdue or (listens and self._newly_preempted()) or self._is_landmark():
            self.save()
        if stops:
            step = self._progress.step
            saved = f"after step {step}, which is saved" if step else "before the first step"
            raise Stopped(f"Stopped {saved}. Run the same command again to carry on.")

    def _is_landmark(self) -> bool:
        """A step that the job asks to save, or the best so far. Either waits for its validation."""
        step, every = self._progress.step, self._train.checkpoint_every
        if self._progress.owes_validation:
            return False
        return bool(every and step % every == 0) or step == self._progress.best_step

    def _newly_preempted(self) -> bool:
        notice = ray.train.get_preemption_info()
        nodes = set(notice.preempted_node_ids if notice else ()) - self._preempted
        if nodes and self._leads:
            self._log.write("system", "warning", message="A worker's node is about to be taken away. Saving.")
        self._preempted |= nodes
        return bool(nodes)

"""Writes checkpoints on a thread, while training goes on."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

from truetune.runs.checkpoints.store import Checkpoints
from truetune.train.state import Snapshot, TrainState
from truetune.train.trainer import Trainer


class CheckpointWriter:
    """Writes one checkpoint at a time. Every worker makes one, and makes the same calls of `start` and `finish`."""

    def __init__(self, trainer: Trainer, checkpoints: Checkpoints, timeout_minutes: float) -> None:
        self._trainer, self._checkpoints = trainer, checkpoints
        self._group = trainer.model.placement.shard_group.for_another_thread(timeout_minutes)
        self._writes = trainer.group.leads or trainer.model.placement.is_sharded  # else all hold the same state
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[float] | None = None

    def start(self, state: TrainState) -> None:
        """Starts to write the trainer's state as it is now. The checkpoint before must have been finished."""
        if self._writes:
            started, is_read = time.monotonic(), threading.Event()
            if self._trainer.device.torch_device.type == "cpu":  # where a copy would cost half as much memory again
                self._trainer.before_update = is_read.wait
            snapshot = Snapshot.of(self._trainer, state)
            by_step = self._trainer.criterion.costs(state.history)
            self._writing = self._thread.submit(self._write, snapshot, state.step, by_step, is_read, started)

    def is_busy(self) -> bool:
        """Returns whether this worker is still writing. If the writing has failed, raises its error."""
        if self._writing and self._writing.done():
            self._writing.result()
            return False
        return self._writing is not None

    def finish(self) -> float:
        """Waits until this worker's part is written, and returns how many seconds that took in all."""
        writing, self._writing = self._writing, None
        return writing.result() if writing else 0.0

    def close(self) -> None:
        """Waits for any checkpoint that is being written, whether or not that succeeds."""
        self._thread.shutdown()

    def _write(
        self, snapshot: Snapshot, step: int, by_step: dict[int, float], is_read: threading.Event, started: float
    ) -> float:
        with ExitStack() as checkpoint:
            try:
                snapshot.write(checkpoint.enter_context(self._checkpoints.new(step, self._group)))
            finally:
                is_read.set()
        if self._group.leads:
            self._checkpoints.thin_out(step, by_step, self._trainer.settings.keep == "best")
        return time.monotonic() - started

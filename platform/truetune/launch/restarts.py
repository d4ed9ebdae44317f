"""Keeps Ray Train from restarting the workers after an error that would only recur. This runs in its controller."""

from contextlib import closing, suppress
from typing import Any

import ray.train

from truetune.errors import StorageError, first_line
from truetune.launch.worker.config import WorkerConfig
from truetune.runs.event_log import EventLog
from truetune.runs.failure import lasting_cause


class RestartsOnlyIfItHelps(ray.train.UserCallback):
    """A Ray Train callback that ends the run after an error that would recur, and logs any other loss of workers."""

    def __init__(self, config: WorkerConfig) -> None:
        self._folder = config.session.folder
        self._coordinator = config.coordinator

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        for error in worker_exceptions.values():
            # Ray Train restarts the workers after any error of theirs, but gives up if a callback raises.
            if cause := lasting_cause(error, self._folder):
                raise cause
        self._coordinator.end.remote()
        with suppress(OSError, StorageError):
            logs = self._folder.attempt_logs(max(1, self._folder.last_attempt()))
            # Each loss gets a new log file: an object store can't append, and workers can be lost twice in one
            # attempt's folder.
            earlier = len(list(logs.glob("controller*.jsonl")))
            with closing(EventLog(logs, f"controller-{earlier + 1}" if earlier else "controller")) as log:
                log.write("system", "warning", message=f"{describe_loss(worker_exceptions)}.")


def describe_loss(failures: dict[int, Exception]) -> str:
    """Returns a sentence on why the workers failed.

    If a worker died, the sentence names that one, since the other workers' errors are only consequences.
    """
    for rank, error in failures.items():
        if hasattr(error, "health_check_failure"):
            return f"Worker {rank} was lost"
    rank, error = next(iter(failures.items()))
    cause = getattr(error, "cause", error)  # a Ray task's error begins with process and actor ids
    return f"Worker {rank} failed: {first_line(cause)}"

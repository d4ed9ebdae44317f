"""Keeps Ray Train from restarting the workers after an error that would only recur. This runs in its controller."""

from contextlib import closing, suppress
from typing import Any

import ray.train

from truetune.errors import StorageError, first_line
from truetune.launch.worker.config import WorkerConfig
from truetune.runs.event_log import EventLog
from truetune.runs.failure import lasting_cause


class RestartsOnlyIfItHelps(ray.train.UserCallback):
    def __init__(self, config: WorkerConfig) -> None:
        self._folder, self._coordinator = config.session.folder, config.coordinator

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        for error in worker_exceptions.values():
            # Ray Train restarts workers after any error of theirs, but after none of a callback's.
            if cause := lasting_cause(error, self._folder):
                raise cause
        self._coordinator.end.remote()
        with suppress(OSError, StorageError):
            logs = self._folder.attempt_logs(max(1, self._folder.last_attempt()))
            # An object can't be appended to, and workers can be lost twice before they log anything.
            earlier = len(list(logs.glob("controller*.jsonl")))
            with closing(EventLog(logs, f"controller-{earlier + 1}" if earlier else "controller")) as log:
                log.write("system", "warning", message=f"{describe_loss(worker_exceptions)}.")


def describe_loss(failures: dict[int, Exception]) -> str:
    """Returns a sentence on why the workers failed. It names one that died, if any: the others' errors follow."""
    for rank, error in failures.items():
        if hasattr(error, "health_check_failure"):
            return f"Worker {rank} was lost"
    rank, error = next(iter(failures.items()))
    cause = getattr(error, "cause", error)  # a Ray task's error begins with process and actor ids
    return f"Worker {rank} failed: {first_line(cause)}"

"""A Ray actor through which the driver, the workers and Ray Data share a little state while a run trains."""

from collections import Counter
from typing import Any

import ray


class Coordinator:
    """Holds the step that the workers start from, whether they should stop, and counts of retries."""

    def __init__(self) -> None:
        self._first_step: int | None = None  # None while no workers are training
        self._stopping = False
        self._counts = Counter[str]()

    def count(self, name: str) -> int:
        """Adds one to the counter with this name, and returns its new value."""
        self._counts[name] += 1
        return self._counts[name]

    def begin(self, first_step: int) -> None:
        """Notes that the workers are training, from this step on."""
        self._first_step = first_step

    def end(self) -> None:
        """Notes that the workers have been lost, so none is training."""
        self._first_step = None

    def first_step(self) -> int | None:
        """Returns the step that the current workers started from, or None if none is training."""
        return self._first_step

    def stop(self) -> bool:
        """Asks the workers to save and stop. Returns False if no workers are training."""
        self._stopping = True
        return self._first_step is not None

    def stopping(self) -> bool:
        """Returns whether `stop` has been called."""
        return self._stopping


def on_this_node(kind: type) -> Any:
    """Starts the class `kind` as an actor on the driver's node, so that losing a worker's node can't kill it."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return ray.remote(num_cpus=0, label_selector=here, max_restarts=-1, max_task_retries=-1)(kind).remote()

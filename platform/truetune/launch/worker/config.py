"""What the driver tells every worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from truetune.job.schema import Cluster
from truetune.preflight.tasks import RunTasks
from truetune.runs.environment import Environment
from truetune.runs.folder import RunFolder
from truetune.train.config import TrainerConfig


@dataclass(frozen=True)
class WorkerConfig:
    trainer: TrainerConfig
    cluster: Cluster  # with its workers and GPUs filled in
    folder: RunFolder
    coordinator: Any  # a handle to the Coordinator actor
    tasks: RunTasks
    has_val: bool  # if not, a sample of the train rows is measured in its place
    reference_steps: tuple[int, int] | None = None  # of training and of validation, if the loss has a reference
    memory_advice: str | None = None  # for when a worker runs out of it
    cache_environments: Sequence[Environment] = ()  # those that the teacher cache was computed in
    pause_at: int | None = None  # a step after which the workers save, validate and end, for a sweep to judge

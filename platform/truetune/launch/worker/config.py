"""What the driver tells every worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray

from truetune.data.plan import Plan
from truetune.data.teacher_cache import TopKFormat
from truetune.job.base_model import ModelFiles
from truetune.job.schema import Job
from truetune.preflight.samples import Sample
from truetune.runs.environment import Environment
from truetune.runs.folder import RunFolder


@dataclass(frozen=True)
class WorkerConfig:
    job: Job  # resolved
    base: ModelFiles
    folder: RunFolder
    plan: "ray.ObjectRef[Plan]"
    longest: int  # the longest example's length
    coordinator: Any  # a handle to the Mailbox actor
    teacher: ModelFiles | None = None
    lessons: TopKFormat | None = None  # if the teacher is cached, and then workers never load it
    samples: Sequence[Sample] = ()
    cache_environments: Sequence[Environment] = ()  # what the cache was computed with

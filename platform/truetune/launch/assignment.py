"""What the driver tells every worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray

from truetune.data.lessons import LessonFormat
from truetune.data.plan import Plan
from truetune.data.samples import Sample
from truetune.job.base_model import BaseModel
from truetune.job.schema import Job
from truetune.runs.conditions import Conditions
from truetune.runs.folder import RunFolder


@dataclass(frozen=True)
class Assignment:
    job: Job  # resolved
    base: BaseModel
    folder: RunFolder
    plan: "ray.ObjectRef[Plan]"
    longest: int  # the longest example's length
    mailbox: Any  # a handle to the Mailbox actor
    teacher: BaseModel | None = None
    lessons: LessonFormat | None = None  # if the teacher is cached, and then workers never load it
    samples: Sequence[Sample] = ()
    cache_conditions: Sequence[Conditions] = ()  # what the cache was computed with

"""What the driver tells every worker."""

from dataclasses import dataclass
from typing import Any

import ray

from truetune.data.plan import Plan
from truetune.job.base_model import BaseModel
from truetune.job.schema import Job
from truetune.runs.folder import RunFolder


@dataclass(frozen=True)
class Assignment:
    job: Job  # resolved
    base: BaseModel
    folder: RunFolder
    plan: "ray.ObjectRef[Plan]"
    longest: int  # the longest example's length
    mailbox: Any  # a handle to the Mailbox actor

"""The keys that follow from a job: hashes of all that its weights, and its validations, depend on.

A step's key has two parts. The setup is all that is the same in every step, to which the workers add their environment.
The other part, in `train/step_keys.py`, covers each step's examples and rate.
"""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from truetune.data.randomness import digest
from truetune.job.schema import Job
from truetune.preflight.planning import PlannedRun
from truetune.runs.record import read_record

# The entries of a run's identity that reach the weights only through the steps' examples and rates, or not at all. Any
# other is part of the setup, so a new key of the job is safe without a thought.
NOT_SETUP = re.compile(
    r"data\.(train|val)\..*|data\.(max_seq_len|overlength|seen_prompts)|eval\..*|model\.dtype"
    r"|train\.(epochs|max_steps|shuffle|eval_every|keep|patience|best_by|best_by\.better)"
    r"|train\.(learning_rate|lr_scheduler|lr_min_factor|decay_steps|warmup_steps|warmup_ratio)"
)


@dataclass(frozen=True)
class RunKeys:
    setup: str = ""  # empty if the job names no bytes
    validation: str = ""

    @staticmethod
    def of(planned: PlannedRun) -> "RunKeys":
        """Returns the keys of a run that is on record. Any teacher cache must have been filled."""
        inputs, job, data = planned.inputs, planned.job, planned.data
        settings = sorted(setup_settings(inputs.identity, job).items())
        drawn = (
            read_record(inputs.folder).start if job.model.from_scratch else None
        )  # by the driver, and not the workers
        start = [sha256 for name, sha256 in (drawn or {}).items() if name.endswith(".safetensors")]
        setup = digest(settings, start, data.trained_tokens, data.teacher_ends, inputs.base.peft_targets)
        plan, task = data.validation, data.tasks.task
        content = plan.examples.content_of(np.arange(len(plan.examples)))
        rows = [content, plan.batch_size, plan.stages, "val" in data.indexes]
        scorers = task.scorers and ([(each.name, each.pin) for each in task.scorers.each], task.scorers.pattern)
        answers = [
            scorers,
            task.max_new_tokens,
            job.sampler.cache_gib,
            [each.to_json() for each in data.tasks.questions],
        ]
        return RunKeys(setup if job.train.exact else "", digest(rows, answers))


def setup_settings(identity: dict[str, Any], job: Job) -> dict[str, Any]:
    """Returns the settings and pins that are the same in every step of a run. `job` has its defaults filled in."""
    settings = {key: value for key, value in (identity | job.identity()).items() if not NOT_SETUP.fullmatch(key)}
    if not job.method.rollouts:  # then only validations sample
        settings.pop("sampler.cache_gib", None)
    return {
        key: float(value) if type(value) is int and abs(value) < 2**53 else value for key, value in settings.items()
    }

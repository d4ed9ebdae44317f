"""Foresees, before the workers start, whether a job will multiply in bf16 on CPUs."""

from collections.abc import Mapping
from typing import Any

from truetune.job.schema import Job


def expects_bf16_on_cpu(job: Job, recorded: Mapping[str, Any] | None = None) -> bool:
    """Returns whether workers on machines like this one would run the job on CPUs, in bf16.

    `recorded` is the device that a resumed run began with. `choose_device` makes the real choice, on each worker.
    """
    from truetune.model.device import uses_bf16_on_cpu  # it imports torch

    if _is_for_gpus(job):
        return False
    bf16, _ = uses_bf16_on_cpu(job.train.precision, recorded or {})
    return bf16


def describe_precision(job: Job, recorded: Mapping[str, Any] | None = None) -> str:
    """Returns the precision that such workers would train in, with the reason if the job asks for another."""
    asked = job.train.precision
    if _is_for_gpus(job):
        return "bf16 on a GPU that has it, else fp16" if asked == "auto" else asked
    found = "bf16" if expects_bf16_on_cpu(job, recorded) else "fp32"
    if asked in ("auto", found):
        return found
    if asked == "fp16":
        return "fp32, since fp16 needs CUDA"
    return "fp32, which the run began in" if recorded else "fp32, since this processor lacks bf16"


def _is_for_gpus(job: Job) -> bool:
    from truetune.model.gpus import uses_gpu  # it imports torch

    return uses_gpu(job.cluster.gpus_per_worker)

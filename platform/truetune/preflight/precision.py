"""Foresees, before the workers start, whether a job will multiply in bf16 on CPUs."""

from collections.abc import Mapping
from typing import Any

from truetune.job.schema import Job


def expects_bf16_on_cpu(job: Job, recorded: Mapping[str, Any] | None = None) -> bool:
    """Returns whether workers on machines like this one would run the job on CPUs, in bf16.

    `recorded` is the device that a resumed run began with. `choose_device` makes the real choice, on each worker.
    """
    from truetune.kernels.table import has_bf16  # these import torch
    from truetune.model.device import count_gpus

    gpus = count_gpus() if job.cluster.gpus_per_worker is None else job.cluster.gpus_per_worker
    if gpus or job.train.precision not in ("auto", "bf16"):
        return False
    if recorded and recorded.get("type") == "cpu":
        return recorded.get("precision") == "bf16"
    return has_bf16()

"""Measures the network between the workers' nodes, and tells whether it limits a step."""

import time
from dataclasses import dataclass

import torch

from truetune.distributed.group import Group

TRIAL_BYTES = {"cpu": 2**24, "cuda": 2**28}
LIMITING_SHARE = 0.5  # of a step's time


@dataclass(frozen=True)
class Link:
    """How fast each worker can send while all of them do."""

    bytes_per_second: float

    @staticmethod
    def measured(group: Group, device: torch.device) -> "Link":
        """Times an all-reduce among the group's workers, all of which must call this."""
        kind = "cuda" if device.type == "cuda" else "cpu"
        values = torch.zeros(TRIAL_BYTES[kind] // 4, device=kind)
        seconds = []
        for _ in range(3):  # the first also waits for the slowest worker, and opens the connections
            started = time.perf_counter()
            group.all_reduce(values)[0].item()
            seconds.append(time.perf_counter() - started)
        return Link(2 * others_share(group) * values.nbytes / min(seconds))

    @property
    def gigabits(self) -> float:
        return 8 * self.bytes_per_second / 1e9

    def warning(self, sent: float, step_seconds: float) -> str | None:
        """Returns a warning if sending a step's `sent` bytes takes most of its time."""
        seconds = sent / self.bytes_per_second
        if seconds < LIMITING_SHARE * step_seconds:
            return None
        return (
            f"The network limits this run. Each worker sends {sent / 1e9:.3g} GB in a step, at {self.gigabits:.3g} "
            f"Gbit/s, which takes {seconds:.3g} s of the step's {step_seconds:.3g} s. Use fewer nodes, or give them "
            "EFA or InfiniBand. With NCCL_DEBUG=INFO, the workers' logs name the network that GPUs use."
        )


def others_share(group: Group) -> float:
    """Returns the share of a tensor that each worker sends to gather it, or to reduce and scatter it."""
    return (group.size - 1) / group.size

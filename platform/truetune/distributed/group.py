"""`Group`, a small wrapper of torch.distributed's collective calls that also works for a single process.

torch is imported on first use, so code that only checks a checkpoint doesn't load it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    """A set of workers that communicate: all of torch.distributed's, or this process alone.

    The methods that communicate are collective: every member must make the same calls in the same order.
    """

    rank: int = 0
    size: int = 1
    handle: Any = None  # torch's process group, if not the default

    @staticmethod
    def world() -> "Group":
        """Returns the group of all workers if torch.distributed is initialised, and otherwise this process alone."""
        dist = _torch().distributed
        return Group(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else ALONE

    @property
    def leads(self) -> bool:
        """Whether this worker has rank 0."""
        return self.rank == 0

    def for_another_thread(self, timeout_minutes: float) -> "Group":
        """Returns a new group of the same workers, for use on a background thread. Every member must call this.

        The new group has its own gloo process group, so its calls are never matched with those of the main thread.
        """
        if self.size == 1:
            return self
        timeout = timedelta(minutes=timeout_minutes)  # a new process group doesn't inherit the timeout
        return replace(self, handle=_torch().distributed.new_group(backend="gloo", timeout=timeout))

    def all_reduce(self, tensor: T, op: str = "SUM") -> T:
        """Reduces the members' tensors in place with `op`, the name of a torch `ReduceOp`, and returns the tensor."""
        if self.size > 1:
            dist = _torch().distributed
            dist.all_reduce(tensor, getattr(dist.ReduceOp, op), self.handle)
        return tensor

    def combine(self, counts: Sequence[int], op: str = "SUM") -> list[int]:
        """Returns the element-wise sum of the members' lists of integers, or with `op="MAX"` their maximum."""
        torch = _torch()
        # A process group that the user made may have only NCCL, which can't reduce tensors on the CPU.
        on_gpu = self.size > 1 and torch.distributed.get_backend(self.handle) == "nccl"
        return self.all_reduce(torch.tensor(counts, dtype=torch.int64, device="cuda" if on_gpu else "cpu"), op).tolist()

    def any(self, flag: object) -> bool:
        """Returns whether `flag` is true on at least one member."""
        return self.combine([bool(flag)]) != [0]

    def gather(self, items: list[T]) -> list[T]:
        """Returns the members' lists of picklable items joined into one, in the order of their ranks."""
        gathered = [items] * self.size
        if self.size > 1:
            _torch().distributed.all_gather_object(gathered, items, self.handle)
        return [item for some in gathered for item in some]

    def wait(self) -> None:
        """Blocks until every member has called `wait`."""
        self.gather([])


ALONE = Group()


def _torch() -> Any:
    import torch

    return torch

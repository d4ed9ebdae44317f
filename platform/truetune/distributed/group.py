"""The processes that write or check a checkpoint together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    gather: Callable[[list[Any]], list[Any]] = list  # everyone's texts, once everyone has called it

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def wait(self) -> None:
        self.gather([])


ALONE = Group()

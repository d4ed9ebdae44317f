"""What a worker needs from the place where it runs. `launch/worker/` has Ray's version, and this module the other."""

import os
import socket
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import pyarrow as pa

from truetune.data.examples import Step
from truetune.data.shares import TokenTables, gather_share, read_steps
from truetune.distributed.group import Group
from truetune.job.schema import Split
from truetune.preflight.checked_data import CheckedData, PlanName
from truetune.storage.location import Location

STEPS_AT_ONCE = 16  # that are gathered from the token tables together


class Host(Protocol):
    @property
    def node(self) -> str:
        """Names this machine in a message, as in "the node 10.0.0.7 (gpu-3)"."""

    @property
    def is_first_on_node(self) -> bool:
        """Whether this worker fetches the models for its machine."""

    def begin(self, first_step: int) -> None:
        """Is told where training goes on. Every worker calls it once, before it asks for any steps."""

    def steps(self, plan: PlanName, first: int = 1) -> Iterable[Step]:
        """Returns this worker's share of a plan's steps, from the number `first` on."""

    def should_stop(self) -> bool:
        """Returns whether someone has asked the run to save and stop."""

    def preempted_nodes(self) -> set[str]:
        """Returns the nodes that are about to be taken away. Every worker calls it together."""

    def on_checkpoint(self, step: int, path: Location) -> None:
        """Is told of each checkpoint once it is written. Every worker calls it together."""


@dataclass(frozen=True)
class LocalHost:
    """A program of the user's, in which each worker holds the token tables itself."""

    data: CheckedData
    tables: Mapping[Split, TokenTables]
    group: Group

    @staticmethod
    def of(data: CheckedData, tables: Mapping[Split, Sequence[pa.Table]], group: Group) -> "LocalHost":
        return LocalHost(data, {split: TokenTables(each, map(len, each)) for split, each in tables.items()}, group)

    @property
    def node(self) -> str:
        return f"the machine {socket.gethostname()}"

    @property
    def is_first_on_node(self) -> bool:
        return self.group.size == 1 or os.environ.get("LOCAL_RANK", "0") == "0"  # Ray Train and torchrun set it

    def begin(self, first_step: int) -> None:
        pass

    def steps(self, plan: PlanName, first: int = 1) -> Iterator[Step]:
        whole, split = self.data.plans[plan]
        cache = self.data.caches.get(split)
        planned = whole.steps(first)
        while some := list(islice(planned, STEPS_AT_ONCE)):
            share = gather_share(
                some, self.tables[split], self.group.rank, self.group.size, cache.read if cache else None
            )
            yield from read_steps(share)

    def should_stop(self) -> bool:
        return False  # the program stops by leaving its loop

    def preempted_nodes(self) -> set[str]:
        return set()

    def on_checkpoint(self, step: int, path: Location) -> None:
        pass

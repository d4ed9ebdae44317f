"""Carries a sharded gradient to the workers that own it, as the floats that it is.

The owner rounds each worker's share to fixed point and adds it, which gives the bytes that a reduce-scatter of the
integers would, for a quarter of the traffic in bf16.
"""

import socket
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from truetune import compat
from truetune.distributed.group import Group

MOST_FLOATS_PER_NODE = 4  # more workers' bf16 is larger than their int64 sum, so then only that leaves a node


class Exchange:
    """Runs in the background: each call of `advance` takes every transfer one stage on. Every worker makes one."""

    def __init__(self, group: Group, add: Callable[[Tensor, Tensor], None]) -> None:
        """`add(total[N], values[K, N])` adds each row."""
        self._add, self._under_way = add, list[Iterator[bool]]()
        self._nodes = _crowded_nodes(group.gather([socket.gethostname()]))
        self._inside: Any = None  # the workers of this node, or all
        self._across: Any = None  # this worker's counterpart on each node
        if self._nodes > 1:
            each = group.size // self._nodes
            self._inside, _ = dist.new_subgroups(each)
            self._across, _ = dist.new_subgroups_by_enumeration([list(range(n, group.size, each)) for n in range(each)])

    def start(self, shares: Tensor, total: Tensor) -> None:
        """Starts to add each row of shares[W, N] to the total[N] of the worker of that rank."""
        transfer = self._transfer(shares, total)
        next(transfer)
        self._under_way.append(transfer)

    def advance(self) -> None:
        self._under_way = [transfer for transfer in self._under_way if next(transfer, False)]

    def finish(self) -> None:
        while self._under_way:
            self.advance()

    def _transfer(self, shares: Tensor, total: Tensor) -> Iterator[bool]:
        # A row for each worker of this node, with the shares of its counterparts on all nodes.
        shares = shares.view(self._nodes, -1, len(total)).transpose(0, 1).flatten(1).contiguous()
        received = torch.empty_like(shares)
        work: Any = dist.all_to_all_single(received, shares, group=self._inside, async_op=True)
        yield True
        work.wait()
        if self._nodes == 1:
            self._add(total, received)
            return
        of_node, summed = total.new_zeros(received.shape[1]), torch.empty_like(total)
        self._add(of_node, received)
        del shares, received
        work = compat.reduce_scatter(summed, of_node, group=self._across, async_op=True)
        yield True
        work.wait()
        total.add_(summed)


def _crowded_nodes(hosts: list[str]) -> int:
    """Returns the number of nodes, if each has as many workers, of neighbouring ranks, and enough. Else 1."""
    nodes = list(dict.fromkeys(hosts))
    each = len(hosts) // len(nodes)
    is_regular = hosts == [host for host in nodes for _ in range(each)]
    return len(nodes) if is_regular and each > MOST_FLOATS_PER_NODE else 1

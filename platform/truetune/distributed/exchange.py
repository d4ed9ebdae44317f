"""Sends each part of a sharded gradient to the worker that owns it, where it is added to the step's sum.

The parts travel as floats, and the owner rounds each to fixed point before adding it. That gives the same bytes as a
reduce-scatter of the int64 values would, with a quarter of the traffic in bf16.
"""

import socket
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from truetune import compat
from truetune.distributed.group import Group

# The most workers on a node for which floats go straight to other nodes. The bf16 gradients of more than 4 workers
# are larger than their int64 sum, so such a node adds them up first and sends only the sum.
MOST_FLOATS_PER_NODE = 4


class Exchange:
    """The gradient transfers that one worker has under way, which run while the backward pass goes on.

    `start` begins a transfer, `advance` moves every transfer on by one stage, and `finish` completes them all. Every
    worker makes an Exchange, and makes the same calls on it.
    """

    def __init__(self, group: Group, add: Callable[[Tensor, Tensor], None]) -> None:
        """`add(total[N], values[K, N])` is the function that adds each row of received values to a total."""
        self._add = add
        self._under_way: list[Iterator[bool]] = []
        self._nodes = _crowded_nodes(group.gather([socket.gethostname()]))
        self._inside: Any = None  # the process group of this node's workers; None means all workers
        self._across: Any = None  # the process group of the workers with this one's local rank, one on each node
        if self._nodes > 1:
            per_node = group.size // self._nodes
            counterparts = [list(range(local_rank, group.size, per_node)) for local_rank in range(per_node)]
            self._inside, _ = dist.new_subgroups(per_node)
            self._across, _ = dist.new_subgroups_by_enumeration(counterparts)

    def start(self, shares: Tensor, total: Tensor) -> None:
        """Starts a transfer that adds row `r` of shares[workers, N] to the total[N] of the worker of rank `r`."""
        transfer = self._transfer(shares, total)
        next(transfer)
        self._under_way.append(transfer)

    def advance(self) -> None:
        """Waits for the current stage of each transfer, and starts its next stage if it has one."""
        self._under_way = [transfer for transfer in self._under_way if next(transfer, False)]

    def finish(self) -> None:
        """Completes every transfer, so that the totals include all that was sent."""
        while self._under_way:
            self.advance()

    def _transfer(self, shares: Tensor, total: Tensor) -> Iterator[bool]:
        """Runs one transfer, yielding after it starts each asynchronous stage.

        The first stage is an all-to-all of floats. If nodes sum before they send, that stays inside each node, and a
        second stage reduce-scatters the nodes' sums.
        """
        # Regroup into a row for each local rank, which holds the shares for that local rank on every node.
        shares = shares.view(self._nodes, -1, len(total)).transpose(0, 1).flatten(1).contiguous()
        received = torch.empty_like(shares)
        work: Any = dist.all_to_all_single(received, shares, group=self._inside, async_op=True)
        yield True
        work.wait()
        if self._nodes == 1:
            self._add(total, received)
            return
        node_sum = total.new_zeros(received.shape[1])
        summed = torch.empty_like(total)
        self._add(node_sum, received)
        del shares, received
        work = compat.reduce_scatter(summed, node_sum, group=self._across, async_op=True)
        yield True
        work.wait()
        total.add_(summed)


def _crowded_nodes(hosts: list[str]) -> int:
    """Returns the number of nodes if each should sum its workers' gradients before sending them, and otherwise 1.

    `hosts` has each worker's host name, by rank. Nodes sum first only if all have the same number of workers, that
    number is over MOST_FLOATS_PER_NODE, and each node's ranks are consecutive.
    """
    nodes = list(dict.fromkeys(hosts))
    per_node = len(hosts) // len(nodes)
    is_regular = hosts == [host for host in nodes for _ in range(per_node)]
    return len(nodes) if is_regular and per_node > MOST_FLOATS_PER_NODE else 1

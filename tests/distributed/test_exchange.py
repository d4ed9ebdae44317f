"""A sharded gradient's way to its owners, on four processes that pass for one node or for two."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

from truetune.distributed import exchange
from truetune.distributed.group import Group
from truetune.kernels.torch_ops import add_fixed_point

WORKERS, LENGTHS, SCALE = 4, (5, 1, 64), 2.0**44


def shares_of(rank, length):
    return torch.randn(WORKERS, length, generator=torch.Generator().manual_seed(100 * rank + length)).bfloat16()


def work(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"], exchange.MOST_FLOATS_PER_NODE = "lo", 1
    dist.init_process_group("gloo", f"file://{folder}/group", world_size=WORKERS, rank=rank)
    for per_node in (4, 2):
        rows = set()

        def add(total, values, rows=rows):
            rows.add(len(values))
            add_fixed_point(total, values, SCALE)

        with mock.patch("socket.gethostname", return_value=f"node-{rank // per_node}"):
            transfers = exchange.Exchange(Group.world(), add)
        totals = [torch.full([length], 7) for length in LENGTHS]
        for total in totals:  # so that several are under way, at different stages
            transfers.advance()
            transfers.start(shares_of(rank, len(total)), total)
        transfers.finish()
        torch.save((totals, list(rows)), folder / f"{per_node}-{rank}")
    dist.barrier()
    os._exit(0)  # gloo's threads may abort Python's own way out


def test_each_worker_gets_the_sum_of_its_shares_on_any_number_of_nodes(tmp_path):
    torch.multiprocessing.spawn(work, (tmp_path,), nprocs=WORKERS)
    for rank in range(WORKERS):
        columns = [torch.stack([shares_of(other, n)[rank] for other in range(WORKERS)], 1).tolist() for n in LENGTHS]
        expected = [[7 + sum(round(x * SCALE) for x in column) for column in each] for each in columns]
        for per_node in (4, 2):
            totals, rows = torch.load(tmp_path / f"{per_node}-{rank}")
            assert ([total.tolist() for total in totals], rows) == (expected, [per_node])


@pytest.mark.parametrize(
    ("hosts", "nodes"), [("aaaaabbbbb", 2), ("aaaabbbb", 1), ("ababababab", 1), ("aaaaaabbbbb", 1), ("aaaaa", 1)]
)
def test_only_nodes_that_are_alike_and_crowded_sum_before_they_send(hosts, nodes):
    assert exchange._crowded_nodes(list(hosts)) == nodes

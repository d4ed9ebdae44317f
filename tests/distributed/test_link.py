"""Two workers that take themselves for two nodes measure their link, and say when it limits them."""

import os
from unittest import mock

import torch
import torch.distributed as dist

from tests import sessions, tiny
from truetune.distributed.link import Link
from truetune.session.host import LocalHost


def work(rank, job):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{job.parent}/group", world_size=2, rank=rank)
    with sessions.OPEN:
        sessions.train(sessions.begin(job, "output=one-node"), 3)
        with mock.patch.object(LocalHost, "node", f"node {rank}"):
            sessions.train(sessions.begin(job, "output=quick"), 3)
            with mock.patch.object(Link, "measured", lambda *_: Link(bytes_per_second=1000)):
                sessions.train(sessions.begin(job, "output=slow"), 4)


def test_a_run_says_when_the_link_is_its_limit(tmp_path, llama):
    torch.multiprocessing.spawn(work, (tiny.write_job(tmp_path, llama, tiny.rows(40), lora={"r": 2}),), nprocs=2)
    one_node, quick, slow = (
        (tmp_path / name / "logs/attempt-001/worker-0.jsonl").read_text() for name in ("one-node", "quick", "slow")
    )
    assert "Gbit/s" not in one_node and "Gbit/s" in quick
    assert (quick.count("The network limits"), slow.count("The network limits")) == (0, 1)

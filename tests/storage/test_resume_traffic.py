"""Checkpoints in several parts, what a resume downloads, and what the workers' timeout covers."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from safetensors.torch import load_file, save

from tests import sessions, tiny
from truetune.distributed.group import Group
from truetune.distributed.shards import whole
from truetune.job.base_model import find_model, hash_model
from truetune.job.schema import Model
from truetune.runs.checkpoints.store import Checkpoints
from truetune.runs.folder import RunFolder
from truetune.train import state, tensor_rows
from truetune.train.tensor_rows import Rows, TensorFile


def downloaded(proxy):
    return sum(size for request, size in proxy.sent if request.startswith("GET") and ".safetensors" in request)


@pytest.fixture
def job(tmp_path, llama):
    return tiny.write_job(tmp_path, llama, tiny.rows(8), lora=None, train={"batch_size": 4, "learning_rate": 0.01})


@pytest.mark.parametrize("version", [2, 3])
def test_a_checkpoint_resumes_from_a_bucket_whole_or_in_parts(job, remote, monkeypatch, version):
    if version == 3:
        monkeypatch.setattr(state, "PART_BYTES", 60_000)
    monkeypatch.setattr(tensor_rows, "READ_BYTES", 20_000)
    with sessions.begin(job, f"output={remote}") as stopped:
        sessions.train(stopped, steps=1)
        checkpoint = stopped.save()
    index = json.loads((checkpoint / "checkpoint.json").read_bytes())
    (checkpoint / "checkpoint.json").write_bytes(json.dumps(index | {"format_version": version}).encode())
    assert ("optimizer.part-0003.safetensors" in index["sha256"]) == (version == 3)
    with checkpoint.local_copy() as copy:
        for part in map(load_file, copy.glob("*.safetensors")):
            assert len(part) == 1 or sum(tensor.nbytes for tensor in part.values()) <= state.PART_BYTES

    resumed, unbroken = sessions.begin(job, f"output={remote}"), sessions.fresh(job)
    assert len(sessions.train(resumed)) == len(sessions.train(unbroken)) - 1 > 0
    assert torch.equal(sessions.weights(resumed), sessions.weights(unbroken))


def test_only_the_wanted_rows_are_downloaded(proxy, proxied, remote):
    tensors = {"a": torch.randn(100, 1000), "b": torch.randn(7).bfloat16(), "step": torch.tensor(3.0)}
    (remote / "x.safetensors").write_bytes(save(tensors))
    file, rows, others, step = (
        TensorFile(proxied / "x.safetensors"),
        torch.zeros(10, 1000),
        torch.zeros(2),
        torch.ones(()),
    )
    proxy.sent.clear()
    file.fill([Rows("a", 40, rows), Rows("b", 5, others), Rows("step", 0, step)])
    assert (rows.tolist(), others.tolist(), step) == (tensors["a"][40:50].tolist(), tensors["b"][5:].tolist(), 3)
    assert downloaded(proxy) == 40_000 + 4 + 4
    with pytest.raises(ValueError, match=r"a has the shape \[100, 1000\]"):
        file.fill([Rows("a", 95, rows)])


def test_a_group_downloads_each_byte_once(proxy, proxied, remote, monkeypatch):
    monkeypatch.setattr(tensor_rows, "READ_BYTES", 30_000)
    (remote / "x.safetensors").write_bytes(save({"a": (tensor := torch.randn(45, 1000))}))
    file, barrier, slots = TensorFile(proxied / "x.safetensors"), threading.Barrier(3, timeout=60), [None] * 3
    proxy.sent.clear()

    def work(rank):
        def gather(items):
            slots[rank] = items
            barrier.wait()
            gathered = [item for some in slots for item in some]
            barrier.wait()
            return gathered

        file.fill([Rows("a", 0, target := torch.zeros(45, 1000))], SimpleNamespace(rank=rank, size=3, gather=gather))
        return target

    with ThreadPoolExecutor(3) as pool:
        assert all(map(tensor.equal, pool.map(work, range(3))))
    assert downloaded(proxy) == tensor.nbytes


def join(rank, folder, **options):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/group", world_size=2, rank=rank, **options)


def resume(rank, job, checkpoint, shard):
    join(rank, job.parent)
    with sessions.begin(job, f"cluster.shard={shard}") as session:
        done = state.load_state(session.trainer, checkpoint).step
        for step in session.planned_steps("train", done + 1):
            session.trainer.step(step)
        weights = torch.cat([whole(weight).flatten() for weight in session.trainer.model.trained.values()])
    torch.save(weights, job.with_name(f"weights-{rank}"))
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True])
def test_two_workers_download_a_checkpoint_once_between_them(tmp_path, model_of, proxy, proxied, shard):
    model = model_of("llama", hidden_size=256, intermediate_size=1024)
    job = tiny.write_job(tmp_path, model, tiny.rows(8), lora=None, train={"batch_size": 4, "learning_rate": 0.01})
    unbroken, checkpoints = sessions.fresh(job), Checkpoints(RunFolder(proxied), "ours")
    sessions.train(unbroken, steps=1)
    with checkpoints.new(1) as draft:
        state.Snapshot.of(unbroken.trainer, unbroken.state).write(draft)
    torch.multiprocessing.spawn(resume, (job, checkpoints.path(1), shard), nprocs=2)
    sessions.train(unbroken)
    assert all(torch.load(tmp_path / f"weights-{rank}").equal(sessions.weights(unbroken)) for rank in (0, 1))
    copies = downloaded(proxy) / sum(file.stat().st_size for file in checkpoints.path(1).glob("*.safetensors"))
    print(f"copies: {copies:.3f}")
    assert copies == pytest.approx(1, abs=0.1)


def fetch_slowly(rank, folder, base, record):
    from truetune.session import node_model

    join(rank, folder)
    dist.barrier()
    group = Group.world().for_another_thread(timeout_minutes=0.05)
    node_model.fetch_weights = lambda base: time.sleep(7)
    assert node_model.model_on_this_node(base, record, "this node", rank == 0, group) == base
    if rank == 1:  # a wait with no word from the other worker does end
        with pytest.raises(RuntimeError, match=r"Timed out waiting 3000ms"):
            group.wait()
    dist.barrier()


@pytest.mark.slow
def test_the_timeout_reaches_later_groups_and_does_not_cover_the_models_download(tmp_path, llama):
    base = find_model(Model(name=str(llama)))
    torch.multiprocessing.spawn(fetch_slowly, (tmp_path, base, SimpleNamespace(start=hash_model(base))), nprocs=2)

"""NCCL gives the bytes of one GPU on several. With no GPU, gloo stands in, and only in `make test-all`."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

from tests import core, plain, tiny
from tests.cuda.devices import BACKEND, HAS_GPU, device_of
from truetune.distributed import replicated
from truetune.distributed.shards import whole

WORKERS = min(3, torch.cuda.device_count()) if HAS_GPU else 2


def work(rank, model, output):
    if HAS_GPU:
        torch.cuda.set_device(rank)
    replicated.BUCKET = 300
    steps = core.steps_of(core.examples_of(plain.encode(model, tiny.alike_rows(12))), 4, packs=4)
    for workers in {1, WORKERS} - set(range(rank + 1)):
        dist.init_process_group(BACKEND, f"file://{output}/group-{workers}", world_size=workers, rank=rank)
        for shard in (False, True):
            trainer = core.trainer(core.config(model, steps, shard=shard), device_of("fp16"))
            trainer.loss_scale = 256.0
            norms = [trainer.step(core.own_packs(step)).grad_norm for step in steps]
            weights = [whole(weight).cpu() for weight in trainer.model.trained.values()]
            torch.save((torch.tensor(norms), *weights), output / f"{shard}-{workers}-{rank}")
        dist.destroy_process_group()
    os._exit(0)  # a group that is still referred to has threads, which may abort Python's own way out


@pytest.mark.slow
@pytest.mark.skipif(WORKERS < 2, reason="needs two GPUs")
def test_several_workers_give_the_bytes_of_one(folder_of, tmp_path):
    torch.multiprocessing.spawn(work, (folder_of("llama"), tmp_path), nprocs=WORKERS)
    for shard in (False, True):
        alone, last = (torch.load(tmp_path / f"{shard}-{n}-{n - 1}") for n in (1, WORKERS))
        torch.testing.assert_close(last, alone, rtol=0, atol=0)

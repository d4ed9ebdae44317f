"""Runs jobs on sharded workers with no Ray. One set of processes serves every case, to save their imports."""

import os

import torch
import torch.distributed as dist

from tests import bare
from truetune.distributed import sharding
from truetune.distributed.shards import whole
from truetune.errors import TruetuneError
from truetune.export.trained import save_adapter
from truetune.model import forward
from truetune.model.device import Device, configure_torch
from truetune.model.sharded_loading import load_sharded, save_sharded
from truetune.storage.location import locate
from truetune.train import trainer
from truetune.train.state import load_state, save_state

SAVED_AFTER = 3
TIMINGS = ("tokens_per_sec", "time_ms", "wait_ms", "epoch_time_s", "tflops", "mfu", "_gb")


def work(rank, folder, cases, cuda=False):
    """Each case is (name, job, workers, options). Its outcome is saved as `folder`/name/outcome."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    forward.PASS_TOKENS["cpu"] = 60  # so that packs have several passes, and unequal numbers of them
    sharding.BUCKET["cpu"] = 5000  # so that buckets end in the middle of a weight
    trainer.FIRST_LOSS_SCALE = 2.0**19
    place, backend = torch.device("cpu"), "gloo"
    if cuda:
        place, backend = torch.device("cuda", rank), "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(place)
        configure_torch(Device(place), threads=1, exact=True)
    for name, job, workers, options in cases:
        if rank < workers:
            (output := folder / name).mkdir(exist_ok=True)
            dist.init_process_group(backend, f"file://{output}/group", world_size=workers, rank=rank)
            try:
                outcome = run(job, output, place, **options)
            except TruetuneError as error:
                outcome = {"error": str(error)}
            if rank == 0:
                torch.save(outcome, output / "outcome")
            dist.barrier()
            dist.destroy_process_group()


def run(job, output, place, overrides=(), resume=None, precision="fp32", shard=True, poison=False, path=None):
    engine = bare.engine(
        job,
        *overrides,
        f"cluster.shard={shard}",
        device=Device(place, precision),
        load=shard and load_sharded,
        path=path,
    )
    engine.share, loaded = (dist.get_rank(), dist.get_world_size()), engine.trainer.loaded
    if resume:
        engine.progress = load_state(engine.trainer, locate(output.with_name(resume)))
    held, teachers_held = watch(loaded), []
    if shard and "teacher_path" in engine.paths:
        teachers_held = watch(engine.trainer._path._path._teacher.loaded)
    if poison and dist.get_rank() == 1:
        loaded.model.model.norm.register_full_backward_hook(lambda _, grads, __: (grads[0] * torch.nan,))
    reports = []
    for report in engine.reports():
        reports.append({name: value for name, value in report.metrics.items() if not name.endswith(TIMINGS)})
        if (report.kind, engine.progress.step) == ("training_step", SAVED_AFTER):
            save_state(engine.trainer, engine.progress, output)
    weights = {name: whole(weight).cpu() for name, weight in loaded.trained.items()}
    saved = output / "saved" if dist.get_rank() == 0 else None
    if saved:
        saved.mkdir()
    if shard and not loaded.adapter:
        save_sharded(loaded, engine.inputs.base, saved)
    elif shard and saved:
        save_adapter(loaded.adapter, engine.inputs.base, saved, weights)
    moments = [state["exp_avg"] for state in engine.trainer.optimizer.state.values()]
    return {
        "reports": reports,
        "weights": weights,
        "path": engine.trainer._path.name,
        "most_layers_gathered": max(held, default=None),
        "most_teacher_layers_gathered": max(teachers_held, default=None),
        "share_of_moments": sum(map(torch.numel, moments)) / loaded.trainable_parameters,
    }


def watch(loaded):
    """A list that gets the number of gathered layers whenever one computes."""
    held = []
    for layer in loaded.units[1:]:
        layer.register_forward_pre_hook(lambda *_: held.append(gathered_layers(loaded)))
    return held


def gathered_layers(loaded):
    return sum(not hasattr(next(layer.parameters()), "to_local") for layer in loaded.units[1:])

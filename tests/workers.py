"""Runs Sessions on several workers with no Ray. One set of processes serves every case, to save their imports."""

import os
import shutil

import torch
import torch.distributed as dist

from tests import sessions
from truetune.distributed import replicated, sharding
from truetune.distributed.shards import whole
from truetune.errors import TruetuneError
from truetune.export.trained import export_trained
from truetune.model.device import Device
from truetune.model.forward import packed, parity
from truetune.model.sampling import sampler
from truetune.train import trainer

SAVED_AFTER = 3
TIMINGS = ("tokens_per_sec", "time_ms", "wait_ms", "epoch_time_s")


def work(rank, folder, cases):
    """Each case is (name, job, workers, options). Its outcome is saved as `folder`/name/outcome."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    packed.MICRO_BATCH_TOKENS["cpu"] = 24  # so that packs have several micro-batches, and unequal numbers
    sampler.GROUP_ROWS["cpu"] = 2  # so that workers have unequal numbers of groups
    parity.LONG = ((24, 0),)  # which dozens of cases would wait for
    sharding.BUCKET["cpu"] = 5000  # so that buckets end in the middle of a weight
    sharding.LARGE = 1024  # so that some gradients are sent as they are
    replicated.BUCKET = 300  # so that there are several
    replicated.FEW_WEIGHTS = 10_000  # so that every weight's gradient is added early, and LoRA's is not
    trainer.FIRST_LOSS_SCALE = 2.0**19
    for name, job, workers, options in cases:
        if rank < workers:
            (output := folder / name).mkdir(exist_ok=True)
            dist.init_process_group("gloo", f"file://{output}/group", world_size=workers, rank=rank)
            try:
                with sessions.OPEN:
                    outcome = run(job, output, **options)
            except TruetuneError as error:
                outcome = {"error": str(error)}
            if rank == 0:
                torch.save(outcome, output / "outcome")
            dist.barrier()
            dist.destroy_process_group()


def run(job, output, overrides=(), resume=None, precision="fp32", shard=True, poison=False, spare_bytes=0):
    """Trains one case. `resume` names an earlier one, whose run this carries on from step SAVED_AFTER."""
    device = None if precision == "fp32" else Device(torch.device("cpu"), precision)  # a GPU's precision on a CPU
    if resume and dist.get_rank() == 0:
        shutil.copytree(output.with_name(resume) / "stopped", output / "run")
    dist.barrier()
    session = sessions.begin(job, *overrides, f"cluster.shard={shard}", f"output={output / 'run'}", device=device)
    assert session.state.step == (SAVED_AFTER if resume else 0)
    model = session.trainer.model
    model.placement.keep_gathered(torch.float32, spare_bytes)
    held = watch(model.placement)
    teachers_held = watch(session.trainer.objective.teacher.placement) if "teacher_path" in session.environment else []
    if poison and dist.get_rank() == 1:
        model.module.model.norm.register_full_backward_hook(lambda _, grads, __: (grads[0] * torch.nan,))

    def save(report):
        if (report.kind, session.state.step) == ("training_step", SAVED_AFTER):
            sessions.save_copy(session, output / "stopped")

    reports = [
        {name: value for name, value in report.metrics.items() if not name.endswith(TIMINGS)}
        for report in sessions.reports(session, save)
    ]
    saved = output / "saved" if dist.get_rank() == 0 else None
    if saved:
        saved.mkdir()
    export_trained(model, session.planned.inputs.base, saved)
    moments = [state["exp_avg"] for state in session.trainer.optimizer.state.values()]
    return {
        "reports": reports,
        "weights": {name: whole(weight) for name, weight in model.trained.items()},
        "path": session.environment["path"],
        "most_layers_gathered": max(held, default=None),
        "most_teacher_layers_gathered": max(teachers_held, default=None),
        "share_of_moments": sum(map(torch.numel, moments)) / model.sizes.trainable,
    }


def watch(placement):
    """A list that gets the number of gathered layers whenever one computes."""
    held, layers = [], placement.layers if placement.is_sharded else []
    for layer in layers:
        layer.register_forward_pre_hook(lambda *_: held.append(sum(map(is_gathered, layers))))
    return held


def is_gathered(layer):
    return not hasattr(next(layer.parameters()), "to_local")

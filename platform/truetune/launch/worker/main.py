"""What each of TorchTrainer's workers runs."""

import json
import resource
import sys
import traceback
from collections.abc import Iterator
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from typing import Any

import ray.train
import ray.train.torch
import torch
from ray.train.collective import barrier, broadcast_from_rank_zero

from truetune.data.packs import Step, read_steps
from truetune.data.teacher_cache import TopKFormat
from truetune.distributed.group import Group
from truetune.distributed.shards import whole
from truetune.errors import InputError, Stopped
from truetune.export.trained import save_adapter, save_model
from truetune.job.base_model import ModelFiles
from truetune.job.schema import TEACHER
from truetune.launch.cluster.visibility import SHARE_IT, this_node
from truetune.launch.worker.checkpointer import Checkpointer
from truetune.launch.worker.config import WorkerConfig
from truetune.launch.worker.node_model import model_on_this_node
from truetune.launch.worker.process_group import join_group
from truetune.launch.worker.samples import log_answers
from truetune.model.device import Device, choose_device, configure_torch
from truetune.model.loading import LoadedModel
from truetune.runs.checkpoints import Checkpoints
from truetune.runs.environment import changes, library_versions
from truetune.runs.event_log import EventLog
from truetune.runs.failure import translate_errors
from truetune.runs.record import RunRecord, read_record, write_record
from truetune.runs.summary import Metrics
from truetune.train.build import Assembly
from truetune.train.loop import train
from truetune.train.state import TrainState, load_state


def work(config: WorkerConfig) -> list[Metrics]:
    """One attempt: from the newest whole checkpoint to the end. Returns what the summary needs."""
    folder, rank = config.folder, ray.train.get_context().get_world_rank()
    with translate_errors(folder):
        if not folder.record.exists():  # a node that joined after the driver's check
            raise InputError(f"output: {this_node()} can't see {folder.path}. {SHARE_IT}")
        attempt = broadcast_from_rank_zero(folder.last_attempt() + 1 if rank == 0 else None)
        with closing(EventLog(folder.attempt_logs(attempt), f"worker-{rank}")) as log:
            log.capture_output()
            log.write("system", "state_change", state="started", node=ray.util.get_node_ip_address())
            try:
                return _train(config, log)
            except Stopped:
                raise
            except Exception as error:
                with suppress(OSError):
                    log.write("trainer", "error", message=str(error), traceback=traceback.format_exc())
                raise


def _train(config: WorkerConfig, log: EventLog) -> list[Metrics]:
    job, folder, plan = config.job, config.folder, ray.get(config.plan)
    record = read_record(folder)
    device = _take_device(config, record["device"] or {}, log)
    group = join_group(device.torch_device.type == "cuda")
    leads, checkpoints = group.leads, Checkpoints(folder, record["run_id"])
    done = checkpoints.newest(lambda message: _warn(log, message), group)
    files = record.get("start") or record["pins"]["model"]["files"]
    config = replace(config, base=model_on_this_node(config.base, files, group))
    teacher: ModelFiles | TopKFormat | None = config.lessons
    if config.teacher and not teacher:
        teacher = model_on_this_node(config.teacher, record["pins"][TEACHER]["files"], group)
    assembly = Assembly(job, device, config.longest, record["device"] or {}, lambda message: _warn(log, message))
    trainer, paths = assembly.trainer(plan, config.base, teacher)
    environment = device.environment | paths | {"shard": job.cluster.shard}
    _record_environment(config, record, environment, done, log, group)
    progress = load_state(trainer, checkpoints.path(done)) if done else TrainState()
    if leads:
        if done:
            log.write("checkpoint", "state_change", step=done, message=f"Resuming after step {done}.")
        else:
            log_answers(config, trainer.loaded, device, log, "before")
        ray.get(config.coordinator.begin.remote(done + 1))
    barrier()  # the first worker to ask for a dataset has Ray Data read the mailbox

    checkpointer = Checkpointer(config, checkpoints, trainer, progress, log, group)
    steps = checkpointer.between(_steps("train") if done < plan.total_steps else ())
    for report in train(trainer, progress, steps, lambda: checkpointer.between(_steps("val")), job.train.eval_every):
        if leads:  # every worker gets the same report
            memory = {"peak_memory_mb": _peak_memory_mb()} if report.kind == "training_step" else {}
            log.write(
                "evaluator" if report.kind == "validation" else "trainer", report.kind, **report.metrics, **memory
            )
    checkpointer.save()
    if leads:
        log_answers(config, trainer.loaded, device, log, "after")
    _save_result(config, trainer.loaded, leads)
    log.write("trainer", "state_change", state="trained", peak_memory_mb=_peak_memory_mb())
    return progress.history


def _save_result(config: WorkerConfig, loaded: LoadedModel, leads: bool) -> None:
    folder, base = config.folder, config.base
    with (folder.adapter if loaded.adapter else folder.model).new_folder() if leads else nullcontext() as output:
        if loaded.adapter:
            gathered = {name: whole(weight) for name, weight in loaded.trained.items()} if loaded.sharded else None
            if output:
                save_adapter(loaded.adapter, base, output, gathered)
        elif loaded.sharded:
            from truetune.model.sharded_loading import save_sharded

            save_sharded(loaded, base, output)
        elif output:
            save_model(loaded.model, base, output)


def _take_device(config: WorkerConfig, recorded: dict[str, Any], log: EventLog) -> Device:
    """With the `recorded` kernels, where it has them."""
    job, cluster = config.job, config.job.cluster
    if cluster.gpus_per_worker and torch.cuda.is_available():
        torch.cuda.set_device(ray.train.torch.get_device())
    device, warnings = choose_device(
        bool(cluster.gpus_per_worker), job.train.precision, recorded, cluster.cpus_per_worker
    )
    for warning in warnings:
        _warn(log, warning)
    configure_torch(device, cluster.cpus_per_worker, job.train.exact)
    return device


def _record_environment(
    config: WorkerConfig, record: RunRecord, device: dict[str, Any], done: int, log: EventLog, group: Group
) -> None:
    """The record keeps the conditions of step 1, and lists every departure from them, then or later."""
    now = {"device": device, "versions": library_versions()}
    log.write("device", "init", rank=group.rank, workers=group.size, **now)
    if (changed := changes(record, now)) and group.leads:
        _warn(log, f"The bytes may differ from those of an unbroken run: {'; '.join(changed)}.")
    everyone = list(map(json.loads, group.gather([json.dumps(now)])))
    if not group.leads:
        return
    if unlike := sorted({f"between workers, {change}" for other in everyone for change in changes(now, other)}):
        _warn(log, f"The nodes aren't alike, so the bytes depend on which one gets a pack: {'; '.join(unlike)}.")
    cached = {f"in the teacher cache, {change}" for then in config.cache_environments for change in changes(then, now)}
    if cached:
        _warn(log, f"The bytes may differ from those of a run with a new cache: {'; '.join(sorted(cached))}.")
    unlike += sorted(cached)
    if not done:
        write_record(config.folder, record, **now, changes=unlike)
    elif changed or unlike:
        write_record(config.folder, record, changes=sorted({*record["changes"], *changed, *unlike}))


def _warn(log: EventLog, message: str) -> None:
    log.write("trainer", "warning", message=message)


def _steps(name: str) -> Iterator[Step]:
    shard = ray.train.get_dataset_shard(name)
    assert shard is not None
    for table in shard.iter_batches(batch_size=None, batch_format="pyarrow"):
        yield from read_steps(table)


def _peak_memory_mb() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // (2**20 if sys.platform == "darwin" else 2**10)

"""What each of TorchTrainer's workers runs."""

import resource
import sys
import traceback
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import ray.train
import ray.train.torch
import torch
from ray.train.collective import barrier, broadcast_from_rank_zero

from truetune.data.examples import Step
from truetune.data.shares import Shares
from truetune.distributed.group import Group
from truetune.errors import BadNumbers, InputError, Stopped
from truetune.evaluation.scoring.pool import Pool
from truetune.job.schema import Cluster, Train
from truetune.launch.cluster.visibility import SHARE_IT, this_node
from truetune.launch.worker.config import WorkerConfig
from truetune.launch.worker.process_group import join_group
from truetune.model.device import Device, choose_device, configure_torch
from truetune.runs.checkpoints.best import go_back_to_kept, needed_checkpoint
from truetune.runs.checkpoints.start_logprobs import Reference
from truetune.runs.checkpoints.store import Checkpoints
from truetune.runs.environment import changes, library_versions
from truetune.runs.event_log import EventLog
from truetune.runs.failure import translate_errors
from truetune.runs.outputs.shipping import ship
from truetune.runs.record import RunRecord, read_record, write_record
from truetune.runs.results.row_losses import write_row_losses
from truetune.runs.results.summary import Metrics
from truetune.runs.results.verdict import COLLAPSE, is_collapsing
from truetune.session.answering import log_samples, task_metrics
from truetune.session.checkpointer import Checkpointer
from truetune.session.node_model import model_on_this_node
from truetune.train.build import build_trainer
from truetune.train.config import TrainerConfig
from truetune.train.flat_groups import flat_warnings
from truetune.train.loop import TaskMetrics, Validation, stops_early, train, validate
from truetune.train.selection import named
from truetune.train.state import TrainState, load_adapter, load_state
from truetune.train.trainer import Trainer


def work(config: WorkerConfig) -> list[Metrics]:
    """Makes one attempt, from the newest whole checkpoint to the end. Returns the history that the summary needs."""
    folder, rank = config.folder, ray.train.get_context().get_world_rank()
    with translate_errors(folder, config.memory_advice):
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
                    if rank == 0 or not isinstance(error, BadNumbers):  # which all workers raise together
                        log.write("trainer", "error", message=str(error), traceback=traceback.format_exc())
                raise


def _train(config: WorkerConfig, log: EventLog) -> list[Metrics]:
    folder, record = config.folder, read_record(config.folder)
    device = _take_device(config.cluster, config.trainer.train, record.device, log)
    group = join_group(device.torch_device.type == "cuda", config.cluster.timeout_minutes)
    checkpoints = Checkpoints(folder, record.run_id)
    done = checkpoints.newest(log.warn, group, partial(needed_checkpoint, checkpoints, config.trainer))
    config = _with_scorers_here(replace(config, trainer=_with_models_here(config.trainer, record, group)))
    trainer, environment = build_trainer(config.trainer, device, record.device or {}, log.warn, group)
    if record.pins.adapter:
        load_adapter(trainer, folder.start_adapter.read_bytes())
    _record_environment(config, record, environment, done, log, group)
    if not done:
        log_samples(config.tasks, trainer, log, "before")
    if group.leads:
        if done:
            log.write("checkpoint", "state_change", step=done, message=f"Resuming after step {done}.")
        ray.get(config.coordinator.begin.remote(done + 1))
    barrier()  # the first worker to ask for a dataset has Ray Data ask the coordinator for the first step
    val = _shares("val")
    of_train, of_val = _references(config, trainer, val, checkpoints, log)  # before a checkpoint changes the weights
    state = load_state(trainer, checkpoints.path(done)) if done else TrainState()

    def validation() -> Iterator[Step]:
        return of_val.attached(val)

    with closing(Checkpointer(trainer, state, checkpoints, config, log)) as checkpointer, checkpointer.around_scorers():
        left = max(0, (config.pause_at or trainer.total_steps) - done)
        steps = checkpointer.between(
            of_train.attached(islice(_shares("train"), left if config.pause_at else None)) if left else ()
        )
        scores = partial(task_metrics, config.tasks, trainer, folder)
        for report in train(trainer, state, steps, lambda: checkpointer.between(validation()), scores):
            if group.leads:  # every worker gets the same report
                memory = {"peak_memory_mb": _peak_memory_mb()} if report.kind == "training_step" else {}
                if report.kind == "validation":
                    log.measured(report.metrics, config.has_val)
                    write_row_losses(folder, state.step, report.losses)
                else:
                    log.write("trainer", report.kind, **named(report.metrics), **memory)
                if report.answers:
                    log.write("model", "inference", step=state.step, answers=report.answers)
                if report.kind == "validation" and is_collapsing(state.history):
                    log.warn(COLLAPSE)
        checkpointer.save()
    if state.step < trainer.total_steps and not stops_early(trainer, state):
        return [_paused(trainer, state, validation, scores, log, config.has_val)]
    for warning in flat_warnings(trainer, state):
        log.warn(warning)
    kept = go_back_to_kept(trainer, state, checkpoints)
    ending = {"kept_step": kept.step} | log_samples(config.tasks, trainer, log, "after")
    log.write("trainer", "state_change", state="trained", peak_memory_mb=_peak_memory_mb())
    as_saved = partial(task_metrics, config.tasks, trainer)
    return [*state.history, ending | ship(trainer, config.trainer.model, kept, checkpoints, validation, as_saved)]


def _paused(
    trainer: Trainer, state: TrainState, validation: Validation, scores: TaskMetrics, log: EventLog, has_val: bool
) -> Metrics:
    """Returns the metrics at a pause. They stay out of the history, so that the pause can't change the kept step."""
    metrics = next((point for point in state.history if point["step"] == state.step and "val_loss" in point), None)
    if not metrics:
        metrics = {"step": state.step, "epoch": state.epoch} | validate(trainer, state.step, validation, scores)
        if trainer.group.leads:
            log.measured(metrics, has_val)
    return metrics | {"paused": 1}


def _references(
    config: WorkerConfig, trainer: Trainer, val: Shares, checkpoints: Checkpoints, log: EventLog
) -> list[Reference]:
    """Returns the reference's log-probabilities for training and for validation; empty, if the loss has none."""
    references = [Reference(config.folder, checkpoints.run_id, name) for name in ("train", "val")]

    def say(done: int, parts: int) -> None:
        if done * 10 // parts > (done - 1) * 10 // parts:
            log.write("trainer", "state_change", message=f"Reference log-probabilities: {done / parts:.0%}")

    if config.reference_steps:
        with closing(Checkpointer(trainer, TrainState(), checkpoints, config, log)) as stops:
            references[0].fill(trainer, config.reference_steps[0], stops.between(_shares("reference")), say)
            references[1].fill(trainer, config.reference_steps[1], stops.between(val))
    return references


def _take_device(cluster: Cluster, train: Train, recorded: dict[str, Any] | None, log: EventLog) -> Device:
    """Sets torch up for this worker's device, and returns it with the `recorded` kernels where it has them."""
    if cluster.gpus_per_worker and torch.cuda.is_available():
        torch.cuda.set_device(ray.train.torch.get_device())
    device, warnings = choose_device(bool(cluster.gpus_per_worker), train.precision, recorded, cluster.cpus_per_worker)
    for warning in warnings:
        log.warn(warning)
    configure_torch(device, cluster.cpus_per_worker, train.exact)
    return device


def _with_scorers_here(config: WorkerConfig) -> WorkerConfig:
    """Has the scorers keep their scores in the run's folder, and give up a slow call when the run is asked to stop.

    Metrics and rewards share their processes, so that a local judge is loaded once, on this worker's GPU.
    """
    pool, gpu = (
        Pool(),
        torch.cuda.current_device() if config.cluster.gpus_per_worker and torch.cuda.is_available() else 0,
    )

    def here(task: Any) -> Any:
        if not (task and task.scorers):
            return task
        task = replace(task, scorers=replace(task.scorers, place=replace(task.scorers.place, pool=pool, gpu=gpu)))
        return task.working_for(config.folder.scores, lambda: ray.get(config.coordinator.stopping.remote()))

    tasks, trainer = (
        replace(config.tasks, task=here(config.tasks.task)),
        replace(config.trainer, task=here(config.trainer.task)),
    )
    return replace(config, tasks=tasks, trainer=trainer)


def _with_models_here(config: TrainerConfig, record: RunRecord, group: Group) -> TrainerConfig:
    fetches = ray.train.get_context().get_local_rank() == 0
    # A model that is trained from scratch has a config of the job's own, so its pin doesn't name it.
    config = replace(config, pins={} if record.start else {name: each.pin for name, each in record.pins.models.items()})
    config = replace(config, model=model_on_this_node(config.model, record, fetches, group))
    if config.teacher and not config.top_k:
        config = replace(config, teacher=model_on_this_node(config.teacher, record, fetches, group))
    return config


def _record_environment(
    config: WorkerConfig, record: RunRecord, device: dict[str, Any], done: int, log: EventLog, group: Group
) -> None:
    """Records the environment of step 1, and warns of and lists every departure from it, then or later."""
    now = {"device": device, "versions": library_versions()}
    log.write("device", "init", rank=group.rank, workers=group.size, **now)
    everyone, changed = group.gather([now]), changes(record.environment, now)
    if not group.leads:
        return
    unlike = sorted({f"between workers, {change}" for other in everyone for change in changes(now, other)})
    cached = sorted({f"in the teacher cache, {c}" for then in config.cache_environments for c in changes(then, now)})
    for found, consequence in (
        (changed, "The bytes may differ from those of an unbroken run"),
        (unlike, "The nodes aren't alike, so the bytes depend on which one gets a pack"),
        (cached, "The bytes may differ from those of a run with a new cache"),
    ):
        if found:
            log.warn(f"{consequence}: {'; '.join(found)}.")
    if not done:
        write_record(config.folder, record, **now, last_device=device, changes=unlike + cached)
    else:
        found = sorted({*record.changes, *changed, *unlike, *cached})
        write_record(config.folder, record, last_device=device, changes=found)


def _shares(name: str) -> Shares:
    def fetch() -> Iterator[Any]:
        shard = ray.train.get_dataset_shard(name)
        assert shard is not None
        yield from shard.iter_batches(batch_size=None, batch_format="pyarrow")

    return Shares(fetch)


def _peak_memory_mb() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // (2**20 if sys.platform == "darwin" else 2**10)

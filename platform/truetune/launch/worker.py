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

from truetune.data.lessons import LessonFormat
from truetune.data.packs import Step, read_steps
from truetune.engine.assembly import Assembly
from truetune.engine.device import Device, choose_device, configure_torch
from truetune.engine.loop import train
from truetune.engine.model import Network
from truetune.engine.saving import save_adapter, save_model
from truetune.engine.shards import whole
from truetune.engine.state import Progress, load_state
from truetune.errors import InputError, Stopped
from truetune.job.base_model import BaseModel
from truetune.job.schema import TEACHER
from truetune.launch.assignment import Assignment
from truetune.launch.node_model import model_on_this_node
from truetune.launch.process_group import join_group
from truetune.launch.samples import log_answers
from truetune.launch.saver import Saver
from truetune.launch.visibility import SHARE_IT, this_node
from truetune.runs.checkpoints import Checkpoints
from truetune.runs.conditions import changes, library_versions
from truetune.runs.event_log import EventLog
from truetune.runs.failure import in_our_words
from truetune.runs.record import Record, read_record, write_record
from truetune.runs.summary import Metrics
from truetune.runs.team import Team
from truetune.storage.places import new_folder


def work(assignment: Assignment) -> list[Metrics]:
    """One attempt: from the newest whole checkpoint to the end. Returns what the summary needs."""
    folder, rank = assignment.folder, ray.train.get_context().get_world_rank()
    with in_our_words(folder):
        if not folder.record.exists():  # a node that joined after the driver's check
            raise InputError(f"output: {this_node()} can't see {folder.path}. {SHARE_IT}")
        attempt = broadcast_from_rank_zero(folder.last_attempt() + 1 if rank == 0 else None)
        with closing(EventLog(folder.attempt_logs(attempt), f"worker-{rank}")) as log:
            log.capture_output()
            log.write("system", "state_change", state="started", node=ray.util.get_node_ip_address())
            try:
                return _train(assignment, log)
            except Stopped:
                raise
            except Exception as error:
                with suppress(OSError):
                    log.write("trainer", "error", message=str(error), traceback=traceback.format_exc())
                raise


def _train(assignment: Assignment, log: EventLog) -> list[Metrics]:
    job, folder, plan = assignment.job, assignment.folder, ray.get(assignment.plan)
    record = read_record(folder)
    device = _take_device(assignment, record["device"] or {}, log)
    team = join_group(device.place.type == "cuda")
    leads, checkpoints = team.leads, Checkpoints(folder, record["run_id"])
    done = checkpoints.newest(lambda message: _warn(log, message), team)
    files = record.get("start") or record["pins"]["model"]["files"]
    assignment = replace(assignment, base=model_on_this_node(assignment.base, files, team))
    teacher: BaseModel | LessonFormat | None = assignment.lessons
    if assignment.teacher and not teacher:
        teacher = model_on_this_node(assignment.teacher, record["pins"][TEACHER]["files"], team)
    assembly = Assembly(job, device, assignment.longest, record["device"] or {}, lambda message: _warn(log, message))
    learner, paths = assembly.learner(plan, assignment.base, teacher)
    conditions = device.conditions | paths | {"shard": job.cluster.shard}
    _note_conditions(assignment, record, conditions, done, log, team)
    progress = load_state(learner, checkpoints.path(done)) if done else Progress()
    if leads:
        if done:
            log.write("checkpoint", "state_change", step=done, message=f"Resuming after step {done}.")
        else:
            log_answers(assignment, learner.network, device, log, "before")
        ray.get(assignment.mailbox.begin.remote(done + 1))
    barrier()  # the first worker to ask for a dataset has Ray Data read the mailbox

    saver = Saver(assignment, checkpoints, learner, progress, log, team)
    steps = saver.between(_steps("train") if done < plan.total_steps else ())
    for report in train(learner, progress, steps, lambda: saver.between(_steps("val")), job.train.eval_every):
        if leads:  # every worker gets the same report
            memory = {"peak_memory_mb": _peak_memory_mb()} if report.kind == "training_step" else {}
            log.write(
                "evaluator" if report.kind == "validation" else "trainer", report.kind, **report.metrics, **memory
            )
    saver.save()
    if leads:
        log_answers(assignment, learner.network, device, log, "after")
    _save_result(assignment, learner.network, leads)
    log.write("trainer", "state_change", state="trained", peak_memory_mb=_peak_memory_mb())
    return progress.history


def _save_result(assignment: Assignment, network: Network, leads: bool) -> None:
    folder, base = assignment.folder, assignment.base
    with new_folder(folder.adapter if network.adapter else folder.model) if leads else nullcontext() as output:
        if network.adapter:
            gathered = {name: whole(weight) for name, weight in network.trained.items()} if network.sharded else None
            if output:
                save_adapter(network.adapter, base, output, gathered)
        elif network.sharded:
            from truetune.engine.sharded_model import save_sharded

            save_sharded(network, base, output)
        elif output:
            save_model(network.model, base, output)


def _take_device(assignment: Assignment, recorded: dict[str, Any], log: EventLog) -> Device:
    """With the `recorded` kernels, where it has them."""
    job, cluster = assignment.job, assignment.job.cluster
    if cluster.gpus_per_worker and torch.cuda.is_available():
        torch.cuda.set_device(ray.train.torch.get_device())
    device, warnings = choose_device(
        bool(cluster.gpus_per_worker), job.train.precision, recorded, cluster.cpus_per_worker
    )
    for warning in warnings:
        _warn(log, warning)
    configure_torch(device, cluster.cpus_per_worker, job.train.exact)
    return device


def _note_conditions(
    assignment: Assignment, record: Record, device: dict[str, Any], done: int, log: EventLog, team: Team
) -> None:
    """The record keeps the conditions of step 1, and lists every departure from them, then or later."""
    now = {"device": device, "versions": library_versions()}
    log.write("device", "init", rank=team.rank, workers=team.size, **now)
    if (changed := changes(record, now)) and team.leads:
        _warn(log, f"The bytes may differ from those of an unbroken run: {'; '.join(changed)}.")
    everyone = list(map(json.loads, team.gather([json.dumps(now)])))
    if not team.leads:
        return
    if unlike := sorted({f"between workers, {change}" for other in everyone for change in changes(now, other)}):
        _warn(log, f"The nodes aren't alike, so the bytes depend on which one gets a pack: {'; '.join(unlike)}.")
    cached = {
        f"in the teacher cache, {change}" for then in assignment.cache_conditions for change in changes(then, now)
    }
    if cached:
        _warn(log, f"The bytes may differ from those of a run with a new cache: {'; '.join(sorted(cached))}.")
    unlike += sorted(cached)
    if not done:
        write_record(assignment.folder, record, **now, changes=unlike)
    elif changed or unlike:
        write_record(assignment.folder, record, changes=sorted({*record["changes"], *changed, *unlike}))


def _warn(log: EventLog, message: str) -> None:
    log.write("trainer", "warning", message=message)


def _steps(name: str) -> Iterator[Step]:
    shard = ray.train.get_dataset_shard(name)
    assert shard is not None
    for table in shard.iter_batches(batch_size=None, batch_format="pyarrow"):
        yield from read_steps(table)


def _peak_memory_mb() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // (2**20 if sys.platform == "darwin" else 2**10)

"""What each of TorchTrainer's workers runs."""

import resource
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import ray.train
import ray.train.torch
import torch
from ray.train.collective import barrier, broadcast_from_rank_zero

from truetune import atomic
from truetune.data.packs import Step, read_steps
from truetune.data.plan import Plan
from truetune.engine.device import choose_device, configure_torch
from truetune.engine.forward import PlainPath
from truetune.engine.learner import Learner
from truetune.engine.loop import train
from truetune.engine.model import load_network, save_adapter, save_model
from truetune.engine.objective import cross_entropy
from truetune.engine.proof import choose_path
from truetune.engine.state import Progress, load_state
from truetune.errors import Stopped
from truetune.launch.assignment import Assignment
from truetune.launch.process_group import join_group
from truetune.launch.saver import Saver
from truetune.runs.checkpoints import Checkpoints
from truetune.runs.conditions import changes, library_versions
from truetune.runs.event_log import EventLog
from truetune.runs.failure import in_our_words
from truetune.runs.record import Record, read_record, write_record
from truetune.runs.summary import Metrics


def work(assignment: Assignment) -> list[Metrics]:
    """One attempt: from the newest whole checkpoint to the end. Returns what the summary needs."""
    folder, rank = assignment.folder, ray.train.get_context().get_world_rank()
    with in_our_words(folder):
        attempt = broadcast_from_rank_zero(folder.last_attempt() + 1 if rank == 0 else None)
        log = EventLog(folder.attempt_logs(attempt), f"worker-{rank}")
        log.capture_output()
        try:
            return _train(assignment, rank == 0, log)
        except Stopped:
            raise
        except Exception as error:
            with suppress(OSError):
                log.write("trainer", "error", message=str(error), traceback=traceback.format_exc())
            raise


def _train(assignment: Assignment, leads: bool, log: EventLog) -> list[Metrics]:
    job, folder, plan = assignment.job, assignment.folder, ray.get(assignment.plan)
    record = read_record(folder)
    checkpoints = Checkpoints(folder, record["run_id"])
    done = broadcast_from_rank_zero(checkpoints.newest(lambda message: _warn(log, message)) if leads else None)
    learner, device = _set_up(assignment, plan, record["device"] or {}, log)
    _note_conditions(assignment, record, device, done, log)
    progress = load_state(learner, checkpoints.path(done)) if done else Progress()
    if leads:
        if done:
            log.write("checkpoint", "state_change", step=done, message=f"Resuming after step {done}.")
        ray.get(assignment.mailbox.begin.remote(done + 1))
    barrier()  # the first worker to ask for a dataset has Ray Data read the mailbox

    saver = Saver(assignment, checkpoints, learner, progress, log)
    steps = saver.between(_steps("train") if done < plan.total_steps else ())
    for report in train(learner, progress, steps, lambda: saver.between(_steps("val")), job.train.eval_every):
        if leads:  # every worker gets the same report
            log.write("evaluator" if report.kind == "validation" else "trainer", report.kind, **report.metrics)
    saver.save()
    log.write("trainer", "state_change", state="trained", peak_memory_mb=_peak_memory_mb())

    if leads and learner.network.adapter:
        with atomic.new_folder(folder.adapter) as output:
            save_adapter(learner.network.adapter, assignment.base, output)
    elif leads:
        with atomic.new_folder(folder.model) as output:
            save_model(learner.network.model, assignment.base, output)
    return progress.history


def _set_up(
    assignment: Assignment, plan: Plan, recorded: dict[str, Any], log: EventLog
) -> tuple[Learner, dict[str, Any]]:
    """A learner at step 0, and what it computes with: the `recorded` kernels, where this device has them."""
    job, cluster = assignment.job, assignment.job.cluster
    if cluster.gpus_per_worker and torch.cuda.is_available():
        torch.cuda.set_device(ray.train.torch.get_device())
    device, warning = choose_device(bool(cluster.gpus_per_worker), job.train.precision, recorded.get("matmul"))
    if warning:
        _warn(log, warning)
    configure_torch(device, cluster.cpus_per_worker, job.train.exact)
    join_group(device.place.type == "cuda")
    network = load_network(assignment.base, job.lora, job.train.seed, device)
    path, reason = (
        (PlainPath(network.model, device), "the run began on it")
        if recorded.get("path") == PlainPath.name
        else choose_path(network, device, assignment.longest)
    )
    if reason:
        _warn(log, f"This model takes the slower plain path, because {reason}.")
    return Learner(network, path, cross_entropy, device, job.train, plan), {
        "type": device.place.type,
        "name": device.name,
        "precision": device.precision,
        "path": path.name,
        "matmul": device.kernel,
        "threads": cluster.cpus_per_worker,
        "shard": cluster.shard,
    }


def _note_conditions(assignment: Assignment, record: Record, device: dict[str, Any], done: int, log: EventLog) -> None:
    """The record keeps the conditions of step 1, and lists every later departure from them."""
    context, now = ray.train.get_context(), {"device": device, "versions": library_versions()}
    log.write("device", "init", rank=context.get_world_rank(), workers=context.get_world_size(), **now)
    if changed := changes(record, now):
        _warn(log, f"The bytes may differ from those of an unbroken run: {'; '.join(changed)}.")
    if context.get_world_rank() == 0 and not done:
        write_record(assignment.folder, record, **now, changes=[])
    elif context.get_world_rank() == 0 and changed:
        write_record(assignment.folder, record, changes=sorted({*record["changes"], *changed}))


def _warn(log: EventLog, message: str) -> None:
    log.write("trainer", "warning", message=message)


def _steps(name: str) -> Iterator[Step]:
    shard = ray.train.get_dataset_shard(name)
    assert shard is not None
    for table in shard.iter_batches(batch_size=None, batch_format="pyarrow"):
        yield from read_steps(table)


def _peak_memory_mb() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // (2**20 if sys.platform == "darwin" else 2**10)

"""What each of TorchTrainer's workers runs."""

import resource
import sys
import traceback
from collections.abc import Iterator

import ray.train
import ray.train.torch
import torch

from truetune import atomic
from truetune.data.packs import Step, read_steps
from truetune.engine.device import choose_device, configure_torch
from truetune.engine.learner import Learner
from truetune.engine.loop import train
from truetune.engine.model import load_network, save_adapter, save_model
from truetune.engine.objective import cross_entropy
from truetune.engine.proof import choose_path
from truetune.launch.assignment import Assignment
from truetune.launch.process_group import join_group
from truetune.runs.record import read_record, write_record
from truetune.runs.summary import Metrics
from truetune.runs.worker_log import WorkerLog


def work(assignment: Assignment) -> list[Metrics]:
    rank = ray.train.get_context().get_world_rank()
    log = WorkerLog(assignment.folder.attempt_logs(assignment.attempt), rank)
    log.capture_output()
    try:
        return _train(assignment, rank, log)
    except Exception as error:
        log.write("trainer", "error", message=str(error), traceback=traceback.format_exc())
        raise


def _train(assignment: Assignment, rank: int, log: WorkerLog) -> list[Metrics]:
    job, base, folder = assignment.job, assignment.base, assignment.folder
    plan = ray.get(assignment.plan)
    if job.cluster.gpus_per_worker and torch.cuda.is_available():
        torch.cuda.set_device(ray.train.torch.get_device())
    device, warning = choose_device(bool(job.cluster.gpus_per_worker), job.train.precision)
    configure_torch(device, job.cluster.cpus_per_worker, job.train.exact)
    join_group(device.place.type == "cuda")
    network = load_network(base, job.lora, job.train.seed, device)
    path, reason = choose_path(network, device, assignment.longest)
    for message in (warning, reason and f"This model takes the slower plain path, because {reason}."):
        if message:
            log.write("device", "warning", message=message)
    computed_with = {
        "type": device.place.type,
        "name": device.name,
        "precision": device.precision,
        "path": path.name,
        "matmul": device.kernel,
        "threads": job.cluster.cpus_per_worker,
    }
    if rank == 0:
        write_record(folder, read_record(folder), device=computed_with)
    log.write("device", "init", rank=rank, workers=job.cluster.workers, device=computed_with)

    learner = Learner(network, path, cross_entropy, device, job.train, plan)
    history = []
    for report in train(learner, _steps("train"), lambda: _steps("val"), job.train.eval_every):
        if rank == 0:  # every worker gets the same report
            log.write("evaluator" if report.kind == "validation" else "trainer", report.kind, **report.metrics)
        if report.kind != "training_step":
            history.append(report.metrics)
    log.write("trainer", "state_change", state="trained", rank=rank, peak_memory_mb=_peak_memory_mb())

    if rank == 0 and network.adapter:
        with atomic.new_folder(folder.adapter) as output:
            save_adapter(network.adapter, base, output)
    elif rank == 0:
        with atomic.new_folder(folder.model) as output:
            save_model(network.model, base, output)
    return history


def _steps(name: str) -> Iterator[Step]:
    shard = ray.train.get_dataset_shard(name)
    assert shard is not None
    for table in shard.iter_batches(batch_size=None, batch_format="pyarrow"):
        yield from read_steps(table)


def _peak_memory_mb() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // (2**20 if sys.platform == "darwin" else 2**10)

"""Joins the cluster that RAY_ADDRESS names, or else a private one, and sizes the workers for it."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import ray
import ray.data

from truetune.errors import InputError, first_line
from truetune.job.schema import Cluster
from truetune.launch import on_existing_cluster
from truetune.launch.private_ray import private_ray


@contextmanager
def ray_cluster(cluster: Cluster) -> Iterator[None]:
    with ExitStack() as stack:
        if on_existing_cluster():
            address = os.environ["RAY_ADDRESS"]
        else:
            from truetune.engine.device import count_gpus

            # Logical CPUs, so there may be more workers than cores.
            cpus = max(_cores(), cluster.fewest_workers * cluster.cpus_per_worker)
            joining = stack.enter_context(private_ray(cpus, count_gpus()))
            address = joining.pop("RAY_ADDRESS")
            os.environ.update(joining, RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0")  # nothing drains its one node
        stack.callback(ray.shutdown)
        _join(address)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        context.execution_options.preserve_order = True
        for name in ("ray.data", "ray.train"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        yield


def size_workers(cluster: Cluster, packs_per_step: int) -> Cluster:
    """Fills in what the job left out: a worker for each GPU, else as many CPU workers as can be busy."""
    gpus = int(ray.cluster_resources().get("GPU", 0))
    gpus_per_worker = min(gpus, 1) if cluster.gpus_per_worker is None else cluster.gpus_per_worker
    cores = int(ray.cluster_resources().get("CPU", 0)) if on_existing_cluster() else _cores()
    room = gpus if gpus_per_worker else cores // cluster.cpus_per_worker
    workers = cluster.workers or max(1, min(room, packs_per_step))
    return cluster.model_copy(update={"workers": workers, "gpus_per_worker": gpus_per_worker})


def shortage(cluster: Cluster) -> str | None:
    """What the cluster lacks for the sized workers, if anything."""
    for resource, each in (("CPU", cluster.cpus_per_worker), ("GPU", cluster.gpus_per_worker or 0)):
        wanted, there = cluster.fewest_workers * each, int(ray.cluster_resources().get(resource, 0))
        if wanted > there:
            return (
                f"The job needs {wanted} {resource}s, but there are {there}. "
                f"Lower cluster.workers or cluster.{resource.lower()}s_per_worker."
            )
    return None


def _join(address: str) -> None:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise InputError(
            f"RAY_ADDRESS: can't join {address} ({first_line(error)}). "
            "Check the address and the token, or unset it to use a private local Ray."
        ) from None
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray puts in its own, which exits


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

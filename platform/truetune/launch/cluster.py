"""Joins the cluster that RAY_ADDRESS names, or starts a private one, and sizes the workers for it."""

import logging
import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray
import ray.data

from truetune.errors import InputError, first_line
from truetune.job.schema import Cluster
from truetune.launch import on_existing_cluster


@contextmanager
def ray_cluster(cluster: Cluster) -> Iterator[None]:
    with ExitStack() as stack:
        if on_existing_cluster():
            stack.callback(ray.shutdown)
            _join()
        else:
            # Not under TMPDIR: Ray puts sockets here, and their paths have to be short.
            home = stack.enter_context(
                tempfile.TemporaryDirectory(
                    prefix="truetune-", dir=os.environ.get("RAY_TMPDIR", "/tmp"), ignore_cleanup_errors=True
                )
            )
            stack.callback(ray.shutdown, wait_for_processes=True)
            _start_private(cluster, Path(home))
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
        wanted, there = (cluster.workers or 1) * each, int(ray.cluster_resources().get(resource, 0))
        if wanted > there:
            return (
                f"The job needs {wanted} {resource}s, but there are {there}. "
                f"Lower cluster.workers or cluster.{resource.lower()}s_per_worker."
            )
    return None


def _join() -> None:
    try:
        ray.init(log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise InputError(
            f"RAY_ADDRESS: can't join {os.environ['RAY_ADDRESS']} ({first_line(error)}). "
            "Check the address and the token, or unset it to use a private local Ray."
        ) from None


def _start_private(cluster: Cluster, home: Path) -> None:
    from truetune.engine.device import count_gpus

    # Unless it finds this file in HOME, a Ray head asks cloud metadata addresses where it is.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    os.environ["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"] = "0"  # nothing drains a private Ray's one node
    own_home, os.environ["HOME"] = str(Path.home()), str(home)
    try:
        ray.init(
            address="local",
            # Logical CPUs, so there may be more workers than cores.
            num_cpus=max(_cores(), (cluster.workers or 1) * cluster.cpus_per_worker),
            num_gpus=count_gpus(),
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=str(home),
            # Else each validation would start a new process for its data task, which takes seconds.
            _system_config={"idle_worker_killing_time_threshold_ms": 24 * 3600 * 1000},
        )
    finally:
        os.environ["HOME"] = own_home


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

"""Joins the cluster that RAY_ADDRESS names, or else a private one."""

import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from truetune.errors import InputError, first_line
from truetune.job.schema import Cluster
from truetune.launch import on_existing_cluster
from truetune.launch.cluster.private_ray import private_ray
from truetune.threads import cores

GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's and WSL's


@contextmanager
def ray_cluster(cluster: Cluster, meanwhile: Callable[[], object]) -> Iterator[None]:
    """Calls `meanwhile` while a private Ray starts."""
    with ExitStack() as stack:
        if on_existing_cluster():
            address = os.environ["RAY_ADDRESS"]
        else:
            # Logical CPUs, so there may be more workers than cores.
            cpus = max(cores(), cluster.fewest_workers * cluster.cpus_per_worker)
            started = stack.enter_context(private_ray(cpus, _count_gpus()))
            meanwhile()
            import ray.train.torch  # noqa: F401

            address = (joining := started()).pop("RAY_ADDRESS")
            os.environ.update(joining, RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0")  # nothing drains its one node
        yield stack.enter_context(_joined(address))


def _count_gpus() -> int:
    """Without waiting for torch's import where there can be none."""
    if sys.platform == "linux" and not any(Path(driver).exists() for driver in GPU_DRIVERS):
        return 0
    from truetune.model.device import count_gpus

    return count_gpus()


@contextmanager
def _joined(address: str) -> Iterator[None]:
    import ray.data

    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
            raise InputError(
                f"RAY_ADDRESS: can't join {address} ({first_line(error)}). "
                "Check the address and the token, or unset it to use a private local Ray."
            ) from None
        finally:
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray puts in its own, which exits
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        context.execution_options.preserve_order = True
        for name in ("ray.data", "ray.train"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        yield
    finally:
        ray.shutdown()

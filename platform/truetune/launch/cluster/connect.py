"""Connects to the Ray cluster that RAY_ADDRESS names, or else starts a private one on this machine."""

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
    """Connects to Ray for the block. If a private Ray has to start, calls `meanwhile` during the wait."""
    with ExitStack() as stack:
        if on_existing_cluster():
            address = os.environ["RAY_ADDRESS"]
        else:
            # Ray's CPUs are only a count, so it is given enough for the job's workers even if there are fewer cores.
            cpus = max(cores(), cluster.fewest_workers * cluster.cpus_per_worker)
            wait_for_ray = stack.enter_context(private_ray(cpus, _count_gpus(cluster)))
            meanwhile()
            import ray.train.torch  # slow, so also done during the wait

            environment = wait_for_ray()
            address = environment.pop("RAY_ADDRESS")
            os.environ.update(environment, RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0")  # nothing drains its one node
        import ray

        stack.callback(ray.shutdown)
        _connect(address)
        yield


def _count_gpus(cluster: Cluster) -> int:
    """Returns how many of this machine's GPUs the job may use. With no driver, it doesn't wait for torch's import."""
    has_no_driver = sys.platform == "linux" and not any(Path(driver).exists() for driver in GPU_DRIVERS)
    if has_no_driver or cluster.gpus_per_worker == 0:
        return 0
    from truetune.model.gpus import count_gpus, require_driver

    require_driver()
    return count_gpus()


def _connect(address: str) -> None:
    """Joins the Ray at `address`, and turns off the progress bars and logs of Ray Data and Ray Train."""
    import ray.data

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
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_options.preserve_order = True
    for name in ("ray.data", "ray.train"):
        logging.getLogger(name).setLevel(logging.CRITICAL)

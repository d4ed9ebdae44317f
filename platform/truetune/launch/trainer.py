"""Runs the workers under Ray Train's TorchTrainer.

Ray Train's controller and helpers each import this module, so it imports torch only where needed.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

import ray.data
import ray.train
from ray.train.backend import Backend, BackendConfig

from truetune.errors import TruetuneError, first_line
from truetune.launch.assignment import Assignment
from truetune.launch.datasets import Delivery
from truetune.runs.summary import Metrics

POLL_S = 0.25
WORKER_ENVIRONMENT = {
    # Fewer page faults: huge pages for torch's tensors, and malloc keeps freed memory for the next pass.
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


class _SharedGpus(Backend):
    share_cuda_visible_devices = True


@dataclass
class OwnProcessGroup(BackendConfig):
    """Stands in for TorchConfig, and leaves torch.distributed to `process_group`."""

    backend: str = "own"

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


class ByRank(ray.train.DataConfig):
    """Gives each worker a dataset of its own. Ray's default split deals blocks in no fixed order."""

    def __init__(self, deliveries: dict[str, Delivery]) -> None:
        super().__init__(datasets_to_split=[])
        self._deliveries = deliveries

    def configure(
        self, datasets: dict[str, ray.data.Dataset], world_size: int, **_: Any
    ) -> list[dict[str, ray.data.DataIterator]]:
        return [
            {name: self._deliveries[name].dataset(rank, world_size).iterator() for name in datasets}
            for rank in range(world_size)
        ]


def fit(assignment: Assignment, deliveries: dict[str, Delivery], meanwhile: Callable[[], None]) -> list[Metrics]:
    """Trains to the end, calling `meanwhile` a few times a second. Returns what the summary needs."""
    from ray.train.torch import TorchTrainer

    cluster, folder = assignment.job.cluster, assignment.folder
    trainer = TorchTrainer(
        _work,
        train_loop_config={"assignment": assignment},
        torch_config=OwnProcessGroup(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=cluster.workers or 1,
            use_gpu=bool(cluster.gpus_per_worker),
            resources_per_worker={"CPU": cluster.cpus_per_worker},
        ),
        run_config=ray.train.RunConfig(
            name=folder.checkpoints.name,
            storage_path=str(folder.path),
            worker_runtime_env={"env_vars": WORKER_ENVIRONMENT},
        ),
        datasets={name: delivery.dataset(0, 1) for name, delivery in deliveries.items()},
        dataset_config=ByRank(deliveries),
    )
    # On the main thread, `fit` would take over Ctrl-C and exit with status 0.
    outcome: Future[ray.train.Result] = Future()
    threading.Thread(target=_settle, args=(outcome, trainer.fit), name="fit", daemon=True).start()
    while not wait([outcome], POLL_S).done:
        meanwhile()
    meanwhile()
    try:
        return outcome.result().return_value
    except ray.train.WorkerGroupError as error:
        failures = list(error.worker_failures.values())
        for failure in failures:
            if isinstance(failure, TruetuneError):
                raise failure from None
        raise TruetuneError(f"A worker failed: {first_line(failures[0])}. See {folder.logs}.") from error


def _work(config: dict[str, Any]) -> list[Metrics]:
    from truetune.launch.worker import work

    return work(config["assignment"])


def _settle(outcome: Future[Any], function: Callable[[], Any]) -> None:
    try:
        outcome.set_result(function())
    except BaseException as error:
        outcome.set_exception(error)

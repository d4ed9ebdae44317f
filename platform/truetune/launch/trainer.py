"""Runs the workers under Ray Train's TorchTrainer.

Ray Train's controller and helpers each import this module, so it imports torch only where needed.
"""

import gc
import os
from dataclasses import dataclass
from typing import Any

import ray.data
import ray.train
from ray.train.backend import Backend, BackendConfig

from truetune.errors import TruetuneError, first_line
from truetune.launch import WORKER_ENVIRONMENT
from truetune.launch.assignment import Assignment
from truetune.launch.datasets import Delivery
from truetune.launch.display import Display
from truetune.launch.restarts import RestartsOnlyIfItHelps, describe_loss
from truetune.launch.stopping import saving_on_signals
from truetune.runs.failure import lasting_cause
from truetune.runs.summary import Metrics
from truetune.storage.places import Place
from truetune.storage.remote import RemotePath

# Ray Train's list of checkpoints. It isn't written atomically, and it is refused once one is gone.
SNAPSHOT = "checkpoint_manager_snapshot.json"
CARRY_ON = "Run the same command again to carry on from the last checkpoint."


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

    def __init__(self, deliveries: dict[str, Delivery], mailbox: Any) -> None:
        super().__init__(datasets_to_split=[])
        self._deliveries, self._mailbox = deliveries, mailbox

    def configure(
        self, datasets: dict[str, ray.data.Dataset], world_size: int, **_: Any
    ) -> list[dict[str, ray.data.DataIterator]]:
        """Called anew in each attempt, when the first of its workers asks for a dataset."""
        first = {"train": ray.get(self._mailbox.first_step.remote()), "val": 1}
        return [
            {name: self._deliveries[name].dataset(rank, world_size, first[name]).iterator() for name in datasets}
            for rank in range(world_size)
        ]


def fit(assignment: Assignment, deliveries: dict[str, Delivery], display: Display) -> list[Metrics]:
    """Trains to the end, through the loss of workers. Returns what the summary needs."""
    folder = assignment.folder
    (folder.checkpoints / SNAPSHOT).unlink(missing_ok=True)
    trainer = _trainer(assignment, deliveries)
    try:
        with display.following(folder), saving_on_signals(assignment.mailbox, display.say):
            return trainer.fit().return_value
    except ray.train.ControllerError as error:
        raise lasting_cause(error.controller_failure, folder) or TruetuneError(
            f"Ray Train's controller failed: {first_line(error.controller_failure)}. {CARRY_ON}"
        ) from None
    except ray.train.WorkerGroupError as error:
        raise TruetuneError(
            f"{describe_loss(error.worker_failures)}, and the {assignment.job.cluster.max_restarts} restarts of "
            f"cluster.max_restarts are used up. See {folder.logs}. {CARRY_ON}"
        ) from None
    except ray.exceptions.RayError as error:
        raise lasting_cause(error, folder) or TruetuneError(f"Ray Train's controller was lost. {CARRY_ON}") from None


def _trainer(assignment: Assignment, deliveries: dict[str, Delivery]) -> Any:
    from ray.train.torch import TorchTrainer

    class Trainer(TorchTrainer):
        def _register_sigint_handler(self, controller: Any) -> None:
            """Ray Train's handler would abort without a checkpoint, and exit with status 0."""

    # A worker can report one checkpoint for each poll by the controller, which by default takes 2 s.
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
    cluster, folder = assignment.job.cluster, assignment.folder
    return Trainer(
        _work,
        train_loop_config={"assignment": assignment},
        torch_config=OwnProcessGroup(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=cluster.workers,
            use_gpu=bool(cluster.gpus_per_worker),
            resources_per_worker={"CPU": cluster.cpus_per_worker},
        ),
        run_config=ray.train.RunConfig(
            name=folder.checkpoints.name,
            **_storage(folder.path),
            worker_runtime_env={"env_vars": WORKER_ENVIRONMENT},
            failure_config=ray.train.FailureConfig(max_failures=cluster.max_restarts),
            callbacks=[RestartsOnlyIfItHelps(assignment)],
        ),
        datasets={name: delivery.dataset(0, 1) for name, delivery in deliveries.items()},
        dataset_config=ByRank(deliveries, assignment.mailbox),
    )


def _storage(path: Place) -> dict[str, Any]:
    if isinstance(path, RemotePath):
        return {"storage_path": path.address, "storage_filesystem": path.filesystem}
    return {"storage_path": str(path)}


def _work(config: dict[str, Any]) -> list[Metrics]:
    gc.disable()  # the imports make many objects and no garbage
    from truetune.launch.worker import work

    gc.freeze()
    gc.enable()
    return work(config["assignment"])

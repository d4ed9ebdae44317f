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

from truetune.errors import TruetuneError, first_line, private_part
from truetune.launch import WORKER_ENVIRONMENT
from truetune.launch.datasets import PlanDataset
from truetune.launch.restarts import RestartsOnlyIfItHelps, describe_loss
from truetune.launch.stopping import saving_on_signals
from truetune.launch.worker.config import WorkerConfig
from truetune.runs.failure import lasting_cause
from truetune.runs.results.summary import Metrics
from truetune.session.display import Display

# Ray Train's list of checkpoints. Ray doesn't write it atomically, and rejects it if a listed checkpoint has been
# deleted, so it is removed before each start.
SNAPSHOT = "checkpoint_manager_snapshot.json"
CARRY_ON = "Run the same command again to carry on from the last checkpoint."


class _SharedGpus(Backend):
    """A Ray Train backend that does nothing but let the workers on a node see each other's GPUs."""

    share_cuda_visible_devices = True


@dataclass
class OwnProcessGroup(BackendConfig):
    """Replaces Ray's TorchConfig, so that `worker/process_group.py` sets up torch.distributed instead of Ray."""

    backend: str = "own"

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


class ByRank(ray.train.DataConfig):
    """Gives each worker a dataset of its own. Ray's default split hands out blocks in no fixed order."""

    def __init__(self, plan_datasets: dict[str, PlanDataset], coordinator: Any) -> None:
        super().__init__(datasets_to_split=[])
        self._plan_datasets = plan_datasets
        self._coordinator = coordinator

    def configure(
        self, datasets: dict[str, ray.data.Dataset], world_size: int, **_: Any
    ) -> list[dict[str, ray.data.DataIterator]]:
        """Returns each worker's datasets. Ray calls it in each attempt, when a worker first asks for a dataset."""
        first = {"train": ray.get(self._coordinator.first_step.remote()), "val": 1, "start": 1}
        return [
            {name: self._plan_datasets[name].dataset(rank, world_size, first[name]).iterator() for name in datasets}
            for rank in range(world_size)
        ]


def fit(config: WorkerConfig, plan_datasets: dict[str, PlanDataset], display: Display) -> list[Metrics]:
    """Calls `train` while showing the workers' progress. Ctrl-C makes them save a checkpoint and stop."""
    with display.following(config.session.folder), saving_on_signals(lambda: [config.coordinator], display.say):
        return train(config, plan_datasets)


def train(config: WorkerConfig, plan_datasets: dict[str, PlanDataset]) -> list[Metrics]:
    """Trains to the end or to a sweep's pause, restarting lost workers. Returns the history of metrics."""
    folder = config.session.folder
    (folder.checkpoints / SNAPSHOT).unlink(missing_ok=True)
    trainer = _trainer(config, plan_datasets)
    try:
        return trainer.fit().return_value
    except ray.train.ControllerError as error:
        raise lasting_cause(error.controller_failure, folder) or TruetuneError(
            f"Ray Train's controller failed: {first_line(error.controller_failure)}. {CARRY_ON}"
        ) from None
    except ray.train.WorkerGroupError as error:
        raise TruetuneError(
            f"{describe_loss(error.worker_failures)}, and the {config.session.cluster.max_restarts} restarts of "
            f"cluster.max_restarts are used up. See {folder.logs}. {CARRY_ON}"
        ) from None
    except ray.exceptions.RayError as error:
        raise lasting_cause(error, folder) or TruetuneError(f"Ray Train's controller was lost. {CARRY_ON}") from None


def _trainer(config: WorkerConfig, plan_datasets: dict[str, PlanDataset]) -> Any:
    """Returns the TorchTrainer for a run."""
    from ray.train.torch import TorchTrainer

    private_part("ray.train.torch:TorchTrainer._register_sigint_handler")
    private_part("ray.train.torch:TorchTrainer._create_default_callbacks")
    cleaner = private_part("ray.train.v2._internal.callbacks.placement_group_callback:PlacementGroupCleanerCallback")

    class QuietTrainer(TorchTrainer):
        def _register_sigint_handler(self, controller: Any) -> None:
            """Does nothing: Ray Train's handler would abort without a checkpoint, and exit with status 0."""

        def _create_default_callbacks(self) -> list[Any]:
            """Returns Ray Train's callbacks. On a private Ray, leaves out the one that watches for a lost controller.

            That callback starts an actor which asks the dashboard every second, and a private Ray has no dashboard.
            """
            callbacks = super()._create_default_callbacks()
            return [each for each in callbacks if not (config.on_private_ray and isinstance(each, cleaner))]

    # A worker can report one checkpoint for each poll by the controller, which by default takes 2 s.
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
    cluster, folder = config.session.cluster, config.session.folder
    return QuietTrainer(
        _work,
        train_loop_config={"config": config},
        torch_config=OwnProcessGroup(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=cluster.workers,
            use_gpu=bool(cluster.gpus_per_worker),
            resources_per_worker={"CPU": cluster.cpus_per_worker},
        ),
        run_config=ray.train.RunConfig(
            name=folder.checkpoints.name,
            storage_path=folder.path.address,
            storage_filesystem=folder.path.filesystem,
            worker_runtime_env={"env_vars": WORKER_ENVIRONMENT},
            failure_config=ray.train.FailureConfig(max_failures=cluster.max_restarts),
            callbacks=[RestartsOnlyIfItHelps(config)],
        ),
        datasets={name: plan_dataset.dataset(0, 1) for name, plan_dataset in plan_datasets.items()},
        dataset_config=ByRank(plan_datasets, config.coordinator),
    )


def _work(arguments: dict[str, Any]) -> list[Metrics]:
    """What TorchTrainer runs in each worker: imports the worker's code, and calls it."""
    gc.disable()  # the imports make many objects and no garbage
    from truetune.launch.worker.main import work

    gc.freeze()
    gc.enable()
    return work(arguments["config"])

"""Ray as a session's `Host`: Ray Data brings the steps, and the coordinator brings a request to stop."""

import functools
from collections.abc import Iterator
from typing import Any

import ray
import ray.train
from ray.train.collective import barrier

from truetune.data.examples import Step
from truetune.data.shares import Shares
from truetune.launch.cluster.visibility import this_node
from truetune.preflight.checked_data import PlanName
from truetune.storage.location import Location


class RayHost:
    """The `Host` of a session that runs in a Ray Train worker. `session/host.py` describes each method."""

    def __init__(self, coordinator: Any, preemptible: bool) -> None:
        context = ray.train.get_context()
        self._coordinator = coordinator
        self._preemptible = preemptible
        self._leads = context.get_world_rank() == 0
        self._shares: dict[PlanName, Shares] = {}
        self.node = this_node()
        self.is_first_on_node = context.get_local_rank() == 0

    def begin(self, first_step: int) -> None:
        if self._leads:
            ray.get(self._coordinator.begin.remote(first_step))
        barrier()  # no worker may ask for its dataset until the coordinator knows the first step

    def steps(self, plan: PlanName, first: int = 1) -> Iterator[Step]:
        """Yields this worker's steps of a plan. The training dataset starts at the step that was given to `begin`."""
        if plan not in self._shares:
            self._shares[plan] = Shares(functools.partial(_tables, plan))
        return (step for step in self._shares[plan] if step.number >= first)

    def should_stop(self) -> bool:
        return bool(ray.get(self._coordinator.stopping.remote()))

    def preempted_nodes(self) -> set[str]:
        notice = ray.train.get_preemption_info() if self._preemptible else None  # asking makes all workers meet
        return set(notice.preempted_node_ids) if notice else set()

    def on_checkpoint(self, step: int, path: Location) -> None:
        checkpoint = ray.train.Checkpoint(path.address, path.filesystem) if self._leads else None
        ray.train.report({"step": step}, checkpoint, checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD)


def _tables(plan: PlanName) -> Iterator[Any]:
    """Yields the tables of this worker's Ray Data shard of a plan."""
    shard = ray.train.get_dataset_shard(plan)
    assert shard is not None
    yield from shard.iter_batches(batch_size=None, batch_format="pyarrow")

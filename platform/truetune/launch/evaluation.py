"""The Ray Data stage of `truetune eval` and `truetune data generate`, whose actors each hold the model."""

import functools
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypeVar

import ray
import ray.data

from truetune.data.rows import Row
from truetune.errors import InputError, TruetuneError, first_line
from truetune.evaluation.evaluator import Candidate, Evaluator
from truetune.job.schema import Cluster
from truetune.launch import WORKER_ENVIRONMENT
from truetune.launch.cluster.capacity import size_workers, wait_for_room
from truetune.launch.cluster.visibility import this_node
from truetune.preflight.named_models import find_named
from truetune.session.display import Display
from truetune.storage.location import locate

T = TypeVar("T")


def has_gpus() -> bool:
    return "GPU" in ray.cluster_resources()


def map_on_cluster(
    method: Callable[[Evaluator, list[Row]], T],
    candidate: Candidate,
    rows: Iterable[list[Row]],
    workers: int | None,
    display: Display,
) -> Iterator[T]:
    """Yields what a method of `Evaluator` gives for each group of rows, in their order. Ray must be connected."""
    on_gpu, groups = has_gpus(), [{"rows": pickle.dumps(group)} for group in rows]
    cluster = size_workers(Cluster(workers=workers and min(workers, len(groups))), len(groups), lambda _: None)
    wait_for_room(cluster, display)
    path = locate(candidate.name)
    # Ray complains of an actor that may restart and has large arguments, as a tokenizer is.
    stored = ray.put(candidate)
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # max_restarts has no other way in
    dataset = ray.data.from_items(groups, override_num_blocks=len(groups)).map_batches(
        _Actor,
        batch_size=1,
        fn_constructor_args=(method, stored, str(path.absolute()) if path.exists() else candidate.name, on_gpu),
        compute=ray.data.ActorPoolStrategy(size=cluster.most_workers, max_tasks_in_flight_per_actor=1),
        num_cpus=1,
        num_gpus=int(on_gpu),
        max_restarts=cluster.max_restarts,
        runtime_env={"env_vars": WORKER_ENVIRONMENT},
    )
    try:
        for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
            for outcome in map(pickle.loads, table["outcome"].to_pylist()):
                if isinstance(outcome, TruetuneError):
                    raise outcome
                yield outcome
    except ray.exceptions.RayError as error:
        cause = first_line(getattr(error, "cause", error))
        raise TruetuneError(f"A worker failed ({cause}). Check the nodes' memory, or pass fewer --workers.") from None


class _Actor:
    def __init__(
        self, method: Callable[..., object], candidate: "ray.ObjectRef[Candidate]", name: str, on_gpu: bool
    ) -> None:
        self._method, self._candidate, self._name, self._on_gpu = method, ray.get(candidate), name, on_gpu

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[bytes]]:
        try:
            return {
                "outcome": [pickle.dumps(self._method(self._evaluator, pickle.loads(rows))) for rows in batch["rows"]]
            }
        except TruetuneError as error:  # as data, it stays one message
            return {"outcome": [pickle.dumps(error)]}

    @functools.cached_property
    def _evaluator(self) -> Evaluator:
        asked = self._candidate.files
        with ExitStack() as copies:
            try:
                files = find_named(self._name, asked.trust_remote_code, copies, asked.revision)
            except InputError as error:
                raise InputError(f"On {this_node()}: {error}") from None
            return Evaluator(replace(self._candidate, files=files), self._on_gpu, print)

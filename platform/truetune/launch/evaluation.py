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
    """Returns whether the connected Ray cluster has a GPU."""
    return "GPU" in ray.cluster_resources()


def map_on_cluster(
    method: Callable[[Evaluator, list[Row]], T],
    candidate: Candidate,
    rows: Iterable[list[Row]],
    workers: int | None,
    display: Display,
) -> Iterator[T]:
    """Calls a method of `Evaluator` on each group of rows, in Ray actors, and yields the results in order.

    Ray must be connected. `workers` is the number of actors; None means as many as the cluster can keep busy.
    """
    on_gpu = has_gpus()
    groups = [{"rows": pickle.dumps(group)} for group in rows]
    asked_for = Cluster(workers=min(workers, len(groups)) if workers else workers)
    cluster = size_workers(asked_for, packs_per_step=len(groups), warn=lambda _: None)
    wait_for_room(cluster, display)
    path = locate(candidate.name)
    # Passed by reference, since Ray warns about a restartable actor with large arguments, such as a tokenizer.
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
    """A Ray Data actor that loads the model on first use, and calls one method of `Evaluator` on each batch."""

    def __init__(
        self, method: Callable[..., object], candidate: "ray.ObjectRef[Candidate]", name: str, on_gpu: bool
    ) -> None:
        self._method = method
        self._candidate = ray.get(candidate)
        self._name = name
        self._on_gpu = on_gpu

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[bytes]]:
        try:
            return {
                "outcome": [pickle.dumps(self._method(self._evaluator, pickle.loads(rows))) for rows in batch["rows"]]
            }
        except TruetuneError as error:  # returned rather than raised, so that Ray doesn't wrap it in a traceback
            return {"outcome": [pickle.dumps(error)]}

    @functools.cached_property
    def _evaluator(self) -> Evaluator:
        """The evaluator. The model is found again by name, since the driver's folder may not be on this node."""
        asked = self._candidate.files
        with ExitStack() as copies:
            try:
                files = find_named(self._name, asked.trust_remote_code, copies, asked.revision)
            except InputError as error:
                raise InputError(f"On {this_node()}: {error}") from None
            return Evaluator(replace(self._candidate, files=files), self._on_gpu, print)

"""The Ray Data stage of commands such as `truetune eval`, whose actors each hold a trained model."""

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
Load = Callable[[bool], Callable[[Any], T]]  # loads a model, on a GPU or not, and returns a function that uses it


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
    """Calls a method of `Evaluator` on each group of rows, as `map_in_actors` does."""
    path = locate(candidate.name)
    name = str(path.absolute()) if path.exists() else candidate.name
    return map_in_actors(functools.partial(_load_method, method, candidate, name), rows, workers, display)


def _load_method(method: Callable[..., T], candidate: Candidate, name: str, on_gpu: bool) -> Callable[[list[Row]], T]:
    """Loads an evaluator. The model is found again by name, since the driver's folder may not be on this node."""
    asked = candidate.files
    with ExitStack() as copies:
        files = find_named(name, asked.trust_remote_code, copies, asked.revision)
        files = replace(files, processor_kwargs=asked.processor_kwargs)
        return functools.partial(method, Evaluator(replace(candidate, files=files), on_gpu, print))


def map_in_actors(load: Load[T], items: Iterable[Any], workers: int | None, display: Display) -> Iterator[T]:
    """Has Ray actors each `load` a function once, and call it on the items. Yields the results in order.

    Ray must be connected. `workers` is the number of actors; None means as many as the cluster can keep busy.
    """
    on_gpu = has_gpus()
    pickled = [{"item": pickle.dumps(item)} for item in items]
    asked_for = Cluster(workers=min(workers, len(pickled)) if workers else workers)
    cluster = size_workers(asked_for, packs_per_step=len(pickled), warn=lambda _: None)
    wait_for_room(cluster, display)
    stored, done = ray.put(load), 0  # once for all actors, since it may hold a tokenizer
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # max_restarts has no other way in
    for restarts in range(cluster.max_restarts + 1):
        dataset = ray.data.from_items(pickled[done:], override_num_blocks=len(pickled) - done).map_batches(
            _Actor,
            batch_size=1,
            fn_constructor_args=(stored, on_gpu),
            compute=ray.data.ActorPoolStrategy(size=cluster.most_workers, max_tasks_in_flight_per_actor=1),
            num_cpus=1,
            num_gpus=int(on_gpu),
            max_restarts=0,  # with any, Ray prints an error about Ray Data's own arguments. This loop restarts them.
            runtime_env={"env_vars": WORKER_ENVIRONMENT},
        )
        try:
            for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
                for outcome in map(pickle.loads, table["outcome"].to_pylist()):
                    if isinstance(outcome, TruetuneError):
                        raise outcome
                    done += 1
                    yield outcome
        except ray.exceptions.RayError as error:
            if restarts == cluster.max_restarts or isinstance(error, ray.exceptions.RayTaskError):
                cause = first_line(getattr(error, "cause", error))
                fix = "Check the nodes' memory, or pass fewer --workers."
                raise TruetuneError(f"A worker failed ({cause}). {fix}") from None
        if done == len(pickled):
            return


class _Actor:
    """A Ray Data actor that loads its function on first use, and calls it on each item."""

    def __init__(self, load: "ray.ObjectRef[Load[object]]", on_gpu: bool) -> None:
        self._load = ray.get(load)
        self._on_gpu = on_gpu

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[bytes]]:
        try:
            return {"outcome": [pickle.dumps(self._function(pickle.loads(item))) for item in batch["item"]]}
        except TruetuneError as error:  # returned rather than raised, so that Ray doesn't wrap it in a traceback
            return {"outcome": [pickle.dumps(error)]}

    @functools.cached_property
    def _function(self) -> Callable[[Any], object]:
        try:
            return self._load(self._on_gpu)
        except InputError as error:
            raise InputError(f"On {this_node()}: {error}") from None

"""The Ray Data stage that runs a teacher once. It checks the parts that are there, and makes the rest."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import ray
import ray.data

from truetune.data.lessons import TeacherCache
from truetune.data.packs import examples_at
from truetune.errors import InputError, TruetuneError, first_line
from truetune.launch import WORKER_ENVIRONMENT
from truetune.launch.assignment import Assignment
from truetune.launch.datasets import Delivery
from truetune.launch.display import Display
from truetune.launch.node_model import fetch_to_this_node
from truetune.runs.conditions import Conditions, library_versions
from truetune.runs.failure import in_our_words
from truetune.runs.record import read_record

Batch = dict[str, Any]
CARRY_ON = "Run the same command again: it keeps the parts that are done."


def fill_caches(
    assignment: Assignment, caches: Mapping[Any, TeacherCache], deliveries: Mapping[str, Delivery], display: Display
) -> list[Conditions]:
    """Both are by split. Returns the different conditions that the parts were computed with."""
    parts = [{"split": split, "part": part} for split, cache in caches.items() for part in cache.parts]
    stored = {(split, name) for split, cache in caches.items() for name in cache.folder.glob("part-*")}
    there = [each for each in parts if (each["split"], caches[each["split"]].path(each["part"])) in stored]
    conditions = set()
    try:
        for row in _results(there, lambda some: some.map_batches(_check, batch_size=None, fn_args=(deliveries,))):
            if row["conditions"]:
                conditions.add(row["conditions"])
                parts.remove({"split": row["split"], "part": row["part"]})
        total, root = sum(len(cache.parts) for cache in caches.values()), caches["train"].root
        if not parts:
            display.say(f"Using the teacher cache in {root}.")
        else:
            display.say(f"Running the teacher on {len(parts)} of the {total} parts of its cache in {root}.")
        for done, row in enumerate(_results(parts, lambda some: _teach(some, assignment, deliveries, len(parts))), 1):
            conditions.add(row["conditions"])
            for message in row["warnings"]:
                display.warn(message)
            if done * 10 // len(parts) > (done - 1) * 10 // len(parts):
                display.say(f"teacher cache: {done}/{len(parts)}")
    except ray.exceptions.RayError as error:
        raise TruetuneError(f"The teacher's stage failed ({first_line(error)}). {CARRY_ON}") from None
    return [json.loads(each) for each in sorted(conditions)]


def _results(parts: list[Batch], stage: Callable[[Any], Any]) -> Iterator[Batch]:
    """In any order. A block is one part."""
    if not parts:
        return
    dataset = stage(ray.data.from_items(parts, override_num_blocks=len(parts)))
    dataset.context.execution_options.preserve_order = False
    for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for text in table["outcome"].to_pylist():
            if "error" in (row := json.loads(text)):
                raise (InputError if row["is_input"] else TruetuneError)(row["error"])
            yield row


def _outcome(batch: Batch, work: Callable[[str, int], Batch]) -> Batch:
    """Our errors travel as data, which keeps them one message."""
    [split], [part] = batch["split"], batch["part"].tolist()
    try:
        outcome = {"split": split, "part": part} | work(split, part)
    except TruetuneError as error:
        outcome = {"error": str(error), "is_input": isinstance(error, InputError)}
    return {"outcome": [json.dumps(outcome)]}


def _check(batch: Batch, deliveries: Mapping[str, Delivery]) -> Batch:
    def check(split: str, part: int) -> Batch:
        found = deliveries[split].open_cache().conditions_of(part)
        return {"conditions": found and json.dumps(found, sort_keys=True)}

    return _outcome(batch, check)


def _teach(parts: Any, assignment: Assignment, deliveries: Mapping[str, Delivery], count: int) -> Any:
    """On as many processes as there will be workers, each with a worker's resources."""
    cluster = assignment.job.cluster
    return parts.map_batches(
        _Teaching,
        batch_size=None,
        fn_constructor_args=(assignment, deliveries),
        compute=ray.data.ActorPoolStrategy(
            min_size=min(cluster.fewest_workers, count), max_size=min(cluster.most_workers, count)
        ),
        num_cpus=cluster.cpus_per_worker,
        num_gpus=cluster.gpus_per_worker,
        max_restarts=cluster.max_restarts,
        max_task_retries=cluster.max_restarts,
        runtime_env={"env_vars": WORKER_ENVIRONMENT},
    )


class _Teaching:
    """It loads the teacher for its first part, since Ray Data would retry a failing constructor."""

    def __init__(self, assignment: Assignment, deliveries: Mapping[str, Delivery]) -> None:
        self._assignment, self._deliveries = assignment, deliveries
        self._teacher: Any = None
        self._conditions: Conditions = {}
        self._warnings: list[str] = []

    def __call__(self, batch: Batch) -> Batch:
        return _outcome(batch, self._write)

    def _write(self, split: str, part: int) -> Batch:
        from truetune.engine.teacher import write_lessons

        delivery = self._deliveries[split]
        with in_our_words(self._assignment.folder):
            self._teacher = self._teacher or self._load()
            cache = delivery.open_cache()
            examples = list(examples_at(cache.rows_of(part), ray.get(delivery.tables)))
            cache.write_part(part, write_lessons(self._teacher, examples, cache.format), self._conditions)
        return {"conditions": json.dumps(self._conditions, sort_keys=True), "warnings": self._warnings}

    def _load(self) -> Any:
        from truetune.engine.assembly import Assembly
        from truetune.engine.device import choose_device, configure_torch

        job, base, record = self._assignment.job, self._assignment.teacher, read_record(self._assignment.folder)
        assert base
        cluster, kernel = job.cluster, (record["device"] or {}).get("matmul")
        device, _ = choose_device(bool(cluster.gpus_per_worker), job.train.precision, kernel)
        configure_torch(device, cluster.cpus_per_worker, exact=True)
        self._conditions = {"device": device.conditions, "versions": library_versions()}
        assembly = Assembly(job, device, self._assignment.longest, {}, self._warnings.append)
        return assembly.teacher(fetch_to_this_node(base, record["pins"][base.section]["files"]), shard=False)

"""The Ray Data stage that fills the teacher's top-k cache. It checks the existing parts, and computes the rest."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import ray
import ray.data

from truetune.data.examples import Example
from truetune.data.teacher_cache import FilledPart, TeacherCache
from truetune.errors import InputError, TruetuneError, first_line
from truetune.job.schema import Split
from truetune.launch import WORKER_ENVIRONMENT
from truetune.launch.cluster.visibility import this_node
from truetune.launch.datasets import PlanDataset
from truetune.launch.worker.config import WorkerConfig
from truetune.runs.environment import Environment
from truetune.runs.failure import translate_errors
from truetune.session.display import Display
from truetune.session.teacher_parts import TeacherRunner
from truetune.storage import usage

CARRY_ON = "Run the same command again: it keeps the parts that are done."


def fill_caches(
    config: WorkerConfig,
    caches: Mapping[Split, TeacherCache],
    plan_datasets: Mapping[str, PlanDataset],
    display: Display,
) -> dict[tuple[Split, int], FilledPart]:
    """Computes the cache parts that are missing. Returns every part, by its split and its number."""
    for cache in caches.values():
        usage.use(cache.folder)
    parts = [(split, part) for split, cache in caches.items() for part in cache.parts]
    display.say(f"Teacher cache: {len(parts)} parts in {caches['train'].root}.")
    filled = {}
    made = 0
    for done, outcome in enumerate(_outcomes(config, plan_datasets, parts), 1):
        if "error" in outcome:
            kind = InputError if outcome["is_input"] else TruetuneError
            raise kind(outcome["error"])
        part = filled[outcome["split"], outcome["number"]] = FilledPart(**outcome["part"])
        made += part.is_new
        for message in outcome["warnings"]:
            display.warn(message)
        passes_a_tenth = done * 10 // len(parts) > (done - 1) * 10 // len(parts)
        if part.is_new and done < len(parts) and passes_a_tenth:
            display.say(f"Teacher cache: {done}/{len(parts)}")
    display.say(f"Teacher cache: {made} parts made, {len(parts) - made} reused.")
    return filled


def _outcomes(
    config: WorkerConfig, plan_datasets: Mapping[str, PlanDataset], parts: list[tuple[Split, int]]
) -> Iterator[dict[str, Any]]:
    """Fills the parts in Ray Data tasks, one for each worker, and yields each part's outcome as soon as it is done."""
    cluster = config.session.cluster
    count = min(cluster.most_workers, len(parts))
    dataset = ray.data.from_items([{"share": share} for share in range(count)], override_num_blocks=count)
    dataset.context.execution_options.preserve_order = False
    dataset.context.target_max_block_size = 1  # or a task would keep its outcomes until it ends
    dataset = dataset.map_batches(
        _work,
        batch_size=1,
        fn_args=(config, plan_datasets, [parts[share::count] for share in range(count)]),
        num_cpus=cluster.cpus_per_worker,
        num_gpus=cluster.gpus_per_worker,
        max_calls=1,  # the process ends, and with it the teacher's memory
        runtime_env={"env_vars": WORKER_ENVIRONMENT},
    )
    try:
        for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            yield from map(json.loads, table["outcome"].to_pylist())
    except ray.exceptions.RayError as error:
        cause = first_line(getattr(error, "cause", error))
        raise TruetuneError(f"The teacher's stage failed ({cause}). {CARRY_ON}") from None


def _work(
    batch: dict[str, Any], config: WorkerConfig, plan_datasets: Mapping[str, PlanDataset], shares: list[Any]
) -> Iterator[dict[str, list[str]]]:
    """What a Ray Data task runs: fills its share of the parts, and yields each one's outcome as JSON."""
    for share in batch["share"].tolist():
        task = _Task(config, ray.get(config.coordinator.count.remote(f"teacher {share}")))
        for split, part in shares[share]:
            try:
                with translate_errors(config.session.folder):
                    outcome = task.fill(plan_datasets[split], part) | {"split": split, "number": part}
            except TruetuneError as error:  # returned rather than raised, so that Ray doesn't wrap it in a traceback
                outcome = {"error": str(error), "is_input": isinstance(error, InputError)}
            yield {"outcome": [json.dumps(outcome)]}


class _Task:
    """Fills one share of the parts, in a process of its own."""

    def __init__(self, config: WorkerConfig, attempt: int) -> None:
        """`attempt` is how many times Ray Data has started this share. Ray Data itself would retry without limit."""
        self._restarts = config.session.cluster.max_restarts
        self._attempt = attempt
        self._warnings: list[str] = []
        self._teacher = TeacherRunner(config.session, this_node(), self._warnings.append)

    def fill(self, plan_dataset: PlanDataset, part: int) -> dict[str, Any]:
        """Checks one part of the cache, computes it if need be, and returns the outcome for the driver."""
        cache, tables = ray.get([plan_dataset.cache, plan_dataset.tables])
        return {"part": vars(cache.fill(part, tables, self._compute)), "warnings": self._warnings}

    def _compute(self, examples: list[Example]) -> tuple[Iterator[bytes], Environment]:
        if self._attempt > self._restarts + 1:
            raise TruetuneError(
                f"The teacher's process was lost, and the {self._restarts} restarts of cluster.max_restarts "
                f"are used up. Each process holds the whole teacher, so check the nodes' memory. {CARRY_ON}"
            )
        return self._teacher(examples)

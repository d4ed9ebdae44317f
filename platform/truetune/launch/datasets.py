"""Ray Data's two stages: manifests into token tables, and token tables into each worker's steps."""

import functools
import math
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import ray.data
from ray.data import TaskPoolStrategy
from ray.data.block import BlockMetadata

from truetune.data.manifest import Chunk, Manifests
from truetune.data.plan import Plan
from truetune.data.shares import TokenTables, gather_share
from truetune.data.teacher_cache import TeacherCache
from truetune.data.tokenize.cache import TokenCache
from truetune.data.tokenize.tables import INDEX_SCHEMA, TABLE_SCHEMA
from truetune.errors import ManifestError, private_part

# Tokenising takes a task for each chunk. With many chunks, a task takes several, so that there are about TASKS tasks.
TASKS = 32
CHUNKS_PER_TASK = 16  # at most
EXAMPLES_PER_TASK = 8192  # that one task gathers into steps
# With a teacher cache, tasks are smaller: the first step waits while a task reads its entries, with one request each.
CACHED_PER_TASK = 1024
CACHED_BYTES_PER_TASK = 2**27
REST_S = 0.1  # between looks at whether a worker has taken the table that is ready


@dataclass(frozen=True)
class TokenisedSplit:
    """A split's token tables, which stay in Ray's object store."""

    dataset: ray.data.Dataset

    def tables(self) -> TokenTables:
        """Returns a handle through which any Ray task can fetch examples from the tables."""
        bundles = list(self.dataset.iter_internal_ref_bundles())
        lengths = [block.num_rows for bundle in bundles for block in bundle.metadata]
        return TokenTables([block for bundle in bundles for block in bundle.block_refs], lengths, _fetch)

    def index_tables(self) -> list[pa.Table]:
        """Returns the rows' lengths and hashes, in file order. Raises ManifestError for the first invalid row."""
        for table in self._index_tables:
            if refusals := table["refusal"].drop_null():
                raise ManifestError(refusals[0].as_py())
        return self._index_tables

    @functools.cached_property
    def _index_tables(self) -> list[pa.Table]:
        columns = self.dataset.select_columns([*INDEX_SCHEMA.names, "refusal"])
        return list(columns.iter_batches(batch_size=None, batch_format="pyarrow"))


def _fetch(blocks: list[Any]) -> list[pa.Table]:
    return ray.get(blocks)


def tokenise_manifests(manifests: Manifests, cache: TokenCache) -> TokenisedSplit:
    """Tokenises a split's manifests on Ray Data, or takes their tables from the cache."""
    # Ray Data's own readers split on U+2028 and coerce types, so each task reads a byte range.
    chunks = manifests.chunks
    count = len(chunks)
    chunks_per_task = max(1, min(count // TASKS, CHUNKS_PER_TASK))
    dataset = ray.data.range(count, override_num_blocks=math.ceil(count / chunks_per_task))
    dataset = dataset.map_batches(_tokenise, batch_size=None, fn_args=(ray.put((chunks, cache)),))
    return TokenisedSplit(dataset.materialize())


def _tokenise(batch: dict[str, Any], work: "ray.ObjectRef[tuple[Sequence[Chunk], TokenCache]]") -> Iterator[pa.Table]:
    """Yields the token table of each chunk in the batch, with a `refusal` column for any invalid row's error."""
    chunks, cache = ray.get(work)
    for index in batch["id"]:
        # An error is returned as data. If it were raised, the user would see the fastest task's, not the first line's.
        try:
            table, refusal = cache.table(chunks[index]), None
        except ManifestError as error:
            table, refusal = pa.Table.from_pylist([{}], TABLE_SCHEMA), str(error)
        yield table.append_column("refusal", pa.repeat(pa.scalar(refusal, pa.string()), len(table)))


@dataclass(frozen=True)
class PlanDataset:
    """Makes the Ray Data datasets that deliver a plan's steps to the workers.

    The plan and the tokens stay in Ray's object store, and each task fetches only the tables that it needs.
    """

    plan: "ray.ObjectRef[Plan]"
    tables: "ray.ObjectRef[TokenTables]"
    cache: "ray.ObjectRef[TeacherCache | None]"
    # Each epoch's shuffled order; empty if epochs are so small that each task shuffles them itself.
    orders: "dict[int, ray.ObjectRef[np.ndarray]]"
    total_steps: int
    epoch_ends: list[int]  # the last step of each epoch in `orders`
    steps_per_task: int

    @staticmethod
    def of(plan: Plan, tables: TokenTables, cache: TeacherCache | None = None) -> "PlanDataset":
        """Puts a plan, its split's token tables and any teacher cache into Ray's object store."""
        examples = EXAMPLES_PER_TASK
        if cache and cache.parts:  # reading `parts` works out the cache's layout once, before it is copied
            examples = min(CACHED_PER_TASK, CACHED_BYTES_PER_TASK * len(cache.examples) // cache.size)
        is_large = max(map(plan.epoch_size, plan.first_epochs)) > 4 * examples
        epochs = plan.epoch_of(plan.total_steps) if is_large else 0
        index_type = np.min_scalar_type(-1 - len(plan.examples))  # signed, for EMPTY
        orders = {epoch: ray.put(plan.order(epoch).astype(index_type)) for epoch in range(1, epochs + 1)}
        return PlanDataset(
            plan=ray.put(plan),
            tables=ray.put(tables),
            cache=ray.put(cache),
            orders=orders,
            total_steps=plan.total_steps,
            epoch_ends=[plan.steps_before(epoch + 1) for epoch in orders],
            steps_per_task=max(1, examples // plan.batch_size),
        )

    def dataset(self, rank: int, workers: int, first_step: int = 1) -> ray.data.Dataset:
        """Returns one worker's share of every step from `first_step` on, in order. Earlier steps are never read."""
        firsts = range(first_step, self.total_steps + 1, self.steps_per_task)
        tasks = [self.task(first, rank, workers) for first in firsts]
        # The tasks ask for no CPU, since the workers may hold every one.
        pool = TaskPoolStrategy(size=1)
        dataset = ray.data.read_datasource(_Shares(tasks), override_num_blocks=len(tasks), num_cpus=0, compute=pool)
        dataset.context.execution_options.preserve_order = True
        if len(tasks) > 1:
            dataset.context.custom_execution_callback_classes = [_RestsWhileAhead]
        return dataset

    def task(self, first: int, rank: int, workers: int) -> Callable[[], Iterator[pa.Table]]:
        """Returns a function that gathers worker `rank`'s share of `steps_per_task` steps, from step `first` on."""
        last = min(first + self.steps_per_task - 1, self.total_steps)
        epochs = range(bisect_left(self.epoch_ends, first) + 1, bisect_left(self.epoch_ends, last) + 2)
        orders = {epoch: self.orders[epoch] for epoch in epochs} if self.orders else {}
        stored: list[Any] = [self.plan, self.tables, self.cache]

        def gather() -> Iterator[pa.Table]:
            plan, tables, cache = ray.get(stored)
            steps = plan.steps(first, last, (lambda epoch: ray.get(orders[epoch])) if orders else None)
            yield gather_share(steps, tables, rank, workers, cache and cache.read)

        return gather


_ExecutionCallback: Any = private_part("ray.data._internal.execution.execution_callback:ExecutionCallback")


class _RestsWhileAhead(_ExecutionCallback):
    """Pauses Ray Data's executor, a thread in the worker, for as long as a table is ready that nobody has taken.

    The iterator's prefetching still keeps a few tables ahead of training. Left alone, the executor would gather steps
    until its share of the object store was full, and then loop without sleeping, in competition for the worker's GIL.
    """

    def on_execution_step(self, executor: Any) -> None:
        while not (executor._consumer_idling() or executor._shutdown):
            time.sleep(REST_S)


class _Shares(ray.data.Datasource):
    """A Ray Data source with one read task for each of the given functions."""

    def __init__(self, readers: Sequence[Callable[[], Iterator[pa.Table]]]) -> None:
        super().__init__()
        self._readers = readers

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None, input_files=None)
        return [ray.data.ReadTask(reader, unknown) for reader in self._readers]

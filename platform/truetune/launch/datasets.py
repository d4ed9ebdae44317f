"""Ray Data's two stages: manifests into token tables, and token tables into each worker's steps."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.data import TaskPoolStrategy
from ray.data.block import BlockMetadata

from truetune.data.manifest import Chunk, Manifests
from truetune.data.packs import gather
from truetune.data.plan import Plan
from truetune.data.teacher_cache import TeacherCache
from truetune.data.tokenize.cache import TokenCache
from truetune.data.tokenize.tables import INDEX_SCHEMA, TABLE_SCHEMA
from truetune.errors import ManifestError

TASKS, CHUNKS_PER_TASK = 32, 16  # past so many tasks, each takes more chunks, up to this
EXAMPLES_PER_TASK = 8192
# The first step waits for a task to read its lessons, one request each.
LESSONS_PER_TASK, LESSON_BYTES_PER_TASK = 1024, 2**27


@dataclass
class Tokenised:
    """A split's token tables, which stay in Ray's object store."""

    dataset: ray.data.Dataset
    reused: int = 0  # how many of the rows that `index_tables` gave came from the cache

    def index_tables(self) -> Iterator[pa.Table]:
        """The lengths and hashes, in file order. Raises the first refusal among the rows."""
        columns = self.dataset.select_columns([*INDEX_SCHEMA.names, "refusal", "reused"])
        for table in columns.iter_batches(batch_size=None, batch_format="pyarrow"):
            if refusals := table["refusal"].drop_null():
                raise ManifestError(refusals[0].as_py())
            self.reused += int(table["reused"].to_numpy()[table["starts_line"].to_numpy()].sum())
            yield table


def tokenise_manifests(manifests: Manifests, cache: TokenCache) -> Tokenised:
    # Ray Data's own readers split on U+2028 and coerce types, so each task reads a byte range.
    count = len(chunks := manifests.chunks)
    dataset = ray.data.range(count, override_num_blocks=-(-count // max(1, min(count // TASKS, CHUNKS_PER_TASK))))
    dataset = dataset.map_batches(_tokenise, batch_size=None, fn_args=(ray.put((chunks, cache)),))
    return Tokenised(dataset.materialize())


def _tokenise(batch: dict[str, Any], work: "ray.ObjectRef[tuple[Sequence[Chunk], TokenCache]]") -> Iterator[pa.Table]:
    chunks, cache = ray.get(work)
    for place in batch["id"]:
        # A refusal travels as data. Raised here, the fastest task's would win, not the first line's.
        try:
            (table, reused), refusal = cache.table(chunks[place]), None
        except ManifestError as error:
            table, reused, refusal = pa.Table.from_pylist([{}], TABLE_SCHEMA), False, str(error)
        table = table.append_column("refusal", pa.repeat(pa.scalar(refusal, pa.string()), len(table)))
        yield table.append_column("reused", pa.repeat(reused, len(table)))


@dataclass(frozen=True)
class PlanDataset:
    """A plan and the token tables that it indexes, by reference."""

    plan: "ray.ObjectRef[Plan]"
    tables: "list[ray.ObjectRef[pa.Table]]"
    total_steps: int
    steps_per_task: int
    cache: "ray.ObjectRef[TeacherCache] | None" = None

    @staticmethod
    def of(plan: Plan, tokenised: Tokenised, cache: TeacherCache | None = None) -> "PlanDataset":
        examples = EXAMPLES_PER_TASK
        if cache:
            examples = min(LESSONS_PER_TASK, LESSON_BYTES_PER_TASK * len(cache.examples) // cache.size)
        tables, steps_per_task = tokenised.dataset.to_arrow_refs(), max(1, examples // plan.batch_size)
        return PlanDataset(ray.put(plan), tables, plan.total_steps, steps_per_task, ray.put(cache) if cache else None)

    def open_cache(self) -> TeacherCache:
        assert self.cache is not None
        return ray.get(self.cache)

    def dataset(self, rank: int, workers: int, first_step: int = 1) -> ray.data.Dataset:
        """One worker's share of every step from `first_step` on, in order. Earlier steps are never read."""
        firsts = range(first_step, self.total_steps + 1, self.steps_per_task)
        # The tasks ask for no CPU, since the workers may hold every one.
        dataset = ray.data.read_datasource(
            _Shares([partial(self.share, first, rank, workers) for first in firsts]),
            override_num_blocks=len(firsts),
            num_cpus=0,
            compute=TaskPoolStrategy(size=1),
        )
        dataset.context.execution_options.preserve_order = True
        return dataset

    def share(self, first: int, rank: int, workers: int) -> Iterator[pa.Table]:
        steps = ray.get(self.plan).steps(first, first + self.steps_per_task - 1)
        yield gather(steps, ray.get(self.tables), rank, workers, self.open_cache().read if self.cache else None)


class _Shares(ray.data.Datasource):
    def __init__(self, readers: Sequence[Callable[[], Iterator[pa.Table]]]) -> None:
        super().__init__()
        self._readers = readers

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None, input_files=None)
        return [ray.data.ReadTask(reader, unknown) for reader in self._readers]

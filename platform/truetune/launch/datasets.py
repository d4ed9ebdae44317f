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

from truetune.data.encoder import Encoder
from truetune.data.lessons import TeacherCache
from truetune.data.manifest import Chunk, Manifest
from truetune.data.packs import gather
from truetune.data.plan import Plan
from truetune.data.tokens import INDEX_SCHEMA, TABLE_SCHEMA, tokenise
from truetune.errors import ManifestError

EXAMPLES_PER_TASK = 8192
# The first step waits for a task to read its lessons, one request each.
LESSONS_PER_TASK, LESSON_BYTES_PER_TASK = 1024, 2**27


@dataclass(frozen=True)
class Tokenised:
    """A manifest's token tables, which stay in Ray's object store."""

    dataset: ray.data.Dataset

    def index_tables(self) -> Iterator[pa.Table]:
        """The lengths and hashes, in file order. Raises the first refusal among the rows."""
        columns = self.dataset.select_columns([*INDEX_SCHEMA.names, "refusal"])
        for table in columns.iter_batches(batch_size=None, batch_format="pyarrow"):
            if refusals := table["refusal"].drop_null():
                raise ManifestError(refusals[0].as_py())
            yield table


def tokenise_manifest(manifest: Manifest, encoder: Encoder) -> Tokenised:
    # Ray Data's own readers split on U+2028 and coerce types, so each task reads a byte range.
    count = len(manifest.chunks)
    dataset = ray.data.range(count, override_num_blocks=count).map_batches(
        _tokenise, batch_size=None, fn_args=(ray.put((manifest.chunks, encoder)),)
    )
    return Tokenised(dataset.materialize())


def _tokenise(batch: dict[str, Any], work: "ray.ObjectRef[tuple[Sequence[Chunk], Encoder]]") -> Iterator[pa.Table]:
    chunks, encoder = ray.get(work)
    for place in batch["id"]:
        # A refusal travels as data. Raised here, the fastest task's would win, not the first line's.
        try:
            table, refusal = tokenise(chunks[place], encoder), None
        except ManifestError as error:
            table, refusal = pa.Table.from_pylist([{}], TABLE_SCHEMA), str(error)
        yield table.append_column("refusal", pa.repeat(pa.scalar(refusal, pa.string()), len(table)))


@dataclass(frozen=True)
class Delivery:
    """A plan and the token tables that it indexes, by reference."""

    plan: "ray.ObjectRef[Plan]"
    tables: "list[ray.ObjectRef[pa.Table]]"
    total_steps: int
    steps_per_task: int
    cache: "ray.ObjectRef[TeacherCache] | None" = None

    @staticmethod
    def of(plan: Plan, tokenised: Tokenised, cache: TeacherCache | None = None) -> "Delivery":
        examples = EXAMPLES_PER_TASK
        if cache:
            examples = min(LESSONS_PER_TASK, LESSON_BYTES_PER_TASK * len(cache.examples) // cache.size)
        tables, steps_per_task = tokenised.dataset.to_arrow_refs(), max(1, examples // plan.batch_size)
        return Delivery(ray.put(plan), tables, plan.total_steps, steps_per_task, ray.put(cache) if cache else None)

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

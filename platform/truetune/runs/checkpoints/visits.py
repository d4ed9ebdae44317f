"""Each training example's loss at each of its visits: the steps that train on it.

The step has those losses anyway. Each worker keeps its own until the next checkpoint, when they go into one file.
"""

import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from truetune.distributed.group import Group
from truetune.errors import refusing
from truetune.runs.folder import RunFolder

FORMAT_VERSION = 1
# `loss` is a sum over `count` supervised tokens, or over one preference pair.
SCHEMA = pa.schema(
    [("step", pa.int64()), ("id", pa.string()), ("loss", pa.float64()), ("count", pa.int64())],
    metadata={"format_version": str(FORMAT_VERSION)},
)


@dataclass
class VisitLog:
    """One worker's visits since the last checkpoint."""

    folder: RunFolder
    group: Group
    unsaved: list[tuple[int, str, float, int]] = field(default_factory=list)

    def add(self, step: int, packs: Iterable[Mapping[str, tuple[float, int]]]) -> None:
        self.unsaved += [(step, name, *loss) for losses in packs for name, loss in losses.items()]

    def save(self) -> None:
        """Writes all workers' visits into a file. Every worker calls it."""
        visits = sorted(self.group.gather(self.unsaved))
        if visits and self.group.leads:
            write_visits(self.folder, pa.table(list(map(list, zip(*visits, strict=True))), SCHEMA))
        self.unsaved = []


def write_visits(folder: RunFolder, visits: pa.Table) -> None:
    """Saves the visits of some consecutive steps, in a file that is named for the last of them."""
    if len(visits):
        pq.write_table(visits, file := io.BytesIO())
        (folder.visits / f"step-{visits['step'][-1].as_py():06d}.parquet").write_atomically(file.getvalue())


def read_visits(folder: RunFolder, first: int = 1, last: int = 2**62) -> pa.Table:
    """Returns the visits of the steps `first` to `last`, in order. A step that a crash repeated counts once."""
    tables = [SCHEMA.empty_table()]
    ends = sorted(
        int(path.name.removeprefix("step-").removesuffix(".parquet")) for path in folder.visits.glob("step-*.parquet")
    )
    for end in reversed(ends):
        if first <= min(end, last):
            path = folder.visits / f"step-{end:06d}.parquet"
            with refusing(
                f"{path}: can't be read", "Restore it from a copy, or delete it.", OSError, pa.ArrowException
            ):
                table = pq.ParquetFile(io.BytesIO(path.read_bytes())).read()
            tables.append(table.filter((pc.field("step") >= first) & (pc.field("step") <= last)))
            last = min(last, table["step"][0].as_py() - 1)
    return pa.concat_tables(reversed(tables))

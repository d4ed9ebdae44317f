"""A worker's share of each step, gathered from the token tables as the plan says."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import pyarrow as pa

from truetune.data.plan import PlannedStep
from truetune.data.tokenize.tables import EXAMPLE_SCHEMA

_EXAMPLE = pa.struct([*EXAMPLE_SCHEMA, ("lesson", pa.large_binary())])
SHARE_SCHEMA = pa.schema(
    [
        ("number", pa.int64()),
        ("epoch", pa.int64()),
        ("ends_epoch", pa.bool_()),
        ("tokens", pa.int64()),
        ("supervised", pa.int64()),
        (
            "packs",
            pa.list_(pa.struct([("place", pa.int32()), ("examples", pa.list_(_EXAMPLE))])),
        ),
    ]
)


@dataclass(frozen=True)
class Example:
    id: str
    tokens: np.ndarray  # [L]
    supervised: np.ndarray  # [L], true where the model must predict the token
    lesson: bytes = field(default=b"", repr=False)  # from a teacher cache

    @property
    def targets(self) -> np.ndarray:
        return self.tokens[1:][self.supervised[1:]]


@dataclass(frozen=True)
class Pack:
    index: int  # among all the packs of its step
    examples: Sequence[Example]


@dataclass(frozen=True)
class Step:
    """One worker's packs, which may be none, with the counts of the whole step."""

    number: int
    epoch: int
    ends_epoch: bool
    tokens: int
    supervised: int
    packs: Sequence[Pack]


def examples_at(rows: Iterable[int], tables: Sequence[pa.Table]) -> Iterator[Example]:
    """`tables` are a manifest's token tables in file order."""
    starts = np.cumsum([0, *(len(table) for table in tables)])
    for row in rows:
        place = int(np.searchsorted(starts, row, side="right")) - 1
        name, *arrays = (tables[place][column][row - starts[place]] for column in EXAMPLE_SCHEMA.names)
        yield Example(name.as_py(), *(array.values.to_numpy(zero_copy_only=False) for array in arrays))


def gather(
    steps: Iterable[PlannedStep],
    tables: Sequence[pa.Table],
    rank: int,
    workers: int,
    read_lessons: Callable[[list[int]], list[bytes]] | None = None,
) -> pa.Table:
    """One table row for each step."""
    dealt = [(step, step.packs_of(rank, workers)) for step in steps]
    rows = [row for step, places in dealt for place in places for row in step.packs[place].rows.tolist()]
    lessons = read_lessons(rows) if read_lessons else [b""] * len(rows)
    examples = (
        vars(each) | {"lesson": lesson} for each, lesson in zip(examples_at(rows, tables), lessons, strict=True)
    )
    shares = [
        {
            "number": step.number,
            "epoch": step.epoch,
            "ends_epoch": step.ends_epoch,
            "tokens": sum(int(pack.lengths.sum()) for pack in step.packs),
            "supervised": sum(int(pack.supervised.sum()) for pack in step.packs),
            "packs": [{"place": place, "examples": list(islice(examples, len(step.packs[place])))} for place in places],
        }
        for step, places in dealt
    ]
    return pa.Table.from_pylist(shares, SHARE_SCHEMA)


def read_steps(shares: pa.Table) -> Iterator[Step]:
    """The steps in a table that `gather` made."""
    for place in range(len(shares)):
        [share] = shares.slice(place, 1).to_pylist()
        packs = [
            Pack(
                pack["place"],
                [
                    Example(e["id"], np.array(e["tokens"]), np.array(e["supervised"]), e["lesson"])
                    for e in pack["examples"]
                ],
            )
            for pack in share.pop("packs")
        ]
        yield Step(**share, packs=packs)

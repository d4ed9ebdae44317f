"""A worker's share of each step, gathered from the token tables as the plan says."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from truetune.data.plan import PlannedStep
from truetune.data.tokens import EXAMPLE_SCHEMA

SHARE_SCHEMA = pa.schema(
    [
        ("number", pa.int64()),
        ("epoch", pa.int64()),
        ("ends_epoch", pa.bool_()),
        ("tokens", pa.int64()),
        ("supervised", pa.int64()),
        (
            "packs",
            pa.list_(pa.struct([("place", pa.int32()), ("examples", pa.list_(pa.struct(EXAMPLE_SCHEMA)))])),
        ),
    ]
)


@dataclass(frozen=True)
class Example:
    id: str
    tokens: np.ndarray  # [L]
    supervised: np.ndarray  # [L], true where the model must predict the token


@dataclass(frozen=True)
class Pack:
    place: int  # among all the packs of its step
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


def gather(steps: Iterable[PlannedStep], tables: Sequence[pa.Table], rank: int, workers: int) -> pa.Table:
    """One table row for each step. `tables` are a manifest's token tables in file order."""
    starts = np.cumsum([0, *(len(table) for table in tables)])

    def example(row: int) -> dict[str, object]:
        place = int(np.searchsorted(starts, row, side="right")) - 1
        cell = {name: tables[place][name][row - starts[place]] for name in EXAMPLE_SCHEMA.names}
        return {
            "id": cell["id"].as_py(),
            "tokens": cell["tokens"].values.to_numpy(),
            "supervised": cell["supervised"].values.to_numpy(zero_copy_only=False),
        }

    shares = [
        {
            "number": step.number,
            "epoch": step.epoch,
            "ends_epoch": step.ends_epoch,
            "tokens": sum(int(pack.lengths.sum()) for pack in step.packs),
            "supervised": sum(int(pack.supervised.sum()) for pack in step.packs),
            "packs": [
                {"place": place, "examples": [example(row) for row in step.packs[place].rows]}
                for place in step.packs_of(rank, workers)
            ],
        }
        for step in steps
    ]
    return pa.Table.from_pylist(shares, SHARE_SCHEMA)


def read_steps(shares: pa.Table) -> Iterator[Step]:
    """The steps in a table that `gather` made."""
    for place in range(len(shares)):
        [share] = shares.slice(place, 1).to_pylist()
        packs = [
            Pack(
                pack["place"],
                [Example(e["id"], np.array(e["tokens"]), np.array(e["supervised"])) for e in pack["examples"]],
            )
            for pack in share.pop("packs")
        ]
        yield Step(**share, packs=packs)

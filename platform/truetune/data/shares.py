"""Gathers a worker's share of each step, which is the examples of its packs, into a table for Ray Data."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from truetune.data.examples import Example, Pack, Step
from truetune.data.plan import PlannedStep
from truetune.data.tokenize.tables import EXAMPLE_SCHEMA, TokenRow, example_of

KEPT_BYTES = 2**26  # a worker keeps a split's steps in memory if they are no larger than this
_EXAMPLE = pa.struct([*EXAMPLE_SCHEMA, ("teacher_top_k", pa.large_binary()), ("place", pa.int32())])
_PACK = pa.struct([("index", pa.int32()), ("examples", pa.list_(_EXAMPLE))])
_COUNTS = [(name, pa.int64()) for name in ("number", "epoch", "examples", "tokens", "supervised", "in_alternatives")]
_TEXTS = [(name, pa.string()) for name in ("source", "content")]
SHARE_SCHEMA = pa.schema([*_COUNTS, *_TEXTS, ("ends_epoch", pa.bool_()), ("packs", pa.list_(_PACK))])


class TokenTables:
    """Looks up tokenised examples by their positions in a split's token tables.

    `handles` stand for the tables in file order, and `lengths` are the tables' numbers of rows. `fetch` turns a list of
    handles into tables, as `ray.get` does. By default the handles are the tables themselves.
    """

    def __init__(
        self, handles: Sequence[Any], lengths: Iterable[int], fetch: Callable[[list[Any]], Any] = list
    ) -> None:
        self._handles = handles
        self._starts = np.cumsum([0, *lengths])
        self._fetch = fetch

    def examples(self, rows: Sequence[int]) -> Iterator[Example]:
        """Yields the examples at these rows."""
        return map(example_of, self.token_rows(rows))

    def token_rows(self, rows: Sequence[int]) -> Iterator[TokenRow]:
        """Yields the EXAMPLE_SCHEMA columns of these rows. It fetches only the tables that hold them."""
        owners = (np.searchsorted(self._starts, rows, side="right") - 1).tolist()
        needed = sorted(set(owners))
        tables = dict(zip(needed, self._fetch([self._handles[owner] for owner in needed]), strict=True))
        for row, owner in zip(rows, owners, strict=True):
            cells = {name: tables[owner][name][row - self._starts[owner]] for name in EXAMPLE_SCHEMA.names}
            yield {name: _value(cell) for name, cell in cells.items()}


def _value(cell: pa.Scalar) -> Any:
    """Returns a table's cell as a NumPy array if it is a list, and else as a Python value."""
    if isinstance(cell, pa.ListScalar) and cell.is_valid:
        return cell.values.to_numpy(zero_copy_only=False)
    return cell.as_py()


def gather_share(
    steps: Iterable[PlannedStep],
    tables: TokenTables,
    rank: int,
    workers: int,
    read_teacher: Callable[[list[int]], list[bytes]] | None = None,
) -> pa.Table:
    """Returns a table with a row for each step: its counts over all workers, and the packs of worker `rank`.

    `read_teacher` returns the teacher cache's entries for examples, given their positions in the token tables.
    """
    assigned = [(step, step.packs_of(rank, workers)) for step in steps]
    rows = [row for step, own in assigned for index in own for row in step.packs[index].rows.tolist()]
    entries = zip(tables.token_rows(rows), read_teacher(rows) if read_teacher else [b""] * len(rows), strict=True)
    places = (place for step, own in assigned for place in _places(step, own))
    examples = (row | {"teacher_top_k": entry, "place": at} for (row, entry), at in zip(entries, places, strict=True))
    shares = [
        {
            "number": step.number,
            "epoch": step.epoch,
            "ends_epoch": step.ends_epoch,
            "source": step.source,
            "content": step.content,
            "examples": sum(map(len, step.packs)),
            "tokens": sum(int(pack.tokens.sum()) for pack in step.packs),
            "supervised": sum(int(pack.supervised.sum()) for pack in step.packs),
            "in_alternatives": sum(int(pack.rejected.sum()) for pack in step.packs),
            "packs": [{"index": index, "examples": list(islice(examples, len(step.packs[index])))} for index in own],
        }
        for step, own in assigned
    ]
    return pa.Table.from_pylist(shares, SHARE_SCHEMA)


def _places(step: PlannedStep, own: list[int]) -> list[int]:
    """Returns where each example of the packs `own` is in the step's order. A repeated row has several places."""
    free: dict[int, list[int]] = {}
    for place, row in enumerate(step.order):
        free.setdefault(row, []).append(place)
    by_pack = [[free[row].pop() for row in pack.rows.tolist()] for pack in step.packs]
    return [place for index in own for place in by_pack[index]]


def read_steps(shares: pa.Table) -> Iterator[Step]:
    """Yields the steps in a table that `gather_share` made."""
    for row in range(len(shares)):
        [share] = shares.slice(row, 1).to_pylist()
        packs = [Pack(pack["index"], list(map(example_of, pack["examples"]))) for pack in share.pop("packs")]
        yield Step(**share, packs=packs)


class Shares:
    """A worker's steps of one split, which can be iterated many times.

    If the steps fit in KEPT_BYTES, they are fetched once and kept. On a cluster, a fetch waits seconds for Ray to start
    a process, and otherwise every validation would pay that.
    """

    def __init__(self, fetch: Callable[[], Iterable[pa.Table]]) -> None:
        self._fetch = fetch
        self._kept: list[pa.Table] | None = None

    def __iter__(self) -> Iterator[Step]:
        tables = []
        size = 0
        for table in self._fetch() if self._kept is None else self._kept:
            size += table.nbytes
            if size <= KEPT_BYTES:
                tables.append(table)
            else:
                tables.clear()
            yield from read_steps(table)
        if size <= KEPT_BYTES:
            self._kept = tables

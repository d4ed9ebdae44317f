"""A file's records into checked manifest rows with stable ids."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from truetune.data.importing.fields import MissingField, Template, as_text, names_in, spread
from truetune.data.importing.layouts import Cells, Fields, Layout, Named, recognise
from truetune.data.importing.record import Reading, Record
from truetune.data.importing.sources import read_records
from truetune.data.manifest import MAX_ROW_BYTES
from truetune.data.rows import DERIVED_SPLITS, Row, parse_row
from truetune.data.strict_json import RowError, canonical
from truetune.errors import InputError, quote
from truetune.storage.location import Location

SAMPLE = 100  # records by which a file's kind is told


@dataclass(frozen=True)
class Request:
    source: Location
    reading: Reading = field(default_factory=Reading)
    prompt: str | None = None
    target: str | None = None
    text: str | None = None
    as_chat: bool = False
    id_prefix: str = ""
    drop_duplicates: bool = False

    def named_layout(self) -> Named | None:
        if self.text is not None:
            if self.prompt is not None or self.target is not None or self.as_chat:
                raise InputError("--text makes rows of plain text. Leave out --prompt, --target and --chat.")
            return Named(None, Template.parse("--text", self.text))
        if self.prompt is None and self.target is None:
            return None
        if self.prompt is None or self.target is None:
            raise InputError("--prompt and --target go together. Pass both, or --text for plain text.")
        return Named(Template.parse("--prompt", self.prompt), Template.parse("--target", self.target), self.as_chat)


class Conversion:
    """Iterate it once. `leave_out` hears of each record that gives no row; without it, such a record is an error."""

    def __init__(self, request: Request, leave_out: Callable[[Record, str], None] | None) -> None:
        self._request, self._leave_out = request, leave_out
        named, records = request.named_layout(), read_records(request.source, request.reading)
        self._sample = list(islice(records, SAMPLE))
        self._records = chain(self._sample, records)
        self._seen, self._own_ids = Counter[bytes](), set[str]()
        self.unused: set[str] = set()
        self.duplicates = self.left_out = 0
        self.layout = self._choose(named)

    def __iter__(self) -> Iterator[Row]:
        for record in (item for whole in self._records for item in self._items(whole)):
            try:
                if record.fault:
                    raise RowError(record.fault)
                cells = Cells(record.values, self.unused)
                row = self._checked(self.layout.row(cells), cells)
            except RowError as error:
                self._refuse(
                    record, f"{error} Add it or delete the row." if type(error) is MissingField else str(error)
                )
                continue
            self.unused.update(map(str, record.values.keys() - cells.read))
            yield from filter(None, [self._identified(row, record)])

    def _items(self, record: Record, layout: Layout | None = None) -> list[Record]:
        """The record; or one for each item of an array that a named field goes through."""
        if record.fault or not isinstance(layout := layout or self.layout, Named):
            return [record]
        try:
            items = list(spread(record.values, layout.fields))
        except RowError as error:
            return [record._replace(fault=str(error))]
        return [Record(record.place + f", entry {n}" * (len(items) > 1), item) for n, item in enumerate(items, 1)]

    def _choose(self, named: Named | None) -> Layout:
        source, readable = self._request.source, [record.values for record in self._sample if record.values]
        if not self._sample:
            raise InputError(f"{source}: holds no rows. Check the file.")
        if not readable:
            raise InputError(
                f"{source} {self._sample[0].place}: {self._sample[0].fault or 'the row is empty. Fill it in.'}"
            )
        try:
            layout = named or recognise(readable, self._request.as_chat)
        except RowError as error:
            raise InputError(f"{source}: {error}") from None
        causes = [self._misnamed(layout, values) for values in readable] if layout else []
        if layout and not all(causes):
            return layout
        names = list(dict.fromkeys(name for values in readable for name in names_in(values)))
        listed = ", ".join(map(quote, names[:40])) + ", ..." * (len(names) > 40)
        lower = " If the header is lower in the file, pass --header-line." * (
            ".csv" in source.name.lower() or ".tsv" in source.name.lower()
        )
        raise InputError(
            f"{source}: {causes[0] if causes else 'it is not a kind of file that is known by its columns.'} "
            f"The columns are {listed}. Name them with --prompt and --target, or with --text.{lower}"
        )

    def _misnamed(self, layout: Layout, values: dict[str, Any]) -> str | None:
        try:
            if not (first := self._items(Record("", values), layout)[0]).fault:
                layout.row(Cells(first.values, set()))
        except RowError as error:
            return str(error) if type(error) is MissingField else None
        return None

    def _checked(self, fields: Fields, cells: Cells) -> Row:
        """With a stand-in for its id, unless it brings one."""
        metadata = _metadata(cells, has_own_id="id" in fields)
        row = (
            {"schema_version": fields.get("schema_version"), "id": "?"}
            | fields
            | ({"metadata": metadata} if metadata else {})
        )
        line = json.dumps(row, ensure_ascii=False, default=str).encode(errors="backslashreplace")
        if len(line) > MAX_ROW_BYTES - 1024:
            raise RowError(f"the row is over {MAX_ROW_BYTES // 2**20} MiB, the limit. Shorten it.")
        derived = str(metadata.get("derived_split")).strip().casefold()
        return parse_row(line, "val" if derived in DERIVED_SPLITS["val"] else "train")

    def _identified(self, row: Row, record: Record) -> Row | None:
        """An id comes from the row's content, so it stays as it is when rows are added, moved or saved otherwise."""
        content = {key: value for key, value in row.fields.items() if key not in ("id", "metadata")}
        self._seen[digest := hashlib.sha256(canonical(content)).digest()[:8]] += 1
        if (count := self._seen[digest]) > 1:
            self.duplicates += 1
            if self._request.drop_duplicates:
                return None
        if row.id in self._own_ids:
            self._refuse(record, f"id {quote(row.id)} is on an earlier line. Give each row its own id.")
            return None
        if row.id != "?":
            self._own_ids.add(row.id)
        name = digest.hex() + f"-{count}" * (count > 1) if row.id == "?" else row.id
        row.fields["id"] = self._request.id_prefix + name
        return row

    def _refuse(self, record: Record, cause: str) -> None:
        if self._leave_out is None:
            raise InputError(
                f"{self._request.source} {record.place}: {cause} To leave out and list such rows, pass --skipped FILE."
            )
        self.left_out += 1
        self._leave_out(record, cause)


def _metadata(cells: Cells, has_own_id: bool) -> dict[str, Any]:
    """A row keeps its marks of held-out data, so that it can still be refused for them."""
    own = cells.get("metadata") if isinstance(cells.values.get("metadata"), dict) else {}
    taken = {"source_split": "split"} | ({} if has_own_id else {"source_id": "id"})
    found = {key: cells.get(column) for key, column in taken.items()}
    texts = {key: as_text(key, value) for key, value in found.items() if isinstance(value, str | int | float)}
    return {key: text for key, text in texts.items() if text} | own

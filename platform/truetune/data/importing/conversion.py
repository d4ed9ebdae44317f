"""Converts the rows of a user's file to validated manifest rows with stable ids."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TextIO

from truetune.data.importing.fields import MissingField, Template, as_text, names_in, spread
from truetune.data.importing.layouts import Cells, Fields, Layout, NamedColumns, recognise
from truetune.data.importing.source_row import ReadOptions, RepeatedColumn, SourceRow
from truetune.data.importing.sources import read_source_rows
from truetune.data.manifest import MAX_ROW_BYTES
from truetune.data.rows import DERIVED_SPLITS, Row, parse_row
from truetune.data.strict_json import RowError, canonical
from truetune.errors import InputError, quote
from truetune.storage.location import Location

SAMPLE = 100  # how many of a file's first rows decide its layout


@dataclass(frozen=True)
class ImportOptions:
    source: Location
    reading: ReadOptions
    prompt: str | None = None
    target: str | None = None
    text: str | None = None
    as_chat: bool = False
    id_prefix: str = ""
    drop_duplicates: bool = False

    def named_layout(self) -> NamedColumns | None:
        """Returns the layout that --prompt, --target or --text describe, or None if none of them is given."""
        if self.text is not None:
            if self.prompt is not None or self.target is not None or self.as_chat:
                raise InputError("--text makes rows of plain text. Leave out --prompt, --target and --chat.")
            return NamedColumns(None, Template.parse("--text", self.text))
        if self.prompt is None and self.target is None:
            return None
        if self.prompt is None or self.target is None:
            raise InputError("--prompt and --target go together. Pass both, or --text for plain text.")
        prompt, target = Template.parse("--prompt", self.prompt), Template.parse("--target", self.target)
        return NamedColumns(prompt, target, self.as_chat)


class Conversion:
    """A one-pass iterator of a file's manifest rows. An unusable row is listed in `skipped`, or else is an error."""

    def __init__(self, options: ImportOptions, skipped: TextIO | None) -> None:
        self._options, self._skipped = options, skipped
        named, source_rows = options.named_layout(), read_source_rows(options.source, options.reading)
        self._sample = list(islice(source_rows, SAMPLE))
        self._source_rows = chain(self._sample, source_rows)
        self._seen, self._own_ids = Counter[bytes](), set[str]()
        self.unused: set[str] = set()
        self.duplicates = self.left_out = 0
        self.layout = self._choose_layout(named)

    def __iter__(self) -> Iterator[Row]:
        for source_row in (item for each in self._source_rows for item in _expand(each, self.layout)):
            try:
                if source_row.fault:
                    raise RowError(source_row.fault)
                cells = Cells(source_row.values, self.unused)
                row = _validate(self.layout.row(cells), cells)
            except RowError as error:
                fix = " Add it or delete the row." if isinstance(error, MissingField) else ""
                self._refuse(source_row, f"{error}{fix}")
                continue
            self.unused.update(map(str, source_row.values.keys() - cells.read))
            if self._assign_id(row, source_row):
                yield row

    def _choose_layout(self, named: NamedColumns | None) -> Layout:
        source, readable = self._options.source, [source_row.values for source_row in self._sample if source_row.values]
        if not self._sample:
            raise InputError(f"{source}: holds no rows. Check the file.")
        if not readable:
            first = self._sample[0]
            raise InputError(f"{source} {first.where}: {first.fault or 'the row is empty. Fill it in.'}")
        try:
            layout = named or recognise(readable, self._options.as_chat)
        except RowError as error:
            raise InputError(f"{source}: {error}") from None
        causes = [_missing_field(layout, values) for values in readable] if layout else []
        if layout and not all(causes):
            return layout
        names = list(dict.fromkeys(name for values in readable for name in names_in(values)))
        listed = ", ".join(map(quote, names[:40])) + ", ..." * (len(names) > 40)
        is_delimited = ".csv" in source.name.lower() or ".tsv" in source.name.lower()
        hint = " If the header is lower in the file, pass --header-line." if is_delimited else ""
        raise InputError(
            f"{source}: {causes[0] if causes else 'it is not a kind of file that is known by its columns.'} "
            f"The columns are {listed}. Name them with --prompt and --target, or with --text.{hint}"
        )

    def _assign_id(self, row: Row, source_row: SourceRow) -> bool:
        """Sets the row's id, and returns whether to keep the row.

        A new id is a hash of the content, so it survives adding or moving rows and saving the file in another format.
        """
        content = {key: value for key, value in row.fields.items() if key not in ("id", "metadata")}
        digest = hashlib.sha256(canonical(content)).digest()[:8]
        self._seen[digest] += 1
        count = self._seen[digest]
        if count > 1:
            self.duplicates += 1
            if self._options.drop_duplicates:
                return False
        if row.id in self._own_ids:
            self._refuse(source_row, f"id {quote(row.id)} is on an earlier line. Give each row its own id.")
            return False
        if row.id != "?":
            self._own_ids.add(row.id)
        name = digest.hex() + f"-{count}" * (count > 1) if row.id == "?" else row.id
        row.fields["id"] = self._options.id_prefix + name
        return True

    def _refuse(self, source_row: SourceRow, cause: str) -> None:
        if self._skipped is None:
            where = f"{self._options.source} {source_row.where}"
            raise InputError(f"{where}: {cause} To leave out and list such rows, pass --skipped FILE.")
        self.left_out += 1
        self._skipped.write(json.dumps({"place": source_row.where, "cause": cause}) + "\n")


def _expand(source_row: SourceRow, layout: Layout) -> list[SourceRow]:
    """Returns one row for each item of an array that a named field passes through, or else just the row itself."""
    if source_row.fault or not isinstance(layout, NamedColumns):
        return [source_row]
    try:
        items = list(spread(source_row.values, layout.fields))
    except RowError as error:
        return [source_row._replace(fault=str(error))]
    return [SourceRow(source_row.where + f", entry {n}" * (len(items) > 1), item) for n, item in enumerate(items, 1)]


def _missing_field(layout: Layout, values: dict[str, Any]) -> str | None:
    """Returns the error message if the row lacks a field that the layout reads."""
    first = _expand(SourceRow("", values), layout)[0]
    try:
        if not first.fault:
            layout.row(Cells(first.values, set()))
    except RowError as error:
        return str(error) if isinstance(error, MissingField) else None
    return None


def _validate(fields: Fields, cells: Cells) -> Row:
    """Adds the metadata and parses the result as a manifest row. Its id is "?" unless it brings its own."""
    row = {"schema_version": fields.get("schema_version"), "id": "?"} | fields
    if metadata := _metadata(cells, has_own_id="id" in fields):
        row["metadata"] = metadata
    line = json.dumps(row, ensure_ascii=False, default=_text_of).encode(errors="backslashreplace")
    if len(line) > MAX_ROW_BYTES - 1024:
        raise RowError(f"the row is over {MAX_ROW_BYTES // 2**20} MiB, the limit. Shorten it.")
    derived = str(metadata.get("derived_split")).strip().casefold()
    return parse_row(line, "val" if derived in DERIVED_SPLITS["val"] else "train")


def _text_of(value: object) -> str:
    if isinstance(value, RepeatedColumn):
        raise RowError("several columns have one name. Give each its own name.")
    return str(value)


def _metadata(cells: Cells, has_own_id: bool) -> dict[str, Any]:
    """Returns the row's metadata plus its original id and split, so that held-out rows can still be refused."""
    own = cells.get("metadata") if isinstance(cells.values.get("metadata"), dict) else {}
    taken = {"source_split": "split"} | ({} if has_own_id else {"source_id": "id"})
    found = {key: cells.get(column) for key, column in taken.items()}
    texts = {key: as_text(key, value) for key, value in found.items() if isinstance(value, str | int | float)}
    return {key: text for key, text in texts.items() if text} | own

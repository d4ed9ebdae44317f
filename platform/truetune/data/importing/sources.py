"""Opens a user's file and streams its rows, with the reader for its format."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import PurePath
from typing import Any, BinaryIO, get_args

from truetune.data.importing.delimited import read_delimited
from truetune.data.importing.json_values import read_json
from truetune.data.importing.source_row import Format, ReadOptions, SourceRow
from truetune.data.manifest import MAX_ROW_BYTES
from truetune.errors import InputError, first_line, quote, refusing
from truetune.storage.location import Location

SUFFIXES = {name: name for name in get_args(Format)} | {"ndjson": "jsonl", "tab": "tsv", "pq": "parquet", "md": "txt"}
LONGEST_DOCUMENT = 2**21  # characters; in any script, that is well within a manifest's row
CHAT_COLUMNS = ("messages", "conversations", "conversation", "prompt", "completion", "tools", "functions")
_UNDECODED = re.compile("[\0\udc80-\udcff]")


def format_of(path: Location, reading: ReadOptions) -> str:
    suffix = PurePath(path.name.lower().removesuffix(".gz")).suffix[1:]
    if found := reading.format or SUFFIXES.get(suffix):
        return found
    if suffix in ("xlsx", "xls", "ods", "numbers"):
        raise InputError(f"{path}: a workbook can't be imported. Save the sheet as CSV UTF-8, and import that.")
    raise InputError(f"{path}: the name doesn't say what it holds. Pass --format {'|'.join(get_args(Format))}.")


def read_source_rows(path: Location, reading: ReadOptions) -> Iterator[SourceRow]:
    format = format_of(path, reading)
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            if path.name.lower().endswith(".gz"):
                file = stack.enter_context(gzip.open(file))
            if format == "parquet":
                yield from _parquet(path, file)
            elif format == "txt":
                yield from _documents(_pieces(path, file, reading.encoding), reading)
            elif format in ("csv", "tsv"):
                yield from read_delimited(path, _pieces(path, file, reading.encoding), reading, format == "tsv")
            else:
                yield from read_json(path, _pieces(path, file, reading.encoding))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: isn't a whole gzip file ({first_line(error)}). Fetch or pack it again.") from None
    except OSError as error:
        raise InputError(f"{path}: can't be read ({error.strerror or first_line(error)}). Check the path.") from None


def _pieces(path: Location, file: BinaryIO, encoding: str) -> Iterator[str]:
    """Yields the decoded lines, with any line ending as LF. A line over the row size limit comes in pieces."""
    number, piece = 1, ""
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        text = io.TextIOWrapper(file, codec, errors="surrogateescape")
    except LookupError:
        raise InputError(f"--encoding: {quote(encoding)} is unknown. Name one such as cp1252 or utf-16.") from None
    try:
        while (piece := text.readline(MAX_ROW_BYTES)) and not _UNDECODED.search(piece):
            yield piece
            number += piece.endswith("\n")
        if not piece:
            return
    except UnicodeError:
        pass
    if piece.count("\0") * 4 < len(piece) and _UNDECODED.findall(piece)[:1] == ["\0"]:
        raise InputError(f"{path} line {number}: holds a NUL character, which is no text. Delete it.")
    raise InputError(
        f"{path} line {number}: the bytes aren't {encoding.upper()} text. Save the file as UTF-8, or name its "
        "encoding, such as --encoding cp1252 or --encoding utf-16."
    )


def _documents(lines: Iterator[str], reading: ReadOptions) -> Iterator[SourceRow]:
    """Splits a text file into rows as --documents says. A document too long for one row is cut between lines."""
    held, size, first = list[str](), 0, 1
    for number, line in enumerate(lines, 1):
        parts = reading.documents == "line" or (reading.documents == "paragraph" and not line.strip())
        if held and (parts or size + len(line) > LONGEST_DOCUMENT):
            yield _document(first, held, reading)
            held, size = [], 0
        if held or line.strip() or reading.documents == "file":
            first, size = first if held else number, size + len(line)
            held.append(line)
    if held:
        yield _document(first, held, reading)


def _document(first: int, lines: list[str], reading: ReadOptions) -> SourceRow:
    text = "".join(lines)
    return SourceRow(f"line {first}", {"text": text if reading.documents == "file" else text.removesuffix("\n")})


def _parquet(path: Location, file: BinaryIO) -> Iterator[SourceRow]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def values(name: str, column: Any) -> list[Any]:
        if pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type):
            return [None if text == "nan" else text for text in column.cast(pa.string()).to_pylist()]
        cells = column.to_pylist(maps_as_pydicts="strict")
        return list(map(_without_nulls, cells)) if name.strip().casefold() in CHAT_COLUMNS else cells

    errors = pa.ArrowException, UnicodeError, KeyError
    with refusing(f"{path}: can't be read as Parquet", "Write or fetch it again.", *errors):
        batches = pq.ParquetFile(file).iter_batches(1024)
        rows = (
            dict(zip(batch.column_names, row, strict=True))
            for batch in batches
            for row in zip(*map(values, batch.column_names, batch.columns), strict=True)
        )
        yield from (SourceRow(f"row {number}", row) for number, row in enumerate(rows, 1))


def _without_nulls(value: Any) -> Any:
    """Drops the nulls that Parquet fills in for absent keys, which would give each tool the others' parameters."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value

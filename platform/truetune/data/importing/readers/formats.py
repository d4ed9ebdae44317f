"""Opens a user's file, unpacks it, and streams its rows with the reader for its format."""

import bz2
import gzip
import lzma
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import PurePath
from tempfile import TemporaryFile
from typing import Any, get_args

from truetune.data.importing.readers.arrow import read_arrow
from truetune.data.importing.readers.delimited import read_delimited
from truetune.data.importing.readers.json_tables import rows_of_tables
from truetune.data.importing.readers.json_values import read_json
from truetune.data.importing.readers.text import decoded_lines, read_documents
from truetune.data.importing.readers.workbook import read_workbook
from truetune.data.importing.source_row import Format, Notes, ReadOptions, SourceFile, SourceRow
from truetune.errors import InputError, first_line

SUFFIXES = {name: name for name in get_args(Format)} | {"ndjson": "jsonl", "tab": "tsv", "pq": "parquet", "md": "txt"}
SUFFIXES |= {"feather": "arrow", "xlsm": "xlsx"}


def _zstd(file: Any) -> Any:
    import pyarrow as pa

    return pa.CompressedInputStream(file, "zstd")


PACKINGS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    ".gz": ("gzip", gzip.open),
    ".bz2": ("bzip2", bz2.open),
    ".xz": ("xz", lzma.open),
    ".zst": ("Zstandard", _zstd),
    ".zstd": ("Zstandard", _zstd),
}


def suffix_of(name: str) -> str:
    """Returns a file's suffix in lower case, without the dot, and looking past that of a compression."""
    path = PurePath(name.lower())
    return (PurePath(path.stem) if path.suffix in PACKINGS else path).suffix[1:]


def format_of(source: SourceFile, reading: ReadOptions) -> str:
    if found := reading.format or SUFFIXES.get(suffix_of(source.name)):
        return found
    if not source.name:
        return "jsonl"
    if suffix_of(source.name) in ("xls", "xlsb", "ods", "numbers"):
        raise InputError(f"{source}: this kind of workbook can't be imported. Save it as .xlsx, and import that.")
    raise InputError(f"{source}: the name doesn't say what it holds. Pass --format {'|'.join(get_args(Format))}.")


def read_source_rows(source: SourceFile, reading: ReadOptions, notes: Notes) -> Iterator[SourceRow]:
    format = format_of(source, reading)
    packing, unpack = PACKINGS.get(PurePath(source.name.lower()).suffix, (None, None))
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(source.path.open("rb"))
            if unpack:
                file = stack.enter_context(unpack(file))
            if unpack and format in ("parquet", "arrow", "xlsx"):  # which are read out of order
                packed, file = file, stack.enter_context(TemporaryFile())
                shutil.copyfileobj(packed, file)
                file.seek(0)
            if format in ("parquet", "arrow"):
                yield from read_arrow(source, file, reading, notes, format == "parquet")
            elif format == "xlsx":
                yield from read_workbook(source, file, reading)
            elif format == "txt":
                yield from read_documents(source, decoded_lines(source, file, reading.encoding), reading)
            elif format in ("csv", "tsv"):
                lines = decoded_lines(source, file, reading.encoding)
                yield from read_delimited(source, lines, reading, notes, format == "tsv")
            else:
                rows = read_json(source, decoded_lines(source, file, reading.encoding), reading, format == "json")
                yield from rows_of_tables(source, rows, reading, notes, format == "json")
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if cause := getattr(error, "strerror", None) or (not packing and first_line(error)):
            raise InputError(f"{source}: can't be read ({cause}). Check the path.") from None
        raise InputError(
            f"{source}: isn't a whole {packing} file ({first_line(error)}). Fetch or pack it again."
        ) from None

"""Reads CSV and TSV files. Every cell stays the text that was typed."""

import csv
from collections.abc import Iterator
from itertools import chain, dropwhile, islice
from typing import Any

from truetune.data.importing.readers.table import TITLE_LINES, refuse_title, table_rows
from truetune.data.importing.source_row import Notes, ReadOptions, SourceFile, SourceRow
from truetune.data.manifest import MAX_ROW_BYTES
from truetune.errors import InputError, quote

DELIMITERS = ",;\t|"
_EITHER_WAY = "Pass --no-quoting if quotes are only text here, or --quoting if they enclose cells."


def read_delimited(
    path: SourceFile, lines: Iterator[str], reading: ReadOptions, notes: Notes, is_tsv: bool
) -> Iterator[SourceRow]:
    csv.field_size_limit(MAX_ROW_BYTES - 1)
    numbered = islice(enumerate(lines, 1), (reading.header_line or 1) - 1, None)
    from_first_filled = dropwhile(lambda each: not _is_filled(each[1]), numbered)
    top = list(islice(from_first_filled, TITLE_LINES))
    if not top:
        return
    first, heading = top[0]
    delimiter = reading.delimiter or ("\t" if is_tsv and "\t" in heading else _delimiter(path, first, heading))
    if not reading.header_line and _count_cells(heading, delimiter) == 1:
        for candidate in DELIMITERS:
            widths = [(number, _count_cells(line, candidate)) for number, line in top[1:] if _is_filled(line)]
            refuse_title(path, "line", first, heading.strip(f"{DELIMITERS} \n"), widths)
    dialect: dict[str, Any] = {
        "delimiter": delimiter,
        "quoting": csv.QUOTE_NONE if reading.quoting is False else csv.QUOTE_MINIMAL,
        # Where the header has a space after every delimiter, that space is no part of a cell.
        "skipinitialspace": 0 < heading.count(delimiter) == heading.count(f"{delimiter} "),
    }
    doubts = notes if reading.quoting is None else None
    records = _records(path, (line for _, line in chain(top, numbered)), first, dialect, doubts)
    yield from table_rows(records, "line", delimiter)


def _records(
    path: SourceFile, lines: Iterator[str], start: int, dialect: dict[str, Any], doubts: Notes | None
) -> Iterator[tuple[int, list[str]]]:
    """Yields each record's line number and cells. With `doubts`, it watches for quotes that may be only text."""
    raw, header, width = list[str](), list[str](), 0

    def remembered() -> Iterator[str]:
        for line in lines:
            raw.append(line)
            yield line

    try:
        for cells in csv.reader(remembered(), strict=True, **dialect):
            header = header or raw[0].removesuffix("\n").split(dialect["delimiter"])
            width = width or len(cells)
            if doubts and '"' in raw[0]:
                where = f"{path} line {start}"
                if len(raw) > 1:
                    is_quoted = all(name.strip().startswith('"') for name in header)
                    _doubt_lines(where, raw, cells, width, dialect["delimiter"], is_quoted, doubts)
                elif '"' not in "".join(header):
                    _doubt_quotes(where, raw[0], cells, dialect["delimiter"], doubts)
            yield start, cells
            start += len(raw)
            raw.clear()
    except csv.Error as error:
        fix = "Close the quote, and double any quote inside it; or pass --no-quoting if quotes are only text here"
        fix = "A cell has at most 16 MiB" if "limit" in str(error) else fix
        raise InputError(f"{path} line {start}: the row can't be read ({error}). {fix}.") from None


def _doubt_lines(
    where: str, raw: list[str], cells: list[str], width: int, delimiter: str, is_quoted: bool, notes: Notes
) -> None:
    """Raises or warns if a record of several lines could be several rows, with its quotes as text.

    Quotes enclose cells by CSV's standard, and where the whole header `is_quoted`. Other files are written both ways.
    """
    widths = [line.count(delimiter) + 1 for line in raw if line.strip()]
    is_csv, whole = delimiter in ",;", widths.count(width)
    doubt = f"{where}: a quote opens a cell that takes in the next {len(raw) - 1} lines, which look like rows."
    if is_csv or is_quoted:
        ends_a_cell = len(raw) == 2 and raw[1].startswith(f'"{delimiter}')  # a cell's own last line break
        is_doubted = width > 1 and whole >= max(2, len(widths) - 1) and not ends_a_cell
    elif whole > 1:
        raise InputError(f"{doubt} {_EITHER_WAY}")
    else:  # a delimiter that does more than indent
        is_doubted = any(delimiter in line.strip() for cell in cells if "\n" in cell for line in cell.split("\n"))
    if is_doubted:
        notes.warn("swallowed", f"{doubt} If they are, pass --no-quoting.")


def _doubt_quotes(where: str, line: str, cells: list[str], delimiter: str, notes: Notes) -> None:
    """Raises or warns if the quotes around a cell could be a part of it, in a file that isn't CSV."""
    plain = line.removesuffix("\n").split(delimiter)
    if delimiter in ",;" or len(plain) != len(cells):
        return
    for written, cell in zip(plain, cells, strict=True):
        if written != cell and cell and written.strip()[:1] == '"' and '"' not in cell:
            doubt = f"{where}: the quotes around {quote(cell)} may be a part of it."
            if not set(cell) & set(",;\n"):  # for which spreadsheets add them
                raise InputError(f"{doubt} {_EITHER_WAY}")
            notes.warn("quotes", f"{doubt} If they are, pass --no-quoting.")


def _is_filled(line: str) -> bool:
    return bool(line.strip(f'{DELIMITERS} "\n'))


def _count_cells(line: str, delimiter: str) -> int:
    cells = next(csv.reader([line[:10_000]], delimiter=delimiter))
    return sum(bool(cell.strip()) for cell in cells)


def _delimiter(path: SourceFile, number: int, heading: str) -> str:
    """Returns the delimiter that splits the header into the most names."""
    widths = {delimiter: _count_cells(heading, delimiter) for delimiter in DELIMITERS}
    best, *rivals = (delimiter for delimiter, width in widths.items() if width == max(widths.values()))
    if rivals and widths[best] > 1:
        raise InputError(
            f"{path} line {number}: the columns could be parted by {quote(best)} or by {quote(rivals[0])}. "
            "Say which with --delimiter."
        )
    return best

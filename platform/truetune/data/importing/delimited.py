"""Reads CSV and TSV files. Every cell stays the text that was typed."""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import chain, dropwhile, islice
from typing import Any

from truetune.data.importing.source_row import ReadOptions, RepeatedColumn, SourceRow
from truetune.data.manifest import MAX_ROW_BYTES
from truetune.errors import InputError, quote
from truetune.storage.location import Location

DELIMITERS = ",;\t|"
TITLE_LINES = 20  # how far below a title a header is looked for


def read_delimited(path: Location, lines: Iterator[str], reading: ReadOptions, is_tsv: bool) -> Iterator[SourceRow]:
    csv.field_size_limit(MAX_ROW_BYTES - 1)
    numbered = islice(enumerate(lines, 1), (reading.header_line or 1) - 1, None)
    from_first_filled = dropwhile(lambda each: not _is_filled(each[1]), numbered)
    top = list(islice(from_first_filled, TITLE_LINES))
    if not top:
        return
    first, heading = top[0]
    delimiter = reading.delimiter or ("\t" if is_tsv and "\t" in heading else _delimiter(path, first, heading))
    if not reading.header_line:
        _refuse_title(path, top, delimiter)
    dialect: dict[str, Any] = {
        "delimiter": delimiter,
        "quoting": csv.QUOTE_MINIMAL if reading.quoting else csv.QUOTE_NONE,
        # Where the header has a space after every delimiter, that space is no part of a cell.
        "skipinitialspace": 0 < heading.count(delimiter) == heading.count(f"{delimiter} "),
    }
    reader = csv.reader((line for _, line in chain(top, numbered)), strict=True, **dialect)
    header, start = list[str](), first
    try:
        for cells in reader:
            if not header:
                header = [cell.strip() for cell in cells]
                repeated = {name: RepeatedColumn() for name, count in Counter(header).items() if count > 1}
            elif any(cell.strip() for cell in cells):
                values: dict[str, Any] = dict(zip(header, cells, strict=False)) | repeated
                values.pop("", None)
                yield SourceRow(f"line {start}", values, _fault(header, cells, delimiter))
            start = first + reader.line_num
    except csv.Error as error:
        fix = "Close the quote, and double any quote inside it; or pass --no-quoting if quotes are only text here"
        fix = "A cell has at most 16 MiB" if "limit" in str(error) else fix
        raise InputError(f"{path} line {start}: the row can't be read ({error}). {fix}.") from None


def _fault(header: list[str], cells: list[str], delimiter: str) -> str | None:
    named = len(header) - next(n for n, name in enumerate([*reversed(header), "?"]) if name)
    if len(cells) < named or any(cell.strip() for cell in cells[named:]):
        return (
            f"the row has {len(cells)} cells, but the header names {named}. Give it one for each column, "
            f"with quotes around any that holds a line break or {quote(delimiter)}."
        )
    if [cell.strip().removeprefix("\ufeff") for cell in cells] == header:
        return "the row repeats the header. Delete it."
    return None


def _is_filled(line: str) -> bool:
    return bool(line.strip(f'{DELIMITERS} "\n'))


def _count_cells(line: str, delimiter: str) -> int:
    cells = next(csv.reader([line[:10_000]], delimiter=delimiter))
    return sum(bool(cell.strip()) for cell in cells)


def _delimiter(path: Location, number: int, heading: str) -> str:
    """Returns the delimiter that splits the header into the most names."""
    widths = {delimiter: _count_cells(heading, delimiter) for delimiter in DELIMITERS}
    best, *rivals = (delimiter for delimiter, width in widths.items() if width == max(widths.values()))
    if rivals and widths[best] > 1:
        raise InputError(
            f"{path} line {number}: the columns could be parted by {quote(best)} or by {quote(rivals[0])}. "
            "Say which with --delimiter."
        )
    return best


def _refuse_title(path: Location, top: list[tuple[int, str]], delimiter: str) -> None:
    """Raises if the first line looks like a title: one cell, above lines that mostly have several."""
    first, heading = top[0]
    if _count_cells(heading, delimiter) > 1:
        return
    for candidate in DELIMITERS:
        widths = [(number, _count_cells(line, candidate)) for number, line in top[1:] if _is_filled(line)]
        wide = [number for number, width in widths if width > 1]
        if 2 * len(wide) > len(widths):
            raise InputError(
                f"{path} line {first}: {quote(heading.strip(f'{DELIMITERS} ' + chr(10)))} looks like a title above the "
                f"header. Delete it or pass --header-line {wide[0]}; if it is the header, pass --header-line {first}."
            )

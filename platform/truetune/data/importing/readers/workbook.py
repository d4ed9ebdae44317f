"""Reads one sheet of an Excel workbook."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, BinaryIO

from truetune.data.importing.readers.cell_formats import UnknownFormat, shown_moment, shown_number, shown_text, stored
from truetune.data.importing.readers.merged_cells import merges_in, unmerged
from truetune.data.importing.readers.table import TITLE_LINES, refuse_title, table_rows
from truetune.data.importing.readers.workbook_limits import MAX_EMPTY, refuse_oversized, too_many_empty_cells
from truetune.data.importing.source_row import ReadOptions, SourceFile, SourceRow, Unreadable
from truetune.errors import InputError, quote, refusing, require_extra

LAST_ROW = 2**20  # of a sheet in Excel
WIDE = 1000  # columns; in a narrower table, gaps cost little


def read_workbook(source: SourceFile, file: BinaryIO, reading: ReadOptions) -> Iterator[SourceRow]:
    require_extra("xlsx", "openpyxl", "A workbook")
    import openpyxl

    errors = zipfile.BadZipFile, LookupError, SyntaxError, ValueError, TypeError, ArithmeticError, RuntimeError
    with refusing(f"{source}: can't be read as a workbook", "Save it again as .xlsx, with no password.", *errors):
        refuse_oversized(source, zipfile.ZipFile(file))
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which hold no cell
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            sheet = _sheet(source, book, reading.sheet)
            formulas = openpyxl.load_workbook(file, read_only=True, keep_links=False)[sheet.title]
        formulas.reset_dimensions()
        rows = (
            (number, [_text(cell, typed.data_type == "f", reading) for cell, typed in zip(*row, strict=True)])
            for number, row in enumerate(zip(_rows(source, sheet), formulas.iter_rows(), strict=True), 1)
        )
        filled = unmerged(source, rows, merges_in(sheet), reading.header_line or 1)
        top = list(islice(filled, TITLE_LINES))
        if top and not reading.header_line and _width(top[0][1]) == 1:
            title = "".join(map(str, top[0][1]))
            refuse_title(source, "row", top[0][0], title, [(number, _width(cells)) for number, cells in top[1:]])
        yield from table_rows(chain(top, filled), "row", None)


def _rows(source: SourceFile, sheet: Any) -> Iterator[tuple[Any, ...]]:
    """Yields a sheet's rows. The gap before a far cell takes no room in the file, but is filled with empty cells."""
    width = empty = 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        width = max(width, len(row))
        if row and width > WIDE:
            empty += max(0, width - WIDE - sum(cell.value is not None for cell in row))
        if empty > MAX_EMPTY or number > LAST_ROW:
            raise too_many_empty_cells(source)
        yield row


def _width(cells: list[Any]) -> int:
    return sum(bool(str(cell).strip()) for cell in cells)


def _sheet(source: SourceFile, book: Any, name: str | None) -> Any:
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some writers state too small a range
    filled = [each for each in book.worksheets if any(cell.value for row in _rows(source, each) for cell in row)]
    chosen = [sheet for sheet in book.worksheets if sheet.title == name] if name else filled or book.worksheets[:1]
    if len(chosen) != 1:
        cause = f"has no sheet {quote(name)}" if name else "has several sheets with cells"
        raise InputError(f"{source}: {cause}. Pass --sheet with one of {', '.join(quote(s.title) for s in filled)}.")
    return chosen[0]


def _text(cell: Any, is_formula: bool, reading: ReadOptions) -> str | Unreadable:
    value = cell.value
    if value is None and is_formula and cell.data_type != "str":  # "str" is a saved result that is empty
        return Unreadable(f"cell {cell.coordinate} is a formula with no saved result. Open and save it in Excel.")
    if value is None:
        return ""
    if cell.data_type == "e":
        return Unreadable(f"cell {cell.coordinate} holds the error {value}. Correct it.")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, str):
        value = re.sub("\r\n?", "\n", value.replace("_x000D_", "\r"))
    if not reading.cell_formats:
        return value if isinstance(value, str) else stored(value)
    try:
        if isinstance(value, str):
            return shown_text(value, cell.number_format)
        return (shown_number if isinstance(value, int | float) else shown_moment)(value, cell.number_format)
    except UnknownFormat:
        return Unreadable(
            f"cell {cell.coordinate} has the format {quote(cell.number_format)}, which can't be applied here. To keep "
            f"what is shown, save the sheet as CSV UTF-8; to take {quote(value)}, pass --no-cell-formats."
        )

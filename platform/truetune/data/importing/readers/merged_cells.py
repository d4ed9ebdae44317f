"""Gives the text of a workbook's merged cells to each row that they span."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from xml.etree.ElementTree import iterparse

from truetune.data.importing.source_row import SourceFile, Unreadable
from truetune.errors import InputError, private_part

Lines = Iterator[tuple[int, list[Any]]]  # each row's number and cells


class MergedRange(NamedTuple):
    name: str  # such as B2:B4
    left: int  # columns and rows count from 1, and both ends are included
    top: int
    right: int
    bottom: int


def merges_in(sheet: Any) -> list[MergedRange]:
    from openpyxl.utils import range_boundaries

    merges = []
    source_of = private_part("openpyxl.worksheet._read_only:ReadOnlyWorksheet._get_source")
    with source_of(sheet) as xml:  # a sheet that is streamed doesn't list them
        for _, element in iterparse(xml):
            if element.tag.endswith("}mergeCell"):
                name = element.get("ref", "")
                merges.append(MergedRange(name, *range_boundaries(name)))
            element.clear()
    return merges


def unmerged(source: SourceFile, lines: Lines, merges: list[MergedRange], header_line: int) -> Lines:
    """Yields the rows that have text of their own, from the header on, which is the first at or below `header_line`.

    A merged cell belongs to its first column. Under any other column's name it is unreadable.
    """
    waiting = sorted(merges, key=lambda merge: -merge.top)
    texts: dict[MergedRange, Any] = {}  # of the merges that span the present row
    header: list[Any] = []
    for number, cells in lines:
        texts = {merge: text for merge, text in texts.items() if merge.bottom >= number}
        while waiting and waiting[-1].top <= number:
            merge = waiting.pop()
            texts[merge] = cells[merge.left - 1] if merge.left <= len(cells) else ""
        for merge in texts:  # some programs keep the values that a merge hides
            hidden = slice(merge.left - (merge.top < number), merge.right)
            cells[hidden] = [""] * len(cells[hidden])
        if number < header_line or not any(str(cell).strip() for cell in cells):
            continue
        for merge, text in ((merge, text) for merge, text in texts.items() if text):
            if header and merge.top <= header_line:
                raise InputError(
                    f"{source}: cells {merge.name} are merged, so the header has several rows. "
                    f"Pass --header-line {merge.bottom}, or unmerge them."
                )
            cells += [""] * (max(merge.left, len(header)) - len(cells))
            cells[merge.left - 1] = text
            for column in range(merge.left, min(merge.right, len(header))):
                if header[column]:
                    cells[column] = Unreadable(f"cells {merge.name} are merged across columns. Unmerge and fill them.")
        if not header:
            header, header_line = list(cells), number
        yield number, cells

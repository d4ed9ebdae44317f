"""Refuses a workbook that would take far more time or memory than its content needs, before its XML is parsed."""

import re
from typing import IO
from zipfile import ZipFile

from truetune.data.importing.source_row import SourceFile
from truetune.data.manifest import MAX_ROW_BYTES
from truetune.errors import InputError, quote

MAX_UNPACKED = 2**30
MAX_EMPTY = 1_000_000  # cells and rows with no value, beyond those that the values allow
TAGS_A_VALUE = 16  # a cell takes up to 7 tags, which leaves room for some empty cells beside each
MAX_ROW_TAGS = 300_000  # a row's tags are all in memory at once
BLOCK_BYTES = 2**18
_NEVER_PARSED = re.compile(
    r"xl/(media/|embeddings/|drawings/|charts/|pivotCache/|externalLinks/|model/|(threadedC|c)omments|calcChain)"
    r"|customXml/|.*\.(bin|jpe?g|png|emf|wmf)$"
)
_ROW_END = re.compile(rb"</(\w+:)?(row|si)>|<row\b[^<>]*/>")  # si is one of the texts that cells share


def too_many_empty_cells(source: SourceFile) -> InputError:
    return InputError(
        f"{source}: has over {MAX_EMPTY:,} empty cells, the limit for a workbook. Delete the rows and columns "
        "around the table, or copy the table alone into a new workbook."
    )


def refuse_oversized(source: SourceFile, archive: ZipFile) -> None:
    if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED:
        raise InputError(f"{source}: unpacks to over 1 GiB, the limit for a workbook. Save the sheet as CSV UTF-8.")
    spare_tags = MAX_EMPTY
    for part in archive.infolist():
        if not _NEVER_PARSED.match(part.filename):
            with archive.open(part) as xml:
                spare_tags = min(MAX_EMPTY, _scan(source, part.filename, xml, spare_tags))


def _scan(source: SourceFile, name: str, xml: IO[bytes], spare_tags: int) -> int:
    """Counts a part's tags as bytes, which is a hundred times as fast as parsing. Returns how many are still spare."""
    row_bytes = row_tags = 0
    while block := xml.read(BLOCK_BYTES):
        tags = block.count(b"<")
        values = sum(map(block.count, (b"</v>", b"</t>", b":v>", b":t>")))
        values -= block.count(b"<v></v>") + block.count(b"<t></t>")
        spare_tags += TAGS_A_VALUE * values - tags
        row_bytes, row_tags = (0, 0) if _ROW_END.search(block) else (row_bytes + len(block), row_tags + tags)
        if b"<!ENTITY" in block:
            raise InputError(f"{source}: {quote(name)} defines XML entities, which Excel never does. Save it again.")
        if spare_tags < 0:
            raise too_many_empty_cells(source)
        if row_tags > MAX_ROW_TAGS:
            raise InputError(
                f"{source}: {quote(name)} has over {MAX_ROW_TAGS:,} empty cells or other entries in one place, "
                "the limit for a workbook. Copy the table alone into a new workbook, or save it as CSV UTF-8."
            )
        if row_bytes > MAX_ROW_BYTES:
            raise InputError(
                f"{source}: a cell or a row in {quote(name)} is over {MAX_ROW_BYTES // 2**20} MiB, the limit. "
                "Shorten it."
            )
    return spare_tags

"""The types that all readers share: a user's file, a row of it, and the options for reading it."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from truetune.storage.location import Location

Format = Literal["csv", "tsv", "json", "jsonl", "parquet", "arrow", "xlsx", "txt"]
Documents = Literal["file", "paragraph", "line"]
Nulls = Literal["keep", "drop"]


@dataclass(frozen=True)
class ReadOptions:
    format: Format | None = None  # None goes by the file's name
    encoding: str = "utf-8"
    delimiter: str | None = None
    header_line: int | None = None
    quoting: bool | None = None  # None is as True, where that can't be a misreading
    documents: Documents = "file"
    sheet: str | None = None
    split: str | None = None
    class_names: bool = True
    cell_formats: bool = True  # whether a workbook's values are read as they are shown
    missing_shards: bool = False  # whether numbered files may have gaps
    named: tuple[str, ...] = ()  # the fields that flags name, which tell a row from a table of rows


@dataclass
class Notes:
    """What an import tells its user at the end."""

    unused: set[str] = field(default_factory=set)
    warnings: dict[str, str] = field(default_factory=dict)  # the first of each kind

    def warn(self, kind: str, text: str) -> None:
        self.warnings.setdefault(kind, text)


@dataclass(frozen=True)
class SourceFile:
    path: Location
    label: str  # what messages call it
    name: str  # its suffix gives the format; empty for standard input
    is_listed: bool = False  # whether a data set's card lists it under the split that was asked for
    is_loose: bool = False  # whether it was named itself or by a glob, and not chosen from a folder

    def __str__(self) -> str:
        return self.label


class SourceRow(NamedTuple):
    where: str  # such as "line 7"
    values: dict[str, Any]
    fault: str | None = None  # why the row is unusable; set only where the reader can go on after it


class WrittenNumber(float):
    """A JSON number that keeps its original text: as an answer, 1.50 isn't 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text


class Struct(dict[str, Any]):
    """An object from an Arrow column. Arrow gives each all the keys that any has, so a null may mean "absent"."""


@dataclass(frozen=True)
class Unreadable:
    """Stands in for a cell that has no value. It is an error only if the cell is used."""

    cause: str

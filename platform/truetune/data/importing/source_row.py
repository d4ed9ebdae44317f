"""The types that all readers share: a row of a user's file, and the options for reading it."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Format = Literal["csv", "tsv", "json", "jsonl", "parquet", "txt"]
Documents = Literal["file", "paragraph", "line"]


@dataclass(frozen=True)
class ReadOptions:
    format: Format | None = None  # None goes by the file's name
    encoding: str = "utf-8"
    delimiter: str | None = None
    header_line: int | None = None
    quoting: bool = True
    documents: Documents = "file"


class SourceRow(NamedTuple):
    where: str  # such as "line 7"
    values: dict[str, Any]
    fault: str | None = None  # why the row is unusable; set only where the reader can go on after it


class WrittenNumber(float):
    """A JSON number that keeps its original text: as an answer, 1.50 isn't 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text


class RepeatedColumn:
    """Stands in for the cells of columns that share a name."""

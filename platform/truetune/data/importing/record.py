"""One row of a user's file, and the options that say how to read it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Format = Literal["csv", "tsv", "json", "jsonl", "parquet", "txt"]
Documents = Literal["file", "paragraph", "line"]


@dataclass(frozen=True)
class Reading:
    format: Format | None = None  # None goes by the file's name
    encoding: str = "utf-8"
    delimiter: str | None = None
    header_line: int | None = None
    quoting: bool = True
    documents: Documents = "file"


class Record(NamedTuple):
    place: str  # such as "line 7"
    values: dict[str, Any]
    fault: str | None = None  # why it can't be used, if the reader can go on after it


Records = Iterator[Record]


class Typed(float):
    """A JSON number that remembers how it was written: 1.50 isn't 1.5 as an answer."""

    def __init__(self, text: str) -> None:
        self.text = text


class Repeated:
    """Stands in for the cells of columns that share a name."""

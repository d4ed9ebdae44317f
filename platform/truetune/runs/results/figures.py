"""The figures that `truetune eval` has measured of a run's model: their names, and their files in the run folder.

Each figure has a file of its own, so that commands that run side by side need no lock.
"""

import hashlib
import json
import re
import time
from typing import Any

from pydantic import Field, ValidationError

from truetune.errors import InputError, quote, refusing
from truetune.runs.folder import RunFolder, read_json
from truetune.runs.record import RecordPart
from truetune.storage.location import Location

FORMAT_VERSION = 1


class Figure(RecordPart):
    """The mean of a loss or a metric over a manifest's rows. It holds no text of a row."""

    format_version: int = FORMAT_VERSION
    run_id: str
    timestamp: float = Field(default_factory=time.time)
    step: int  # whose weights were scored
    origin: str  # what the rows are to the run: test, val, train, mixed or unchecked
    manifest: str  # its file's name
    sha256: str  # and its pin
    rows: int  # that were scored
    metric: str
    conditions: dict[str, Any]  # all else that decides the value, such as --answer, where it isn't the default
    mean: float
    low: float | None = None  # with `high`, the 95% interval
    high: float | None = None

    @property
    def name(self) -> str:
        """The figure's name, such as test_f1/news-3fa2b1c9. Figures share a name only if they are comparable."""
        stem = re.sub(r"[^\w-]", "_", self.manifest.removesuffix(".jsonl"))[:60]
        name = f"{self.origin}_{self.metric[:100]}/{stem}-{self.sha256[:8]}"
        return f"{name}-{short_hash([self.metric, self.conditions])}" if self.conditions else name

    @property
    def values(self) -> dict[str, float]:
        """The mean and the ends of its interval, by their names."""
        named = {self.name: self.mean, f"{self.name}/low": self.low, f"{self.name}/high": self.high}
        return {name: value for name, value in named.items() if value is not None}


def short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def keep_figure(folder: RunFolder, figure: Figure) -> Figure:
    """Writes a figure, unless the run has one of its name. Returns the one that the run has then."""
    path = folder.figures / f"{figure.origin}_{figure.metric[:100]}-{short_hash([figure.run_id, figure.name])}.json"
    if path.exists():
        return _read_figure(path)
    path.write_atomically(f"{figure.model_dump_json(indent=2)}\n".encode(), shared=True)
    return figure


def read_figures(folder: RunFolder, run_id: str) -> list[Figure]:
    """Returns a run's figures, without any that an earlier run has left in its folder."""
    figures = [_read_figure(path) for path in folder.figures.glob("[!.]*.json")]
    return [figure for figure in figures if figure.run_id == run_id]


def _read_figure(path: Location) -> Figure:
    stored = read_json(path)
    if stored.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"{path}: format_version is {quote(stored.get('format_version'))}, but this release reads "
            f"{FORMAT_VERSION}. Upgrade Truetune."
        )
    with refusing(f"{path}: can't be read", "Delete it, and run `truetune eval` again.", ValidationError):
        return Figure.model_validate(stored)

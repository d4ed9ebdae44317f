"""Chooses the rows that `truetune eval` scores: by default, those whose prompt no run behind its models trained on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from truetune.data.manifest import Manifest
from truetune.data.rows import Row
from truetune.data.tokenize.tables import prompt_hash
from truetune.preflight.candidates import rows_of
from truetune.preflight.lineage import trained_prompts


@dataclass(frozen=True)
class ChosenRows:
    manifest: Manifest
    seen: int  # the manifest's rows whose prompt was in a run's training data
    left_out: frozenset[int]  # the positions of those, unless they are scored
    warnings: list[str]

    def __len__(self) -> int:
        return self.manifest.rows - len(self.left_out)

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        """Yields each row to score, with its place."""
        return (each for position, each in enumerate(rows_of(self.manifest.chunks)) if position not in self.left_out)


def choose_rows(manifest: Manifest, models: Sequence[str], keep_seen: bool) -> ChosenRows:
    """Leaves the same rows out for every model. If all rows were trained on, the user means it, and all are kept."""
    trained = trained_prompts(models)
    rows = enumerate(rows_of(manifest.chunks)) if trained.hashes else ()
    seen = frozenset(position for position, (_, row) in rows if prompt_hash(row) in trained.hashes)
    keeps_all = keep_seen or len(seen) == manifest.rows
    return ChosenRows(manifest, len(seen), frozenset() if keeps_all else seen, trained.warnings)

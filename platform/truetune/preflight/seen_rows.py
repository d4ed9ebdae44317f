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
    """The rows of a manifest that `truetune eval` scores."""

    manifest: Manifest
    seen: int  # how many of the manifest's rows have a prompt that was in a run's training data
    left_out: frozenset[int]  # the positions of the seen rows; empty if they are scored too
    warnings: list[str]

    def __len__(self) -> int:
        return self.manifest.rows - len(self.left_out)

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        """Yields the place, such as `test.jsonl line 3`, and the row of each line that is scored."""
        return (each for position, each in enumerate(rows_of(self.manifest.chunks)) if position not in self.left_out)


def choose_rows(manifest: Manifest, models: Sequence[str], keep_seen: bool) -> ChosenRows:
    """Returns the manifest's rows whose prompt none of the models was trained on. All models get the same rows.

    Every row is kept with `keep_seen`, or if every row was trained on: then the user means to score training data.
    """
    trained = trained_prompts(models)
    if not trained.hashes:
        return ChosenRows(manifest, seen=0, left_out=frozenset(), warnings=trained.warnings)
    rows = enumerate(rows_of(manifest.chunks))
    seen = frozenset(position for position, (_, row) in rows if prompt_hash(row) in trained.hashes)
    keeps_all = keep_seen or len(seen) == manifest.rows
    return ChosenRows(manifest, seen=len(seen), left_out=frozenset() if keeps_all else seen, warnings=trained.warnings)

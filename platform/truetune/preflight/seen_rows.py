"""Chooses the rows that `truetune eval` scores: by default, those whose prompt no run behind its models trained on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from truetune.data.manifest import Manifest
from truetune.data.rows import Row
from truetune.data.tokenize.tables import subject_hash
from truetune.preflight.candidates import rows_of
from truetune.preflight.lineage import trained_prompts


@dataclass(frozen=True)
class ChosenRows:
    """The rows of a manifest that `truetune eval` scores."""

    manifest: Manifest
    rows: int  # in the manifest, without placeholders
    seen: int  # how many of the manifest's rows have a prompt that was in a run's training data
    left_out: frozenset[int]  # the positions of the seen rows; empty if they are scored too
    warnings: list[str]

    def __len__(self) -> int:
        return self.rows - len(self.left_out)

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        """Yields the place, such as `test.jsonl line 3`, and the row of each line that is scored."""
        return (each for position, each in enumerate(rows_of(self.manifest.chunks)) if position not in self.left_out)


def choose_rows(manifest: Manifest, models: Sequence[str], keep_seen: bool) -> ChosenRows:
    """Returns the manifest's rows whose prompt none of the models was trained on. All models get the same rows.

    Every row is kept with `keep_seen`, or if every row was trained on: then the user means to score training data.
    """
    trained = trained_prompts(models)
    is_seen = [bool(trained.hashes) and subject_hash(row) in trained.hashes for _, row in rows_of(manifest.chunks)]
    seen = frozenset(position for position, each in enumerate(is_seen) if each)
    left_out = frozenset() if keep_seen or all(is_seen) else seen
    return ChosenRows(manifest, len(is_seen), len(seen), left_out, trained.warnings)

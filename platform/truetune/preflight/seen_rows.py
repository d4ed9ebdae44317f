"""Chooses the rows that `truetune eval` scores: by default, those whose prompt no run among its models trained on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from truetune.data.manifest import Manifest, open_manifest
from truetune.data.rows import Row
from truetune.data.tokenize.tables import prompt_hash
from truetune.errors import ManifestError
from truetune.preflight.candidates import rows_of
from truetune.preflight.named_models import run_of
from truetune.runs.record import RunRecord
from truetune.runs.verification import recorded_job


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
    runs = {record.run_id: (name, record) for name in models if (record := run_of(name))}
    prompts = [prompt_hash(row) for _, row in rows_of(manifest.chunks)] if runs else []
    trained_on, warnings = set[bytes](), []
    for name, record in runs.values():
        try:
            trained_on |= set(prompts).intersection(_training_prompts(record))
        except ManifestError:
            warnings.append(f"The training data of {name} is gone or has changed, so these rows may have been in it.")
    seen = frozenset(position for position, prompt in enumerate(prompts) if prompt in trained_on)
    keeps_all = keep_seen or len(seen) == manifest.rows
    return ChosenRows(manifest, len(seen), frozenset() if keeps_all else seen, warnings)


def _training_prompts(record: RunRecord) -> Iterator[bytes]:
    for pin in recorded_job(record).data.splits["train"].values():
        yield from (prompt_hash(row) for _, row in rows_of(open_manifest("train", pin, None).chunks))

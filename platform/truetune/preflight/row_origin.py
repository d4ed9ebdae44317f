"""Tells whether the rows of `truetune eval` were in a run's data, so that only new rows are called test rows."""

from truetune.data.tokenize.tables import subject_hash
from truetune.errors import ManifestError
from truetune.job.schema import Split
from truetune.preflight.lineage import prompts_in
from truetune.preflight.seen_rows import ChosenRows
from truetune.runs.record import RunRecord
from truetune.runs.verification import recorded_job

CHANCE_OVERLAP = 0.05  # the share of a test set's prompts that may be validation prompts too, as in public sets


def origin_of(rows: ChosenRows, record: RunRecord) -> str:
    """Returns which split of the run's data the rows came from: `train`, `val`, or `test` if from neither.

    It returns `mixed` for rows of several origins, and `unchecked` if the run's data is gone or has changed.
    """
    for name, pin in record.pins.manifests.items():
        if pin.sha256 == rows.manifest.sha256:  # the training manifests are listed first, so they win
            return name.partition(".")[0]
    prompts = [subject_hash(row) for _, row in rows]
    try:
        may_be_trained_on = rows.seen > len(rows.left_out) or rows.warnings
        train_share = _share_in(record, "train", prompts) if may_be_trained_on else 0
        val_share = _share_in(record, "val", prompts)
    except ManifestError:  # a run refuses rows that are marked as test rows, so those can't have been in its data
        return "test" if all(row.metadata.get("source_split") == "test" for _, row in rows) else "unchecked"
    if train_share == 1:
        return "train"
    if val_share == 1:
        return "val"
    return "mixed" if train_share or val_share > CHANCE_OVERLAP else "test"


def _share_in(record: RunRecord, split: Split, prompts: list[bytes]) -> float:
    """Returns the share of the prompts that are in a split of the run's data."""
    shared = set(prompts).intersection(prompts_in(recorded_job(record), split))
    return sum(prompt in shared for prompt in prompts) / len(prompts)

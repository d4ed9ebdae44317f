"""Tells what the rows of `truetune eval` are to a run, so that only rows that are new to it are called test rows."""

from truetune.data.tokenize.tables import prompt_hash
from truetune.errors import ManifestError
from truetune.job.schema import Split
from truetune.preflight.lineage import prompts_in
from truetune.preflight.seen_rows import ChosenRows
from truetune.runs.record import RunRecord
from truetune.runs.verification import recorded_job

CHANCE_OVERLAP = 0.05  # a test set may share so many of its prompts with the validation set, as public ones do


def origin_of(rows: ChosenRows, record: RunRecord) -> str:
    """Returns `test`, `val` or `train`; `mixed` for rows of several kinds; `unchecked` if the run's data is gone."""
    for name, pin in record.pins.manifests.items():
        if pin.sha256 == rows.manifest.sha256:  # training's come first
            return name.partition(".")[0]
    prompts = [prompt_hash(row) for _, row in rows]
    try:
        may_be_trained_on = rows.seen > len(rows.left_out) or rows.warnings
        trained_on = _share_in(record, "train", prompts) if may_be_trained_on else 0
        validated_on = _share_in(record, "val", prompts)
    except ManifestError:  # a run refuses rows that are marked as test rows, so those can't have been in its data
        return "test" if all(row.metadata.get("source_split") == "test" for _, row in rows) else "unchecked"
    if trained_on == 1:
        return "train"
    if validated_on == 1:
        return "val"
    return "mixed" if trained_on or validated_on > CHANCE_OVERLAP else "test"


def _share_in(record: RunRecord, split: Split, prompts: list[bytes]) -> float:
    """Returns the share of the prompts that are in a split of the run's data."""
    shared = set(prompts).intersection(prompts_in(recorded_job(record), split))
    return sum(prompt in shared for prompt in prompts) / len(prompts)

"""Leaves out of validation any row whose prompt was trained on, by this run or by a run that it starts from."""

import numpy as np

from truetune.data.index import SplitIndex, without_seen_prompts
from truetune.errors import ManifestError
from truetune.job.schema import Job
from truetune.preflight.lineage import starts_of, trained_prompts
from truetune.preflight.memo import Memo
from truetune.runs.record import RunRecord


def inherited_prompts(job: Job, val: SplitIndex, earlier: RunRecord | None, memo: Memo) -> tuple[list[str], list[str]]:
    """Returns the validation prompts that earlier runs trained the job's model on, as hashes in hex; and warnings.

    A resumed run reuses the list in its record, so that changes to those other runs can't change its validation.
    """
    if job.data.seen_prompts == "keep":
        return [], []
    if earlier and earlier.began:
        return earlier.inherited_prompts, []
    trained = memo.get("lineage", trained_prompts, starts_of(job))
    is_seen = np.isin(val.prompt_hashes, np.array(list(trained.hashes), val.prompt_hashes.dtype))
    return [each.hex() for each in np.unique(val.prompt_hashes[is_seen]).tolist()], trained.warnings


def unseen_rows(job: Job, val: SplitIndex, train: SplitIndex, inherited: list[str]) -> tuple[SplitIndex, int]:
    """Returns the validation split without the rows whose prompt was trained on, and the number left out.

    `inherited` is the list from `inherited_prompts`. Under `data.seen_prompts: keep`, no row is left out.
    """
    if job.data.seen_prompts == "keep":
        return val, 0
    earlier = np.array(list(map(bytes.fromhex, inherited)), train.prompt_hashes.dtype)
    unseen, seen = without_seen_prompts(val, np.concatenate([train.prompt_hashes, earlier]))
    if not unseen.examples:
        where = f"{train.manifests}{' or the data of the run that it goes on from' if inherited else ''}"
        what = "image" if val.images else "prompt"
        raise ManifestError(
            f"{val.manifests}: every row's {what} is in {where} too, so none can validate. Split the data "
            f"by {what}; or, if the rows are meant to share their {what}s, set data.seen_prompts to keep."
        )
    return unseen, seen

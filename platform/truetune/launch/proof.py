"""Trains a run again without some rows, in a scratch folder and outside MLflow, for `truetune blame --prove`."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import pyarrow.compute as pc

from truetune.data.randomness import digest
from truetune.launch.run import train_on_ray
from truetune.preflight.forgetting import write_without
from truetune.preflight.inputs import check_inputs
from truetune.runs.checkpoints.store import Checkpoints
from truetune.runs.checkpoints.visits import read_visits
from truetune.runs.failure import translate_errors
from truetune.runs.folder import RunFolder
from truetune.runs.record import read_record
from truetune.runs.results.summary import read_summary
from truetune.session.display import Display
from truetune.session.driver import finish_run


def seconds_without(folder: RunFolder, ids: Collection[str]) -> float:
    """Estimates the time of the steps that a run without these rows can't reuse."""
    summary, visits = read_summary(folder), read_visits(folder)
    first_use = pc.min(visits.filter(pc.field("id").isin(list(ids)))["step"]).as_py() or 1
    reused = max(
        (step for step in Checkpoints(folder, read_record(folder).run_id).steps() if step < first_use), default=0
    )
    return float(summary["total_training_time_s"] * (1 - reused / summary["total_steps"]))


@contextmanager
def trained_without(folder: RunFolder, ids: Collection[str], display: Display) -> Iterator[RunFolder]:
    """Yields the run that `truetune forget` would make, and deletes it after the block. Ray must be connected."""
    # Beside the run, where every node of a cluster can reach it.
    scratch = RunFolder(folder.path.parent / f".proof-{digest(str(folder.path), sorted(ids))[:12]}.partial")
    job = write_without(folder, ids, scratch, keeps_copies=True).job.with_values(
        "train", samples=0, checkpoint_budget_gib=0
    )
    try:
        with scratch.lock(), translate_errors(scratch):
            if not scratch.summary.exists():
                finish_run(*train_on_ray(check_inputs(job, scratch.job).reusing([folder]), display), display)
            yield scratch
    finally:
        scratch.path.remove_tree()

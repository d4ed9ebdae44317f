"""Finds the prompts that a model has been trained on, by its own run and by the runs that it went on from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from truetune.data.manifest import open_manifest
from truetune.data.tokenize.tables import subject_hash
from truetune.errors import ManifestError
from truetune.job.schema import Job, Split
from truetune.preflight.candidates import rows_of
from truetune.preflight.named_models import run_folder_of
from truetune.runs.record import RunRecord, read_record
from truetune.runs.verification import recorded_job
from truetune.storage.location import locate


@dataclass(frozen=True)
class TrainedPrompts:
    """The prompts that some models were trained on."""

    hashes: set[bytes]  # the `subject_hash` of each
    warnings: list[str]  # one for each run whose data can't be read any more


def starts_of(job: Job) -> list[str]:
    """Returns the names of the model and of any adapter that a job starts from. A job from scratch has none."""
    return [] if job.model.from_scratch else [name for name in (job.model.name, job.model.adapter) if name]


def prompts_in(job: Job, split: Split) -> Iterator[bytes]:
    """Yields the hash of each prompt in a split of a job's data. Raises if a manifest is gone or has changed."""
    for pin in job.data.splits.get(split, {}).values():
        yield from (subject_hash(row) for _, row in rows_of(open_manifest(split, pin, None).chunks))


def trained_prompts(models: Sequence[str]) -> TrainedPrompts:
    """Returns the training prompts of the runs that made the models, and of the runs that those started from.

    A model that no run made adds no prompts.
    """
    found = TrainedPrompts(set(), [])
    for name, job in _jobs_behind(models, set()):
        try:
            found.hashes.update(prompts_in(job, "train"))
        except ManifestError:
            found.warnings.append(
                f"The training data of {name} is gone or has changed, so these rows may have been in it."
            )
    return found


def _jobs_behind(models: Sequence[str], visited: set[str]) -> Iterator[tuple[str, Job]]:
    """Yields the name and the job of each run that led to the models. `visited` collects the ids of runs yielded."""
    for name in models:
        if (record := _record_of(name)) and record.run_id not in visited:
            visited.add(record.run_id)
            job = recorded_job(record)
            yield name, job
            yield from _jobs_behind(starts_of(job), visited)


def _record_of(name: str) -> RunRecord | None:
    """Returns the record of the run that `name` points to, or None if it points to no run.

    Unlike `run_of`, it also takes a checkpoint or an unfinished run, since model.adapter may name either.
    """
    path = locate(name).absolute()
    run = run_folder_of(str(path.parent.parent) if path.parent.name == "checkpoints" else name)
    return read_record(run) if run else None

"""Checks a finished run's inputs and outputs against the hashes in its record."""

from collections.abc import Iterator
from dataclasses import dataclass

from truetune.errors import InputError
from truetune.job.base_model import fetch_weights, find_model
from truetune.job.hashes import mismatches
from truetune.job.schema import Job
from truetune.runs.checkpoints import Checkpoints
from truetune.runs.folder import RunFolder
from truetune.runs.record import Record, read_record
from truetune.storage.places import files_in, place


@dataclass(frozen=True)
class Finding:
    part: str
    place: str
    faults: list[str]


def finished_record(folder: RunFolder) -> Record:
    record = read_record(folder)
    if not (folder.summary.exists() and record["outputs"]):
        raise InputError(f"{folder.path}: the run isn't finished, so it has no model. Run its job again to finish it.")
    return record


def recorded_job(record: Record) -> Job:
    """The run's job, in a form that means the same from any directory."""
    job = Job.model_validate(record["job"])
    if not job.model.revision:
        job = job.with_values("model", name=_whereabouts(record["pins"]["model"]["name"], job.model.name))
    for split, pin in job.data.pins.items():
        file = _whereabouts(record["pins"][split]["file"], pin.path)
        job = job.with_values("data", **{split: pin.model_copy(update={"path": file})})
    return job


def _whereabouts(recorded: str, named: str) -> str:
    """Where it was; or, if the project has moved or was an upload, where the job names it from here."""
    return recorded if place(recorded).exists() or not place(named).exists() else named


def verify(folder: RunFolder) -> Iterator[Finding]:
    record = finished_record(folder)
    job = recorded_job(record)
    for split, pin in job.data.pins.items():
        path = place(pin.path)
        yield Finding(f"{split} data", pin.path, mismatches(path.parent, {path.name: str(pin.sha256)}))
    yield Finding("base model", job.model.name, _base_model_faults(job, record))
    for name, recorded in record["outputs"].items():
        path = folder.path / name
        # Loaders act on what they find: a stray adapter_config.json in model/ changes the model.
        strays = [f"{file} has been added" for file in sorted(files_in(path, "[!.]*")) if file not in recorded]
        yield Finding(name, str(path), mismatches(path, recorded) + strays)
    checkpoints = Checkpoints(folder, record["run_id"])
    for step in checkpoints.steps():
        yield Finding("checkpoint", str(checkpoints.path(step)), list(filter(None, [checkpoints.damage(step)])))


def _base_model_faults(job: Job, record: Record) -> list[str]:
    files = record["pins"]["model"]["files"]
    if "://" in job.model.name:  # the files themselves, and not this machine's copy
        return mismatches(place(job.model.name), files)
    try:
        base = find_model(job.model)
        fetch_weights(base)
    except InputError as error:
        return [str(error).rstrip(".")]
    return mismatches(base.folder, files)

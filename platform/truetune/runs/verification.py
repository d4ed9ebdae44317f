"""Checks a finished run's inputs and outputs against the hashes in its record."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from truetune.data.images.pixels import read_image
from truetune.data.manifest import open_manifest
from truetune.data.rows import parse_row
from truetune.data.strict_json import RowError
from truetune.errors import InputError, counted
from truetune.export.merge.adapters import WEIGHTS
from truetune.job.base_model import fetch_weights, find_model
from truetune.job.hashes import mismatches
from truetune.job.model_files import ModelFiles
from truetune.job.schema import Job, ManifestPin, Model, Source
from truetune.runs.checkpoints.store import Checkpoints
from truetune.runs.folder import RunFolder
from truetune.runs.record import RunRecord, finished_record, pin_name
from truetune.runs.sweeps import run_named
from truetune.storage.location import files_in, locate
from truetune.threads import in_order


@dataclass(frozen=True)
class Finding:
    part: str  # what was checked, such as "base model"
    location: str  # its path or name
    faults: list[str]  # empty if it is as recorded


def recorded_job(record: RunRecord, folder: RunFolder | None = None) -> Job:
    """Returns the job in a run's record, with paths that mean the same from any directory.

    With the run's `folder`, the manifests that `truetune forget` wrote there are found wherever it has moved.
    """
    job = record.job
    for section, source in job.sources.items():
        if not source.revision:
            job = job.with_source(section, name=_current_path(record.pins.models[section].name, source.name))
    first_pin = pin_name(next(iter(job.data.pins)))
    if cache := record.pins.manifests[first_pin].teacher_cache:
        cache_folder = str(locate(cache).parent)
        job = job.with_values("distill", cache=_current_path(cache_folder, str(job.distill and job.distill.cache)))
    if template := record.pins.chat_template:
        job = job.with_values("model", chat_template=_current_path(template.file, str(job.model.chat_template)))
    if adapter := record.pins.adapter:
        job = job.with_values("model", adapter=_current_path(adapter.name, str(job.model.adapter)))
    files = {metric: pin.file for metric, pin in record.pins.scorers.items()}
    if job.eval:
        job = job.with_values("eval", metrics=[_current_function(each, files) for each in job.eval.metrics])
    if (rollouts := job.method.rollouts) and rollouts.rewards:
        job = job.with_values(rollouts.section, rewards=[_current_function(each, files) for each in rollouts.rewards])
    for key, named in job.method.functions.items():
        section, _, name = key.partition(".")
        name, _, place = name.partition(".")
        current: Any = _current_function(named, {named: record.pins.functions[key].file})
        if place:  # in a list
            current = [current if n == int(place) else x for n, x in enumerate(getattr(getattr(job, section), name))]
        job = job.with_values(section, **{name: current})
    for split, pins in job.data.splits.items():
        found = [pin.model_copy(update={"path": _manifest_path(record, key, folder)}) for key, pin in pins.items()]
        job = job.with_values("data", **{split: found[0] if f"data.{split}" in pins else found})
    return job


def recorded_base(record: RunRecord) -> ModelFiles:
    """Returns a run's base model with its weights fetched, and raises unless they are those that it trained on."""
    model = recorded_job(record).model
    fetch_weights(base := find_model(Source(**model.model_dump(include=set(Source.model_fields)))))
    if faults := mismatches(base.folder, record.pins.model.files):
        raise InputError(f"in the base {base.name}, {faults[0]}")
    return base


def _manifest_path(record: RunRecord, key: str, folder: RunFolder | None) -> str:
    recorded = locate(record.pins.manifests[pin_name(key)].file)
    then = RunFolder(locate(str(record.job.output))).manifests.resolve()
    if folder and recorded.parts[: len(then.parts)] == then.parts:
        return str(folder.manifests / "/".join(recorded.parts[len(then.parts) :]))
    return _current_path(str(recorded), record.job.data.pins[key].path)


def _current_function(metric: str, files: dict[str, str]) -> str:
    named, _, function = metric.rpartition(":")
    return f"{_current_path(files[metric], named)}:{function}" if metric in files else metric


def _current_path(recorded: str, named: str) -> str:
    """Returns the recorded path; or the job's own, if only that exists, as when the project moved or was uploaded."""
    return recorded if locate(recorded).exists() or not locate(named).exists() else named


def verify(folder: RunFolder) -> Iterator[Finding]:
    record = finished_record(folder)
    job = recorded_job(record, folder)
    for key, pin in job.data.pins.items():
        path = locate(pin.path)
        split, faults = key.split(".")[1], mismatches(path.parent, {path.name: str(pin.sha256)})
        yield Finding(f"{split} data", pin.path, faults)
        if record.prompting.images and not faults:
            yield Finding(f"{split} images", pin.path, _image_faults(pin))
    for section, source in job.sources.items():
        faults = _model_faults(source, section, record.pins.models[section].files)
        yield Finding("base model" if section == "model" else "teacher", source.name, faults)
    if record.pins.adapter and (path := locate(str(job.model.adapter))).exists():
        path = run.adapter if (run := run_named(path)).record.exists() else path
        if WEIGHTS in record.pins.adapter.files or path != run.adapter:  # else it was a checkpoint, since thinned out
            yield Finding("start", str(path), mismatches(path, record.pins.adapter.files))
    for metric, scorer in record.pins.scorers.items():
        path = locate(_current_path(scorer.file, metric.rpartition(":")[0]))
        yield Finding("scorer", str(path), mismatches(path.parent, {path.name: str(scorer.sha256)}))
    for key, named in job.method.functions.items():
        path = locate(named.rpartition(":")[0])
        yield Finding(key, str(path), mismatches(path.parent, {path.name: str(record.pins.functions[key].sha256)}))
    for name, recorded in record.outputs.items():
        path = folder.path / name
        # Loaders act on what they find: a stray adapter_config.json in model/ changes the model.
        strays = [f"{file} has been added" for file in sorted(files_in(path, "[!.]*")) if file not in recorded]
        yield Finding(name, str(path), mismatches(path, recorded) + strays)
    checkpoints = Checkpoints(folder, record.run_id)
    for step in checkpoints.steps():
        damage = checkpoints.damage(step)
        yield Finding("checkpoint", str(checkpoints.path(step)), [damage] if damage else [])


def _image_faults(pin: ManifestPin) -> list[str]:
    """Reads each image of a manifest once. Returns the first fault, and how many more there are."""
    rows = (
        parse_row(line, None, chunk.folder)
        for chunk in open_manifest("train", pin, None).chunks
        for line in chunk.lines()
    )
    images = {path: sha256 for row in rows for sha256, path in row.image_paths.items()}

    def fault_of(path: str) -> str | None:
        try:
            read_image(path, images[path])
        except RowError as error:
            return error.problem
        return None

    faults = list(filter(None, in_order(fault_of, images)))
    return faults if len(faults) < 2 else [faults[0], f"{counted(len(faults) - 1, 'other image')} can't be used either"]


def _model_faults(source: Source, section: str, files: dict[str, str]) -> list[str]:
    if isinstance(source, Model):  # a template is no part of the base, and the outputs hold the one that was used
        source = source.model_copy(update={"chat_template": None})
    if "://" in source.name:  # the files themselves, and not this machine's copy
        return mismatches(locate(source.name), files)
    try:
        base = find_model(source, section)
        fetch_weights(base)
    except InputError as error:
        return [str(error).rstrip(".")]
    return mismatches(base.folder, files)

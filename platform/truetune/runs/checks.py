"""Everything that can be refused before any weights load. `train` and `check` share it."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from truetune.data.index import Index, build_index, refuse_leaks, shared_prompts
from truetune.data.manifest import Manifest, open_manifest
from truetune.data.plan import Plan, training_plan, validation_plan
from truetune.errors import InputError, ManifestError, StorageError
from truetune.job.base_model import BaseModel, find_model, folder_pin, model_files
from truetune.job.schema import Job, Split
from truetune.runs.folder import RunFolder
from truetune.runs.outline import Outline
from truetune.runs.record import Record, began, earlier_record, identity, refuse_another_job
from truetune.storage.places import Place, place


@dataclass(frozen=True)
class Inputs:
    job: Job
    manifests: dict[Split, Manifest]
    base: BaseModel
    model_files: dict[str, str]  # empty for a hub model, whose weights are fetched last
    identity: dict[str, Any]
    folder: RunFolder

    def earlier(self) -> Record | None:
        """The record of an earlier run of this job in the folder. Another job's is refused.

        A run whose workers never loaded the model has nothing to lose, so a corrected job replaces it.
        """
        record = earlier_record(self.folder)
        if record and began(record):
            refuse_another_job(self.folder, record, self.identity)
        elif record and record["identity"] != self.identity:
            return None
        return record


@dataclass(frozen=True)
class Examined:
    """The data, once every row has passed."""

    indexes: dict[Split, Index]
    training: Plan
    validation: Plan
    warnings: list[str]

    @property
    def longest(self) -> int:
        return max(int(index.examples.lengths.max()) for index in self.indexes.values())

    @property
    def rejections(self) -> list[str]:
        return [line for index in self.indexes.values() for line in index.rejections]


def check_inputs(job: Job, job_path: Place) -> Inputs:
    """The quick checks: pins, the model's name and the output."""
    try:
        return _check_inputs(job, job_path)
    except StorageError as error:  # so early, it is the job or the environment that is wrong
        raise InputError(str(error)) from None


def _check_inputs(job: Job, job_path: Place) -> Inputs:
    manifests = {split: open_manifest(split, pin, job_path) for split, pin in job.data.pins.items()}
    folder = RunFolder(place(str(job.output)).absolute())
    _check_output(folder.path)
    # An unpinned model stays at the revision that the run started with, wherever the hub has moved.
    recorded = record["job"]["model"] if (record := earlier_record(folder)) else {}
    if job.model.revision is None and recorded.get("name") == job.model.name:
        job = job.with_values("model", revision=recorded["revision"])
    base = find_model(job.model)
    job = job.with_values("model", revision=base.revision)
    files = {} if base.revision else model_files(base)
    named = identity(job, base.revision or folder_pin(files))
    if record and began(record):  # a later release may choose another default
        job = job.with_values("train", packs_per_step=record["job"]["train"]["packs_per_step"])
    inputs = Inputs(job, manifests, base, files, named, folder)
    inputs.earlier()
    return inputs


def examine(inputs: Inputs, outline: Outline, tables: Mapping[Split, Iterable[pa.Table]]) -> Examined:
    """The checks across rows, and the plans. `tables` come from `tokenise`, in file order."""
    job = inputs.job
    indexes = {split: build_index(manifest, tables[split], job.data) for split, manifest in inputs.manifests.items()}
    train, val = indexes["train"], indexes.get("val")
    warnings = []
    if val:
        refuse_leaks(train, val)
        if shared := shared_prompts(train, val):
            warnings.append(
                f"{train.manifest.path} and {val.manifest.path} share {shared:,} of their prompts, "
                "so validation will flatter the model. Split the data by prompt."
            )
    for index in indexes.values():
        if index.rejections:
            warnings.append(
                f"{index.manifest.path}: {len(index.rejections):,} of {len(index.id_hashes):,} rows are over "
                f"data.max_seq_len ({job.data.max_seq_len}) and left out. A run lists them in rejections.jsonl."
            )
        warnings += _check_context(index, outline)
    training = training_plan(train.examples, job.train)
    if job.cluster.most_workers > training.packs_per_step:
        warnings.append(
            f"A step has {training.packs_per_step} packs, so some of the {job.cluster.most_workers} workers will "
            "idle. Raise train.packs_per_step, up to train.batch_size."
        )
    return Examined(indexes, training, validation_plan(val.examples if val else None, training), warnings)


def _check_output(path: Place) -> None:
    if not isinstance(path, Path):
        if not place(f"{path.root}?{path.options}").exists():
            raise InputError(f"output: there is no {path.root}. Make the bucket, or correct its name.")
        return
    existing = next(parent for parent in (path, *path.parents) if os.path.lexists(parent))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise InputError(f"output: {existing} is a file or is read-only. Set output to a folder that you can write.")


def _check_context(index: Index, outline: Outline) -> list[str]:
    place = int(index.examples.lengths.argmax())
    length = index.examples.lengths[place]
    if outline.context is None or length - 1 <= outline.context:  # the last token isn't fed in
        return []
    message = (
        f"{index.manifest.path} line {index.examples.rows[place] + 1}: the row is {length:,} tokens, but the "
        f"model was made for {outline.context:,}. Set data.max_seq_len to that, and data.overlength to exclude."
    )
    if outline.extrapolates:
        return [message]
    raise ManifestError(message)

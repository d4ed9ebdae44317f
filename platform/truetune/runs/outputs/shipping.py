"""The end of a run on its workers: exports what was trained, and makes sure that saving it keeps what it learnt."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import torch

from truetune.export.shipped import as_trained, note_quantisation, validate_as_shipped
from truetune.export.trained import export_trained, shipped_dtype
from truetune.job.model_files import ModelFiles
from truetune.job.schema import Job
from truetune.runs.checkpoints.best import load_checkpoint
from truetune.runs.checkpoints.store import Checkpoints
from truetune.runs.record import read_record, write_record
from truetune.runs.results.summary import Metrics
from truetune.runs.results.verdict import LARGE_LOSS, largest_loss
from truetune.train.loop import Validation
from truetune.train.state import TrainState
from truetune.train.trainer import Trainer


def ship(
    trainer: Trainer,
    base: ModelFiles,
    kept: TrainState,
    checkpoints: Checkpoints,
    validation: Validation,
    task_metrics: Callable[[], Metrics],
) -> Metrics:
    """Writes `adapter/` or `model/`, and returns the figures of the model as it is saved. Every worker calls it.

    If the base's 16 bits would lose much of the gain, the model is saved in fp32. The trainer can't train after it.
    """
    folder, model, leads = checkpoints.folder, trainer.model, trainer.group.leads
    output = folder.adapter if model.adapter else folder.model

    def export(base: ModelFiles) -> None:
        with output.new_folder() if leads else nullcontext() as draft:
            export_trained(model, base, draft)

    export(base)
    figures = validate_as_shipped(trainer, base, kept, validation, task_metrics)
    record = read_record(folder)
    if cause := _why_fp32(trainer, base, kept, figures, record.job):
        figures = as_trained(kept, model.sizes.is_quantised)
        if not model.adapter:  # the validation has rounded its weights
            load_checkpoint(trainer, checkpoints, kept.step)
            export(replace(base, dtype="fp32"))
    if leads:
        note_quantisation(model, figures, output)
        write_record(folder, record, saved_in_fp32=cause)
    return figures


def _why_fp32(trainer: Trainer, base: ModelFiles, kept: TrainState, figures: Metrics, job: Job) -> str | None:
    """Returns why the model must be saved in fp32 and not in the base's dtype, if it must. A job's own dtype stands."""
    dtype = shipped_dtype(base)
    if base.dtype or dtype == torch.float32:
        return None
    name = str(dtype).removeprefix("torch.")
    if not figures:  # for a 4-bit base, fp32 would be a great price for a doubt
        return None if trainer.model.sizes.is_quantised else f"what {name} would lose can't be measured for this model"
    validations = [point for point in kept.history if "val_loss" in point]
    before, after = (
        {key.removeprefix("val_"): value for key, value in point.items()} for point in (validations[0], validations[-1])
    )
    saved = {key.removeprefix("shipped_"): value for key, value in figures.items() if key.startswith("shipped_")}
    share, figure = largest_loss(before, after, saved, job)
    return f"rounding to {name} would shift its {figure} by {share:.0%} of the gain" if share > LARGE_LOSS else None

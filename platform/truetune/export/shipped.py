"""Validates the model as it is saved. Rounding to 16 bits can undo a good part of a short run."""

from collections.abc import Callable
from contextlib import suppress

import torch

from truetune.errors import BadNumbers
from truetune.export.merge.quantisation import (
    DENSE,
    DEQUANTISED,
    QUANTISATION,
    Quantisation,
    better_merge,
    merge_losses,
)
from truetune.export.trained import fp32_weights, shipped_dtype
from truetune.job.model_files import ModelFiles
from truetune.model.weights.loading import LoadedModel
from truetune.model.weights.quantised import quantised_layers
from truetune.model.weights.shipping import merge_and_round, merge_quantised
from truetune.storage.location import Location
from truetune.train.loop import Validation
from truetune.train.state import TrainState
from truetune.train.trainer import Trainer

FIGURES = ("loss", "perplexity", "accuracy", "reward_margin")  # each is reported if the objective has it


def validate_as_shipped(
    trainer: Trainer,
    base: ModelFiles,
    state: TrainState,
    steps: Validation,
    task_metrics: Callable[[], dict[str, float]] = dict,
) -> dict[str, float]:
    """Returns the validation figures of the model as it is saved, such as `shipped_loss`, or {} if there are none.

    It rounds the trainer's weights in place, so training can't go on afterwards. Under QLoRA the figures are the better
    merge's, and `dense_loss` and `dequantised_loss` are added. Nothing is sampled then, since that would rebuild every
    layer for each token.
    """
    model = trainer.model
    dtype = shipped_dtype(base)
    is_quantised = bool(quantised_layers(model.module))
    if dtype == torch.float32 and not is_quantised:
        return as_trained(state, is_quantised)
    if (is_quantised and trainer.objective.sampling) or not merge_and_round(model, dtype, fp32_weights(model, base)):
        return {}
    found = {}
    merges = [DENSE, DEQUANTISED] if is_quantised else [DENSE]
    for merge in merges:
        merge_quantised(model, dtype, merge == DENSE)
        with suppress(BadNumbers):  # the run is done, and its files are written
            means = trainer.evaluate(steps(), state.step).means
            found[merge] = means | {"loss": means[trainer.objective.validation_metric]}
    if not found:
        return {}
    losses = {f"{merge}_loss": means["loss"] for merge, means in found.items() if is_quantised}
    best = found[better_merge(merge_losses(losses)) if is_quantised else DENSE]
    figures = {name: best[name] for name in FIGURES if name in best} | ({} if is_quantised else task_metrics())
    return {f"shipped_{name}": value for name, value in figures.items()} | losses


def as_trained(state: TrainState, is_quantised: bool) -> dict[str, float]:
    """Returns the last validation's figures as `shipped_*`, for a model that is saved exactly as it was trained."""
    last = next(point for point in reversed(state.history) if "val_loss" in point)
    figures = {f"shipped_{name.removeprefix('val_')}": last[name] for name in last if name.startswith("val_")}
    return figures | ({f"{DEQUANTISED}_loss": last["val_loss"]} if is_quantised else {})


def note_quantisation(model: LoadedModel, figures: dict[str, float], adapter: Location) -> None:
    """Adds to a QLoRA adapter which base it is to be merged into. `figures` are `validate_as_shipped`'s."""
    if sources := [layer.source for layer in quantised_layers(model.module) if layer.source]:
        losses = merge_losses(figures)
        note = Quantisation(
            merge_into=better_merge(losses),
            val_loss=losses,
            tensors={source.name: source.transposed for source in sources},
        )
        (adapter / QUANTISATION).write_atomically(note.model_dump_json(indent=2).encode())

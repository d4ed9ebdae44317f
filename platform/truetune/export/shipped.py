"""Validates the model as it is saved. Rounding to 16 bits can undo a good part of a short run."""

import torch

from truetune.errors import BadNumbers
from truetune.export.trained import fp32_weights, shipped_dtype
from truetune.job.model_files import ModelFiles
from truetune.model.shipping import merge_and_round
from truetune.train.loop import Validation
from truetune.train.state import TrainState
from truetune.train.trainer import Trainer


def validate_as_shipped(trainer: Trainer, base: ModelFiles, state: TrainState, steps: Validation) -> dict[str, float]:
    """Returns the figures, as `shipped_loss` and so on, if they can be known. It spoils the trainer's weights."""
    names, dtype = ("loss", "perplexity", "accuracy"), shipped_dtype(base)
    if dtype == torch.float32:
        last = next(point for point in reversed(state.history) if "val_loss" in point)
        return {f"shipped_{name}": last[f"val_{name}"] for name in names}
    if not merge_and_round(trainer.model, dtype, fp32_weights(trainer.model, base)):
        return {}
    try:
        means = trainer.evaluate(steps(), state.step).means
    except BadNumbers:  # the run is done, and its files are written
        return {}
    means["loss"] = means[trainer.objective.validation_metric]
    return {f"shipped_{name}": means[name] for name in names}

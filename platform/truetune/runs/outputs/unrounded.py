"""A finished run's weights as they were trained, before `model/` rounded them. A GGUF file is made from these."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np

from truetune.errors import InputError, StorageError, first_line
from truetune.export.merge.adapters import read_adapter
from truetune.export.merge.changes import Recipe
from truetune.export.merge.merging import check_merge
from truetune.export.stored import Stored, as_matrix, tensors_of_model
from truetune.job.hashes import mismatches
from truetune.job.model_files import ModelFiles
from truetune.runs.checkpoints.store import Checkpoints
from truetune.runs.folder import RunFolder
from truetune.runs.record import finished_record
from truetune.runs.results.card import CARD
from truetune.runs.results.summary import read_summary
from truetune.runs.verification import recorded_base


@dataclass(frozen=True)
class Unrounded(Stored):
    """A saved model's tensor whose values are read from the run's adapter or checkpoint, before any rounding."""

    values: Callable[[slice], np.ndarray]

    def read(self, rows: slice = slice(None)) -> np.ndarray:
        count, _ = as_matrix(self.shape)
        first, last, _ = rows.indices(count)
        return self.values(slice(first, last))


def unrounded_tensors(
    folder: RunFolder, model: ModelFiles, copies: ExitStack, say: Callable[[str], None]
) -> dict[str, Stored]:
    """Returns the tensors of the run's saved `model`, to be read from its adapter or its checkpoint.

    If those are gone, it says so and returns the saved ones. `copies` keeps any download.
    """
    stored = tensors_of_model(model.folder)
    if all(tensor.dtype == "F32" for tensor in stored.values() if tensor.is_float):
        return stored
    try:
        readers = _merged(folder, copies) if finished_record(folder).job.lora else _checkpointed(folder, model, stored)
    except (InputError, StorageError) as error:
        say(
            f"The weights are taken as the run saved them, since its unrounded ones can't be had ({first_line(error)})."
        )
        return stored
    return stored | {
        name: Unrounded(**vars(replace(stored[name], dtype="F32")), values=values) for name, values in readers.items()
    }


def _merged(folder: RunFolder, copies: ExitStack) -> dict[str, Callable[[slice], np.ndarray]]:
    """Returns, for each tensor of a LoRA run's model, a function that merges some of its rows anew in fp32."""
    record = finished_record(folder)
    recorded = {name: sha256 for name, sha256 in record.outputs["adapter"].items() if name != CARD}
    if faults := mismatches(folder.adapter, recorded):
        raise InputError(f"in {folder.adapter}, {faults[0]}")
    adapter = read_adapter(str(folder.adapter), copies.enter_context(folder.adapter.local_copy()))
    recipes: dict[str, Recipe] = check_merge(recorded_base(record), [adapter], "F32").recipes
    return {name: recipe.values for name, recipe in recipes.items() if recipe.start.is_float}


def _checkpointed(
    folder: RunFolder, model: ModelFiles, stored: dict[str, Stored]
) -> dict[str, Callable[[slice], np.ndarray]]:
    """Returns, for each trained tensor, a function that reads some of its rows from the kept step's checkpoint."""
    from transformers import AutoConfig  # these import torch

    from truetune.model.weights.architecture import as_stored, loaded_as
    from truetune.model.weights.loading import load_meta_model
    from truetune.train.state import saved_weights

    checkpoints = Checkpoints(folder, finished_record(folder).run_id)
    step = read_summary(folder)["kept_step"]
    if damage := checkpoints.damage(step):
        raise InputError(f"in {checkpoints.path(step)}, {damage}")
    config = AutoConfig.from_pretrained(model.folder, trust_remote_code=model.trust_remote_code)
    module = load_meta_model(model, config, None).module
    weights = saved_weights(checkpoints.path(step))
    # A tied matrix is in the checkpoint under its first name.
    first_names = {weight: name for name, weight in module.named_parameters()}
    saved_as = {name: first_names[weight] for name, weight in module.named_parameters(remove_duplicate=False)}

    @functools.lru_cache(maxsize=1)  # one tensor's blocks come one after another
    def whole(name: str, parameter: str, is_converted: bool) -> np.ndarray:
        weight = weights[saved_as[parameter]]()
        weight = as_stored(module, {parameter: weight})[name] if is_converted else weight
        return weight.reshape(as_matrix(stored[name].shape)).numpy()

    def read(name: str, parameter: str, is_converted: bool, rows: slice) -> np.ndarray:
        return whole(name, parameter, is_converted)[rows].copy()

    return {
        name: functools.partial(read, name, parameter, is_converted)
        for name, (parameter, is_converted) in loaded_as(module, stored).items()
        if saved_as.get(parameter) in weights
    }

"""Checks a merge of adapters into a base, and works out all that `writing.py` is to write."""

import glob
import os
import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from truetune.errors import InputError, quote
from truetune.export.assets import ModelAssets
from truetune.export.floats import NAMES, STORED_AS
from truetune.export.merge.adapters import CONFIG, WEIGHTS, Adapter
from truetune.export.merge.assets import merged_assets, token_count
from truetune.export.merge.changes import Recipe
from truetune.export.merge.quantisation import DEQUANTISED, QUANTISATION, as_trained_against, quantisation_in
from truetune.export.merge.recipes import Recipes
from truetune.export.merge.tensors import outputs_of
from truetune.export.merge.weight_map import weight_map_of
from truetune.export.stored import Stored, tensors_of_model
from truetune.job.hashes import hash_files
from truetune.job.model_files import SMALL_FILES, ModelFiles
from truetune.job.model_head import IN_ADAPTER, LAYER
from truetune.storage.json_objects import read_object
from truetune.storage.tensor_files import TOKEN_HEAD, OutputTensor


@dataclass(frozen=True)
class Merge:
    """A merge that has passed every check."""

    base: ModelFiles
    adapters: Sequence[Adapter]
    recipes: dict[str, Recipe]
    outputs: list[OutputTensor]
    assets: ModelAssets
    tokenizer_from: Adapter | None
    changes: dict[str, Any]  # to the config
    warnings: list[str]
    base_files: list[str]
    started: float

    @property
    def size(self) -> int:
        return sum(output.size for output in self.outputs)

    @property
    def dtype(self) -> str:
        """The name of the dtype that most of the output's tensors have."""
        [(dtype, _)] = Counter(output.dtype for output in self.outputs if output.dtype in STORED_AS).most_common(1)
        return NAMES.get(dtype, dtype)

    def input_hashes(self) -> dict[str, Any]:
        adapters = [
            hash_files(adapter.folder, [CONFIG, WEIGHTS, QUANTISATION, IN_ADAPTER]) for adapter in self.adapters
        ]
        return {"base_model": hash_files(self.base.folder, [*SMALL_FILES, *self.base_files]), "adapters": adapters}


@dataclass(frozen=True)
class OtherBase:
    """An adapter was made for another base than the one that it is used with."""

    problem: str
    fix: str  # for a user of `truetune merge`


def check_merge(base: ModelFiles, adapters: Sequence[Adapter], dtype: str | None) -> Merge:
    """Returns the merge, or refuses it. `dtype` is safetensors' name of the output's; None keeps the base's."""
    named = base  # whose hashes are recorded, also if a dense copy is read
    started = time.monotonic()
    config = read_object(base.folder / "config.json")
    if config.get("quantization_config"):
        from truetune.model.weights.dequantised import dense  # it imports more than a merge needs

        base = dense(base)
        config = read_object(base.folder / "config.json")
    stored = tensors_of_model(base.folder)
    if any(tensor.dtype.startswith(("F8", "F6", "F4")) for tensor in stored.values()):
        raise InputError(
            f"{base.name}: is quantised, and its config doesn't say how. Merge into the unquantised model."
        )
    note = quantisation_in(adapters[0].folder) if adapters else None
    if note and note.merge_into == DEQUANTISED:
        stored = as_trained_against(stored, note, adapters[0].name)
    head, of_head = _head_of(adapters)
    weight_map = weight_map_of(base, config, stored | of_head, adapters)
    recipes = Recipes(weight_map, stored | of_head)
    for adapter in adapters:
        recipes.add(adapter)
    changes: dict[str, Any] = {"dtype": NAMES[dtype]} if dtype else {}
    changes |= {"tie_word_embeddings": False} if weight_map.tied and not recipes.tied else {}
    changes |= {"vocab_size": recipes.vocabulary} if recipes.vocabulary else {}
    assets, owner = merged_assets(base, adapters, changes | head)
    mismatches = [made_for_another(adapter, base) for adapter in adapters]
    warnings = [f"{other.problem}. {other.fix}" for other in mismatches if other] + recipes.warnings
    if recipes.vocabulary and not owner:
        warnings.append(
            f"The vocabulary is now {recipes.vocabulary:,} tokens, but no adapter brings a tokenizer, so the output "
            "has the base's. Save the tokenizer that you trained with over it."
        )
    rows = recipes.vocabulary or (config.get("text_config") or config).get("vocab_size")
    count = token_count(owner.folder) if owner else 0
    if owner and rows and count > max(rows, token_count(base.folder)):
        warnings.append(
            f"The tokenizer of {owner.name} has {count:,} tokens, but the model has embeddings for {rows:,}. "
            "If it was trained with more, save the adapter again with save_embedding_layers=True."
        )
    as_named = stored if named is base else tensors_of_model(named.folder)
    files = sorted({glob.escape(tensor.file.name) for tensor in as_named.values()})
    is_replaced = head and not config.get("tie_word_embeddings", weight_map.tied)
    tensors = {name: each for name, each in recipes.tensors.items() if not (is_replaced and TOKEN_HEAD.fullmatch(name))}
    outputs = list(outputs_of(tensors, dtype))
    return Merge(named, adapters, tensors, outputs, assets, owner, changes, warnings, files, started)


def _head_of(adapters: Sequence[Adapter]) -> tuple[dict[str, Any], dict[str, Stored]]:
    """Returns the config's entries and the tensors of the last adapter's head for labels or scores, if any has one."""
    if adapter := next((each for each in reversed(adapters) if (each.folder / IN_ADAPTER).is_file()), None):
        described = read_object(adapter.folder / IN_ADAPTER)
        if described.get("format_version") != 1 or not isinstance(described.get("config"), dict):
            raise adapter.error(f"its {IN_ADAPTER} can't be read. Restore it, or upgrade Truetune.")
        return described["config"], {name: x for name, x in adapter.copies.items() if name.startswith(f"{LAYER}.")}
    return {}, {}


def made_for_another(adapter: Adapter, base: ModelFiles) -> OtherBase | None:
    """Returns the mismatch if the adapter names another base, or another revision of it."""
    name, revision = adapter.settings.base_model_name_or_path, adapter.settings.revision
    if name and name.casefold() != base.name.casefold() and os.path.realpath(name) != str(base.folder.resolve()):
        problem = f"{adapter.name} was made for {quote(name, 300)}, not {base.name}"
        return OtherBase(problem, fix="Check that they are one model.")
    if revision and base.revision and re.fullmatch("[0-9a-f]{40}", revision) and revision != base.revision:
        problem = f"{adapter.name} was made for the revision {revision}, and not for {base.revision}"
        return OtherBase(problem, fix="Pass --revision.")
    return None

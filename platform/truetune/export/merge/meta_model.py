"""A model's anatomy from the model itself, built with no weights, and from transformers' rules for loading it."""

import math
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from truetune.errors import InputError, first_line
from truetune.export.merge.weight_map import Piece, WeightMap
from truetune.export.stored import Stored
from truetune.job.base_model import ModelFiles


def weight_map_from_meta_model(base: ModelFiles, stored: dict[str, Stored]) -> WeightMap:
    model = _meta_model(base)
    state, rules = model.state_dict(), get_model_conversion_mapping(model)
    renamings, converters = (
        [rule for rule in rules if isinstance(rule, kind)] for kind in (WeightRenaming, WeightConverter)
    )
    renamed, converted = dict[str, str](), dict[str, set[str]]()
    for name in stored:
        parameter, by_converter = rename_source_key(name, renamings, converters, model.base_model_prefix, state)  # type: ignore[arg-type]
        if by_converter:
            converted.setdefault(parameter, set()).add(name)
        else:
            renamed[parameter if parameter in state else name] = name

    def pieces(parameter: str) -> list[Piece]:
        if parameter in renamed or parameter not in state:
            return [Piece(renamed.get(parameter, parameter))]
        if parameter not in converted:  # a tied weight that the files leave out
            return [Piece(*revert_weight_conversion(model, {parameter: torch.empty(0)}))]
        return _cut_up(model, parameter, state[parameter].shape, stored)

    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    ends = [f"{names[module]}.weight" for module in (embedding, head) if module is not None]
    tied = head is not None and head.weight is embedding.weight
    there = renamed.keys() | converted.keys() | set(ends if tied else ())
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items() if name in there}
    transposed = {
        f"{name}.{own}"
        for module, name in names.items()
        for own, _ in module.named_parameters(recurse=False)
        if isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
    }
    # An adapter from an older transformers has the names of the files.
    shapes |= {name: tensor.shape for name, tensor in stored.items() if name not in state}
    bias = [f"{names[head]}.bias"] if getattr(head, "bias", None) is not None else []
    return WeightMap(shapes, pieces, transposed, ends + bias, tied)


def _meta_model(base: ModelFiles) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(base.folder, trust_remote_code=base.trust_remote_code)
        named = getattr(transformers, (config.architectures or [""])[0], None)
        with torch.device("meta"):
            if named and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                return named(config)
            return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=base.trust_remote_code)
    except Exception as error:  # transformers has no error of its own for a config that it can't use
        if "trust_remote_code" in str(error):
            raise InputError(f"{base.name}: runs code of its own. Read it, then pass --trust-remote-code.") from None
        raise InputError(
            f"{base.name}: transformers can't build it ({first_line(error)}). Check its config.json."
        ) from None


def _cut_up(model: Any, parameter: str, shape: torch.Size, stored: dict[str, Stored]) -> list[Piece]:
    """Such as experts, which the model keeps in one tensor. Saving each row's number shows where the row goes."""
    numbers = torch.arange(math.prod(shape[:-1])).view(*shape[:-1], 1)
    try:
        saved = revert_weight_conversion(model, {parameter: numbers})
    except (RuntimeError, ValueError):
        saved = {}
    pieces = [Piece(name, rows.flatten().numpy()) for name, rows in saved.items()]
    fits = all(name in stored and stored[name].shape == (*rows.shape[:-1], shape[-1]) for name, rows in saved.items())
    if not (fits and sum(rows.numel() for rows in saved.values()) == numbers.numel()):
        raise InputError(
            f"{parameter}: transformers rearranges it as it loads this model, which a merge by rows can't undo. "
            "Save the base with save_pretrained(save_original_format=False), and merge into that."
        )
    return pieces

"""Finds the parts of a transformers model: its class, its text model, its experts and its tensors in the files."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from truetune.errors import private_part
from truetune.job.model_head import CLASS_ENDING
from truetune.model.weights.token_rows import frozen_layer

# The name of the method that runs a sharded model without its head. FSDP2 is told to treat it as a forward pass.
BODY = "forward_body"
PROJECTOR = re.compile(r"(.*\.)?(multi_modal_projector|connector|merger|deepstack_merger_list\.\d+|embed_vision)")


def auto_class(config: Any) -> Any:
    """Returns the transformers auto class to load a model of this config with.

    That is AutoModelForImageTextToText if the checkpoint has other parts around its text model, such as a vision tower,
    AutoModelForSequenceClassification if it has a head for labels or scores, and otherwise AutoModelForCausalLM.
    """
    if (config.architectures or [""])[0].endswith(CLASS_ENDING):
        return transformers.AutoModelForSequenceClassification
    is_text_alone = (config.architectures or [""])[0].endswith("ForCausalLM") or hasattr(config, "auto_map")
    has_more = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder
    if has_more and not (is_text_alone and _is_causal(config)):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _is_causal(config: Any) -> bool:
    """Returns whether AutoModelForCausalLM can load this config, with transformers' code or the model's own."""
    own_code = getattr(config, "auto_map", {})
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in own_code


def text_body(model: Any) -> Any:
    """Returns the text model without its head: the module that turns tokens into the last hidden states."""
    if model.config.get_text_config() is model.config:
        return model.base_model
    decoder = model.get_decoder()
    return getattr(decoder, "model", decoder) if decoder.get_output_embeddings() else decoder


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yields a model's layers, which are taken to be the members of its outermost ModuleLists."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else layers_of(child)


def carried_weights(model: Any) -> set[nn.Parameter]:
    """Returns the weights outside the text model, such as a vision tower's. Only model.train_vision trains any."""
    if not isinstance(model, transformers.PreTrainedModel) or model.config.get_text_config() is model.config:
        return set()
    parts = filter(None, [text_body(model), model.get_input_embeddings(), model.get_output_embeddings()])
    return set(model.parameters()) - {weight for part in parts for weight in part.parameters()}


def projectors(model: Any) -> list[nn.Module]:
    """Returns the modules that turn a vision tower's states into features that the text model reads."""
    return [module for name, module in model.named_modules() if PROJECTOR.fullmatch(name)]


def vision_weights(model: Any, part: str) -> set[nn.Parameter]:
    """Returns the weights that model.train_vision names: none, those of the projector, or all."""
    if part == "projector":
        return {weight for module in projectors(model) for weight in module.parameters()}
    return carried_weights(model) if part == "all" else set()


def use_attention(model: Any, name: str, fast_tower: bool) -> None:
    """Gives the model the attention of this name. With `fast_tower`, its vision tower gets torch's own."""
    model.set_attn_implementation(name)
    if fast_tower:
        model.set_attn_implementation({"vision_config": "sdpa"})


def expert_stacks(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Yields the weights that hold one matrix for each of a layer's experts."""
    for prefix, module in model.named_modules():
        if "expert" in type(module).__name__.lower():
            yield from (each for each in module.named_parameters(prefix, recurse=False) if each[1].ndim == 3)


def is_plain_experts(module: nn.Module) -> bool:
    """Returns whether the module is experts of transformers' common kind, which their attributes describe fully."""
    is_described = all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "_apply_gate"))
    return is_described and hasattr(module, "down_proj") and not getattr(module, "has_post_expert_norm", False)


def loaded_as(model: Any, names: Iterable[str]) -> dict[str, tuple[str, bool]]:
    """Maps tensor names in the model's files to the parameters that transformers loads them into.

    Each value is the parameter's name, and whether loading rearranges the tensor, as when it stacks experts.
    """
    rules_of = private_part("transformers.conversion_mapping:get_model_conversion_mapping")
    rename = _loading_part("rename_source_key")
    renaming_class = _loading_part("WeightRenaming")
    converter_class = _loading_part("WeightConverter")
    state = model.state_dict()
    rules = rules_of(model)
    renamings = [rule for rule in rules if isinstance(rule, renaming_class)]
    converters = [rule for rule in rules if isinstance(rule, converter_class)]
    found = {name: rename(name, renamings, converters, model.base_model_prefix, state) for name in names}
    return {name: (parameter, bool(converter)) for name, (parameter, converter) in found.items()}


def as_stored(model: Any, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the parameters with the names and layout of the model's files, undoing what loading converted."""
    return _loading_part("revert_weight_conversion")(model, parameters)


def stored_rows(
    model: Any, parameter: str, shape: Sequence[int], stored: Mapping[str, Sequence[int]]
) -> dict[str, Tensor] | None:
    """Returns which of a parameter's rows each tensor in the files holds, or None if loading doesn't keep rows whole.

    Rows are as long as the last dimension. `stored` has the shape of each tensor in the files.
    """
    # Converting a tensor of row numbers to the files' format shows where each row goes.
    # It has two columns, since a conversion may squeeze a single one away.
    count = math.prod(shape[:-1])
    numbers = torch.arange(count, device="cpu").view(*shape[:-1], 1).expand(*shape[:-1], 2)
    try:
        saved = as_stored(model, {parameter: numbers})
    except (RuntimeError, ValueError):
        return None
    fits = all(stored.get(name) == (*rows.shape[:-1], shape[-1]) for name, rows in saved.items())
    found = {name: rows[..., 0].flatten() for name, rows in saved.items()}
    return found if fits and sum(map(len, found.values())) == count else None


def _loading_part(name: str) -> Any:
    return private_part(f"transformers.core_model_loading:{name}")


def head_width(model: Any) -> int:
    """Returns the width of the model's widest attention head.

    It is read from the layers, because a config gives no single width if the layers differ. If no layer states a width,
    it is the embedding's width divided by the number of heads.
    """
    widths = [part.head_dim for part in text_body(model).modules() if isinstance(getattr(part, "head_dim", ""), int)]
    heads = getattr(model.config.get_text_config(), "num_attention_heads", None) or 1
    return max(widths, default=frozen_layer(model.get_input_embeddings()).weight.shape[-1] // heads)

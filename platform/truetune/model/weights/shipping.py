"""Changes a trained model in memory so that it computes as the saved model will: LoRA merged, and weights rounded."""

from collections.abc import Callable, Container
from functools import cache, partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from truetune.distributed.shards import fill, local, whole
from truetune.kernels.rounding import DROPPED_BITS, round_stochastically
from truetune.model.weights import dora
from truetune.model.weights.loading import LoadedModel
from truetune.model.weights.quantised import QuantisedLinear, quantised_layers
from truetune.model.weights.quantised_experts import STACKS, QuantisedStack, quantised_stacks
from truetune.model.weights.token_rows import frozen_layer


@torch.no_grad()
def merge_and_round(model: LoadedModel, dtype: torch.dtype, kept: Container[str]) -> bool:
    """Merges LoRA into the base weights and rounds all weights to `dtype`, in place. Returns whether it did.

    If LoRA adapts an embedding or a head that are tied, merging would untie them, so it changes nothing and returns
    False. `kept` names the weights that aren't rounded. Quantised layers are left to `merge_quantised`.

    Every worker must call this, and the model can't be trained afterwards.
    """
    model.placement.release()
    layers: list[Any] = [layer for layer in model.module.modules() if isinstance(layer, LoraLayer)]
    ends = model.module.get_input_embeddings(), model.module.get_output_embeddings()
    if any(end in layers for end in ends) and ends[0].weight is ends[1].weight:
        return False
    merged = [layer for layer in layers if not _quantised_base(layer)]
    for layer in merged:
        _merge(layer, dtype)
    with_trained_rows = {frozen_layer(end).weight for end in ends if hasattr(end, "token_adapter")}
    for name, weight in model.placement.weights.items():
        if name.replace(".base_layer", "") in kept or ".lora_" in name:
            continue
        is_trained = weight.requires_grad or weight in with_trained_rows
        if weight.ndim == 1:  # rounding depends on an element's column, which a shard of a vector has lost
            fill(weight, rounded(whole(weight), dtype, is_trained))
        else:
            local(weight).copy_(rounded(local(weight), dtype, is_trained))
    for layer in merged:
        dora.reset_magnitudes(layer)
    return True


def merge_quantised(model: LoadedModel, dtype: torch.dtype, into_dense: bool) -> Callable[[], None]:
    """Makes each quantised layer compute with the weight that the saved model will have, merged and rounded.

    With `into_dense`, LoRA is merged into the original weight from the model's files, and otherwise into the
    dequantised 4-bit weight. A layer makes its weight when it is called, and keeps it. They wouldn't all fit in memory,
    so call the returned function to free them. The model can't be trained afterwards.
    """
    adapters = {_quantised_base(each): each for each in model.module.modules() if isinstance(each, LoraLayer)}

    @torch.no_grad()
    def weight(layer: QuantisedLinear | QuantisedStack) -> Tensor:
        assert layer.held
        device = layer.held.packed.device
        with torch.autocast(device.type, enabled=False):
            base = layer.read().to(device) if into_dense else layer.held.dense(torch.float32).view(layer.shape)
            values = _merged(adapters[layer], base) if layer in adapters else base
            if layer.sources[0].transposed:  # rounding depends on the columns as the file has them
                return rounded(values.T, dtype, layer in adapters).T.contiguous().to(layer.dtype)
            return rounded(values, dtype, layer in adapters).contiguous().to(layer.dtype)

    made = cache(weight)
    for layer in quantised_weights(model):
        layer.instead = partial(made, layer)
        if layer in adapters:
            adapters[layer].enable_adapters(False)
    return made.cache_clear


def quantised_weights(model: LoadedModel) -> list[QuantisedLinear | QuantisedStack]:
    """Returns all that the model holds in 4 bits."""
    return [*quantised_layers(model.module), *(stack for _, _, stack in quantised_stacks(model.module))]


def _quantised_base(layer: Any) -> QuantisedLinear | QuantisedStack | None:
    """Returns the weight that a LoRA layer adapts, if that is in 4 bits."""
    base = layer.get_base_layer()
    if isinstance(base, QuantisedLinear):
        return base
    return getattr(base, STACKS, {}).get(getattr(layer, "parameter_name", None))


def rounded(values: Tensor, dtype: torch.dtype, is_trained: bool = True) -> Tensor:
    """Casts the values to `dtype` as saving a merged model does.

    With `is_trained` the rounding is stochastic, and otherwise to the nearest. For fp16, values are first clamped to
    its range.
    """
    name = str(dtype).removeprefix("torch.")
    if dtype == torch.float16:
        limit = torch.finfo(torch.float16).max
        values = values.float().clamp(-limit, limit)
    if is_trained and name in DROPPED_BITS and values.ndim:
        columns = torch.arange(values.shape[-1], dtype=torch.int32, device=values.device)
        values = round_stochastically(values.float().view(torch.int32), columns, name).view(torch.float32)
    return values.to(dtype)


def _merge(layer: Any, dtype: torch.dtype) -> None:
    """Adds a LoRA layer's update to its base weight, rounded to `dtype`, and zeroes LoRA's matrices."""
    factors: list[nn.Module] = [layer.lora_A, layer.lora_B, layer.lora_embedding_A, layer.lora_embedding_B]
    slots = [
        (part, name, x)
        for each in factors
        for part in each.modules()
        for name, x in part.named_parameters(recurse=False)
    ]
    for part, name, weight in slots:  # PEFT can compute the update only from whole matrices, not from shards
        part.register_parameter(name, nn.Parameter(whole(weight)))
    base: Tensor = layer.get_param() if hasattr(layer, "get_param") else layer.get_base_layer().weight
    fill(base, rounded(_merged(layer, whole(base)), dtype))
    for part, name, weight in slots:
        part.register_parameter(name, weight)
        local(weight).zero_()


def _merged(layer: Any, base: Tensor) -> Tensor:
    """Returns `base` plus the LoRA layer's update, in fp32, rescaled to the trained magnitudes under DoRA."""
    merged = base.float() + layer.get_delta_weight("default")
    if (trained := dora.magnitudes(layer)) is not None:
        lengths = dora.lengths(layer, merged)
        merged *= whole(trained).view_as(lengths) / torch.where(lengths > 0, lengths, 1)
    return merged

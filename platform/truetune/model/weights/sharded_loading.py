"""Loads a model into FSDP2's shards, with no worker ever holding the whole."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Shard
from transformers import PreTrainedModel

from truetune.distributed.group import Group
from truetune.distributed.sharding import Sharded
from truetune.distributed.shards import local, rows_of
from truetune.errors import InputError
from truetune.job.model_files import ModelFiles
from truetune.model.device import Device
from truetune.model.weights.architecture import BODY, layers_of, text_body
from truetune.model.weights.dequantised import dense
from truetune.model.weights.dora import reset_magnitudes
from truetune.model.weights.loading import LoadedModel, choose_trained, load_weights
from truetune.model.weights.score_head import start_head
from truetune.model.weights.token_rows import make_room

if TYPE_CHECKING:
    from truetune.job.schema import Lora


def load_sharded(
    base: ModelFiles, device: Device, lora: "Lora | None" = None, seed: int = 0, frozen: bool = False, *, group: Group
) -> LoadedModel:
    """Loads a model sharded over `group`, so that this worker keeps only its own rows of each weight.

    The arguments and the initial weights are those of `load_model`. Every worker must call this.
    """
    if device.torch_device.type == "mps":
        raise InputError("cluster.shard: FSDP2 doesn't run on Apple's MPS. Set it to false.")
    model, rows = _load_own_rows(dense(base), device.dtype if lora or frozen else torch.float32, group)
    adapter = choose_trained(model, lora, base, seed, frozen)
    mesh = DeviceMesh.from_group(group.handle or dist.group.WORLD, device.torch_device.type)  # type: ignore[arg-type]

    # FSDP2 casts each shard before it is gathered, which halves what is sent.
    gathered_as = None if device.precision == "fp32" else device.dtype

    def shard(unit: nn.Module) -> None:
        """Moves this worker's `rows` into the unit's weights, and then shards the unit with FSDP2."""
        # FSDP2 takes whole tensors and keeps only this worker's rows, so the other rows can stay uninitialised.
        for weight in unit.parameters():
            if weight not in rows:
                continue
            weight.data = torch.empty(weight.shape, dtype=weight.dtype, device=device.torch_device)
            values = rows.pop(weight)
            if own := _own_rows(weight, group):
                weight.data[own.start : own.stop] = values
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(gathered_as, cast_forward_inputs=False))

    layers = list(layers_of(model))
    for layer in layers:
        shard(layer)
    shard(model)  # the embeddings, tied or not, the head and the last norm
    start_head(model, base)
    reset_magnitudes(model)  # PEFT computed DoRA's magnitudes from the placeholders
    setattr(model, BODY, text_body(model).__call__)
    register_fsdp_forward_method(model, BODY)
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")  # we never modify such views
    return LoadedModel(model, Sharded(model, layers, group), adapter)


def _load_own_rows(base: ModelFiles, dtype: torch.dtype, group: Group) -> tuple[PreTrainedModel, dict[Tensor, Tensor]]:
    """Returns the model with placeholder weights that take no memory, and a map from each to this worker's real rows.

    Before loading, the weights are replaced with empty DTensors. transformers then reads only this worker's shard of
    each, whatever names and layout the files have.
    """
    mesh = DeviceMesh.from_group(group.handle or dist.group.WORLD, "cpu")  # type: ignore[arg-type]

    def empty_shard(weight: Tensor) -> Tensor:
        shard = weight.new_empty((len(_own_rows(weight, group)), *weight.shape[1:]))
        return DTensor.from_local(shard, mesh, [Shard(0)], shape=weight.shape, stride=weight.stride())

    def once_built(model: PreTrainedModel) -> None:
        if scalars := [name for name, weight in model.named_parameters() if not weight.ndim]:
            raise InputError(
                f"cluster.shard: FSDP2 can't shard {scalars[0]}, which is a single number. Set it to false."
            )
        _replace_weights(model, empty_shard)
        hooks.callback(model.register_state_dict_post_hook(hide_unowned).remove)

    def hide_unowned(model: nn.Module, wanted: dict[str, Tensor], *_: object) -> None:
        """Keeps transformers from loading a stack of experts of which this worker owns none, which would fail."""
        for name, weight in model.named_parameters():
            if weight.ndim == 3 and not _own_rows(weight, group):
                weight._is_hf_initialized = True  # type: ignore[attr-defined]
                del wanted[name]

    with ExitStack() as hooks:
        model = load_weights(base, dtype, once_built)
    loaded = set(model.parameters())
    # This replaces the embedding and the head with whole matrices. They stay whole, since PEFT reads their rows.
    make_room(model, base.trained_tokens)

    def placeholder(weight: Tensor) -> Tensor:
        return torch.zeros((), dtype=weight.dtype).expand(weight.shape) if weight in loaded else weight

    replaced = _replace_weights(model, placeholder)
    return model, {new: local(old) for old, new in replaced.items() if old in loaded}


def _replace_weights(model: nn.Module, make: Callable[[Tensor], Tensor]) -> dict[Tensor, nn.Parameter]:
    """Replaces each weight with `make(weight)`, keeping tied weights tied. Returns a map from old weights to new."""
    replaced: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if weight not in replaced:
                replaced[weight] = nn.Parameter(make(weight), weight.requires_grad)
            setattr(module, name, replaced[weight])
    return replaced


def _own_rows(weight: Tensor, group: Group) -> range:
    return rows_of(len(weight), group.rank, group.size)

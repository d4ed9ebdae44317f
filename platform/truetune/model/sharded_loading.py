"""Loads a model into FSDP2's shards and saves it from them, with no worker ever holding the whole."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Shard
from transformers import AutoConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from truetune.data.randomness import key
from truetune.distributed.shards import local, rows_of, whole
from truetune.errors import InputError
from truetune.export.trained import base_dtype, save_trimmings
from truetune.job.base_model import ModelFiles
from truetune.job.schema import Lora
from truetune.model.device import Device
from truetune.model.forward import BODY
from truetune.model.loading import LoadedModel, load_meta_model, load_weights, with_lora


def load_sharded(base: ModelFiles, lora: Lora | None, seed: int, device: Device) -> LoadedModel:
    """As `load_network`, with the same start. Every worker calls it."""
    model, rows = _load_own_rows(base, device.dtype if lora else torch.float32)
    torch.manual_seed(key("start", seed))
    return _shard(with_lora(model, lora, base), rows, device)


def load_frozen_sharded(base: ModelFiles, device: Device) -> LoadedModel:
    """As `load_frozen`. Every worker calls it."""
    model, rows = _load_own_rows(base, device.dtype)
    return _shard(LoadedModel(model.requires_grad_(False).eval()), rows, device)


def _shard(loaded: LoadedModel, rows: dict[Tensor, Tensor], device: Device) -> LoadedModel:
    if device.torch_device.type == "mps":
        raise InputError("cluster.shard: FSDP2 doesn't run on Apple's MPS. Set it to false.")
    model, adapter = loaded.model, loaded.adapter
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.torch_device.type)  # type: ignore[arg-type]

    def shard(unit: nn.Module, gathered_as: torch.dtype | None) -> None:
        # FSDP2 takes whole tensors and keeps this worker's rows, so the others can be anything.
        for weight in filter(rows.__contains__, unit.parameters()):
            weight.data = torch.empty(weight.shape, dtype=weight.dtype, device=device.torch_device)
            values = rows.pop(weight)
            if own := _own_rows(weight):
                weight.data[own.start : own.stop] = values
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(gathered_as, cast_forward_inputs=False))

    layers = list(_layers(model))
    for layer in layers:
        # Cast after the gather, every layer's copy would be kept for the backward pass.
        shard(layer, None if device.precision == "fp32" else device.dtype)
    shard(model, None)  # the embeddings, tied or not, the head and the last norm
    setattr(model, BODY, model.base_model.__call__)
    register_fsdp_forward_method(model, BODY)
    return LoadedModel(model, adapter, (model, *layers), dict(model.named_parameters()))


def save_sharded(loaded: LoadedModel, base: ModelFiles, folder: Path | None) -> None:
    """As `save_model`, with a file for each layer. Every worker calls it, and one gives a folder."""
    model, dtype = loaded.model, base_dtype(base)
    tensors = {
        name: tensor for name, tensor in model.state_dict().items() if name in loaded.shards or _is_buffer(model, name)
    }
    prefixes = [f"{name}." for name, module in model.named_modules() if module in loaded.units[1:]]
    groups: dict[str, list[str]] = {}
    for name in tensors:
        groups.setdefault(next(filter(name.startswith, prefixes), name.rpartition(".")[0]), []).append(name)
    index: dict[str, Any] = {"metadata": {"total_size": 0}, "weight_map": {}}
    for number, names in enumerate(groups.values(), 1):
        gathered = {name: whole(tensors[name].to(dtype) if name in loaded.shards else tensors[name]) for name in names}
        if folder:
            file = f"model-{number:05d}-of-{len(groups):05d}.safetensors"
            stored = revert_weight_conversion(model, {name: tensor.cpu() for name, tensor in gathered.items()})
            save_file({name: t.contiguous() for name, t in stored.items()}, folder / file, {"format": "pt"})
            index["weight_map"] |= dict.fromkeys(stored, file)
            index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in stored.values())
    if folder:
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True))
        save_trimmings(model, base, folder)
        model.config.dtype, model.config.architectures = dtype, [type(model).__name__.removeprefix("FSDP")]
        model.config.save_pretrained(folder)


def _load_own_rows(base: ModelFiles, dtype: torch.dtype) -> tuple[PreTrainedModel, dict[Tensor, Tensor]]:
    """The model with weights that take no memory, and this worker's rows of each.

    Where transformers finds a sharded weight, it reads only that shard, whatever the names and the
    layout in the files.
    """
    config = AutoConfig.from_pretrained(base.folder, trust_remote_code=base.trust_remote_code)
    info = load_meta_model(base, config, None).model
    if scalars := [name for name, weight in info.named_parameters() if not weight.ndim]:
        raise InputError(f"cluster.shard: FSDP2 can't shard {scalars[0]}, which is a single number. Set it to false.")
    kind: Any = type(info)
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")  # type: ignore[arg-type]

    def empty_shard(weight: Tensor) -> Tensor:
        shard = weight.new_empty((len(_own_rows(weight)), *weight.shape[1:]))
        return DTensor.from_local(shard, mesh, [Shard(0)], shape=weight.shape, stride=weight.stride())

    def build(model: PreTrainedModel, *arguments: Any, **options: Any) -> None:
        model.__class__ = kind
        kind.__init__(model, *arguments, **options)
        _replace_weights(model, empty_shard)
        hooks.callback(model.register_state_dict_post_hook(hide_unowned).remove)

    def hide_unowned(model: nn.Module, wanted: dict[str, Tensor], *_: object) -> None:
        """With more workers than experts, some have none, and transformers fails to stack no tensors."""
        for name, weight in model.named_parameters():
            if weight.ndim == 3 and not _own_rows(weight):
                weight._is_hf_initialized = True  # type: ignore[attr-defined]
                del wanted[name]

    loader = type(kind.__name__, (kind,), {"__init__": build, "__module__": kind.__module__})
    with ExitStack() as hooks:
        model = load_weights(base, dtype, loader)
    replaced = _replace_weights(model, lambda weight: torch.zeros((), dtype=weight.dtype).expand(weight.shape))
    return model, {new: local(old) for old, new in replaced.items()}


def _replace_weights(model: nn.Module, make: Callable[[Tensor], Tensor]) -> dict[Tensor, nn.Parameter]:
    """Tied weights stay tied. Returns the new by the old."""
    replaced: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if weight not in replaced:
                replaced[weight] = nn.Parameter(make(weight), weight.requires_grad)
            setattr(module, name, replaced[weight])
    return replaced


def _own_rows(weight: Tensor) -> range:
    return rows_of(len(weight), dist.get_rank(), dist.get_world_size())


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else _layers(child)


def _is_buffer(model: nn.Module, name: str) -> bool:
    owner, _, attribute = name.rpartition(".")
    return not isinstance(getattr(model.get_submodule(owner), attribute), nn.Parameter)

"""Exports what a run trained, sharded or not: its adapter, or else the whole model."""

import copy
import functools
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from truetune.data.tokenize.loading import load_tokenizer, stop_ids
from truetune.distributed.shards import whole
from truetune.export import writer
from truetune.export.merge.weight_map import loaded_as
from truetune.export.stored import tensors_in
from truetune.job.model_files import WEIGHT_FILES, ModelFiles
from truetune.model.loading import LoadedModel

DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
DTYPES |= {"I64": torch.int64, "I32": torch.int32, "U8": torch.uint8, "BOOL": torch.bool}


def export_trained(model: LoadedModel, base: ModelFiles, folder: Path | None) -> None:
    """Writes the adapter, if there is one, or the model. Every worker calls it, and one gives a folder."""
    if folder or model.placement.is_sharded:  # whose other workers take part in each gather
        (_export_adapter if model.adapter else _export_model)(model, base, folder)


def _export_adapter(model: LoadedModel, base: ModelFiles, folder: Path | None) -> None:
    adapter: Any = model.adapter
    weights = {f"base_model.model.{name}": whole(weight) for name, weight in model.trained.items()}
    if folder:
        config = adapter.peft_config["default"]
        config.base_model_name_or_path, config.revision = base.name, base.revision
        config.target_modules = sorted(config.target_modules)
        adapter.save_pretrained(str(folder), save_embedding_layers=False, state_dict=weights)
        _assets(model.module, base).write(folder)  # so that a merge gets the job's chat template and stop tokens


def _export_model(model: LoadedModel, base: ModelFiles, folder: Path | None) -> None:
    """Writes the weights in the base's dtype, under the names of its files, with one layer gathered at a time."""
    weight_files = sorted(base.folder.glob(WEIGHT_FILES[0])) if base.has_weights else []
    stored = [tensor for file in weight_files for tensor in tensors_in(file).values()]
    dtype, kept = _base_dtype(base, [tensor.dtype for tensor in stored if tensor.is_float]), writer.kept_in_fp32(stored)
    names = {torch_dtype: name for name, torch_dtype in DTYPES.items()}
    layers, sources, outputs = _by_layer(model), {}, []
    for layer, tensors in layers.items():
        shapes = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in tensors.items()}
        for name, tensor in revert_weight_conversion(model.module, shapes).items():
            tensor = tensor.to(dtype) if tensor.is_floating_point() and name not in kept else tensor
            outputs.append(writer.OutputTensor(name, names[tensor.dtype], tuple(tensor.shape), tensor.nbytes))
            sources[name] = layer
    # What the class doesn't load, such as the layers for multi-token prediction, is copied as it is.
    parameters, state = loaded_as(model.module, [each.name for each in stored]), model.module.state_dict()
    copied = {x.name: x for x in stored if not {parameters[x.name][0], x.name} & (state.keys() | sources.keys())}
    outputs += [writer.OutputTensor(x.name, x.dtype, x.shape, x.size) for x in copied.values()]

    @functools.lru_cache(maxsize=1)
    def gathered(layer: str) -> dict[str, Tensor]:
        return revert_weight_conversion(model.module, {name: whole(each) for name, each in layers[layer].items()})

    def content(output: writer.OutputTensor) -> np.ndarray:
        if output.name in copied:
            return copied[output.name].raw(slice(None)).reshape(-1)
        tensor = gathered(sources[output.name])[output.name]
        return tensor.to("cpu", DTYPES[output.dtype]).contiguous().view(-1).view(torch.uint8).numpy()

    files = writer.split_into_files(outputs, writer.SHARD_BYTES)
    if not folder:
        for output in (output for some in files.values() for output in some if output.name in sources):
            gathered(sources[output.name])
        return
    _save_config(model.module, dtype, folder)
    assets = replace(_assets(model.module, base), files=writer.inherited_files(base, model.module.config.to_dict()))
    writer.write_model(folder, files, functools.partial(map, content), assets)


def _save_config(module: Any, dtype: torch.dtype, folder: Path) -> None:
    """Writes config.json, and any code of the model's own."""
    kind = next(each for each in type(module).__mro__ if not each.__name__.startswith("FSDP"))
    config = copy.deepcopy(module.config)
    config.architectures = [kind.__name__]
    for part in filter(None, [config, *(getattr(config, name, None) for name in config.sub_configs)]):
        part.dtype = dtype
    if module.is_remote_code():
        custom_object_save(object.__new__(kind), folder, config=config)
    config.save_pretrained(folder)


def _by_layer(model: LoadedModel) -> dict[str, dict[str, Tensor]]:
    """Returns the tensors to save, by their layers' names. Those of no layer are together, and tied ones come once."""
    layers: dict[str, dict[str, Tensor]] = {}
    for name, tensor in model.module.state_dict(keep_vars=True).items():
        if name in model.placement.weights or not isinstance(tensor, nn.Parameter):
            layer = re.match(r".*?\.\d+\.", name)
            layers.setdefault(layer[0] if layer else "", {})[name] = tensor
    return layers


def _base_dtype(base: ModelFiles, stored: list[str]) -> torch.dtype:
    """Returns the dtype that the base's config names, or else its files' first. A random start is fp32."""
    if not stored:
        return torch.float32
    return AutoConfig.from_pretrained(base.folder, trust_remote_code=base.trust_remote_code).dtype or DTYPES[stored[0]]


def _assets(module: nn.Module, base: ModelFiles) -> writer.ModelAssets:
    """Returns the tokenizer with the job's chat template, and a generation config that stops where training did."""
    tokenizer, generation = load_tokenizer(base), copy.copy(getattr(module, "generation_config", None))
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if generation is None:
        return writer.ModelAssets({}, {}, tokenizer)
    stops = generation.eos_token_id
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    if more := [end for end in stop_ids(tokenizer) if end not in stops]:
        generation.eos_token_id = [*stops, *more]
    # Once it is changed, its own `save_pretrained` refuses settings that many released models have.
    return writer.ModelAssets({}, {writer.GENERATION: generation.to_json_string(use_diff=True)}, tokenizer)

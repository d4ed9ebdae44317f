"""Exports what a run trained, sharded or not: its adapter, or else the whole model."""

import copy
import functools
import json
import re
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save_file
from torch import Tensor, nn
from transformers.dynamic_module_utils import custom_object_save

from truetune.distributed.shards import whole
from truetune.export import writer
from truetune.export.assets import CONFIG, ModelAssets, inherited
from truetune.export.floats import NAMES, SHORT_NAMES
from truetune.export.head_assets import as_adapters_file, head_changes
from truetune.export.merge import adapters
from truetune.export.stored import Stored, tensors_in
from truetune.export.trained_assets import trained_assets
from truetune.job.model_files import WEIGHT_FILES, ModelFiles
from truetune.model.weights.architecture import as_stored, loaded_as
from truetune.model.weights.dequantised import dense
from truetune.model.weights.loading import LoadedModel
from truetune.model.weights.lora import stored_name, vision_modules, whole_weights
from truetune.model.weights.shipping import rounded
from truetune.storage.tensor_files import TOKEN_HEAD, OutputTensor
from truetune.train import tensor_rows

DTYPES = tensor_rows.DTYPES | {"I64": torch.int64, "I32": torch.int32, "U8": torch.uint8, "BOOL": torch.bool}


def export_trained(model: LoadedModel, base: ModelFiles, folder: Path | None) -> None:
    """Writes the adapter, if there is one, or the model. Every worker calls it, and one gives a folder."""
    if not folder and not model.placement.is_sharded:  # a sharded model's other workers take part in each gather
        return
    if model.adapter:
        _export_adapter(model, base, folder)
    else:
        _export_model(model, base, folder)


def _export_adapter(model: LoadedModel, base: ModelFiles, folder: Path | None) -> None:
    adapter: Any = model.adapter
    weights = {f"base_model.model.{name}": whole(weight) for name, weight in model.trained.items()}
    saved = {stored_name(name): whole(weight) for name, weight in whole_weights(model.module).items()}
    if folder:
        config = adapter.peft_config["default"]
        config.base_model_name_or_path = base.name
        config.revision = base.revision
        config.target_modules = sorted(config.target_modules)
        adapter.save_pretrained(str(folder), save_embedding_layers=False, state_dict=weights)
        if changes := head_changes(model.module, base):
            config.task_type = "SEQ_CLS"
            as_adapters_file(changes).write(folder)
        if saved:
            _add_whole_modules(saved, vision_modules(model.module), copy.copy(config), folder)
        shutil.copymode(folder / adapters.CONFIG, folder / adapters.WEIGHTS)  # safetensors lets only the owner read it
        trained_assets(base).write(folder)  # so that a merge gets the job's chat template and stop tokens


def _add_whole_modules(saved: dict[str, Tensor], seeing: list[str], config: Any, folder: Path) -> None:
    """Adds weights that were trained in place to an adapter, as PEFT's `modules_to_save`.

    Each is listed under its own module, or under the one of `seeing` that it is inside.
    """
    modules = {name.removeprefix(stored_name("")).rpartition(".")[0] for name in saved}
    inside = tuple(f"{name}." for name in seeing)
    config.modules_to_save = sorted({*seeing, *(name for name in modules if not f"{name}.".startswith(inside))})
    config.save_pretrained(str(folder))
    tensors = load((folder / adapters.WEIGHTS).read_bytes()) | {
        name: each.cpu().clone() for name, each in saved.items()
    }
    save_file(tensors, folder / adapters.WEIGHTS, {"format": "pt"})


def _export_model(model: LoadedModel, base: ModelFiles, folder: Path | None) -> None:
    """Writes the base's tensors, under their names and in their dtypes, with one layer gathered at a time."""
    layers = _by_layer(model)
    stored = {name: each for name, each in _stored(base).items() if not (base.head and TOKEN_HEAD.fullmatch(name))}
    base = dense(base)
    outputs, sources = _plan(model, layers, stored, base.dtype and SHORT_NAMES[base.dtype])

    @functools.lru_cache(maxsize=1)
    def gathered(layer: str) -> dict[str, Tensor]:
        return as_stored(model.module, {name: whole(each) for name, each in layers[layer].items()})

    def content(output: OutputTensor) -> np.ndarray:
        if output.name not in sources:
            return stored[output.name].raw(slice(None)).reshape(-1)
        layer, name = sources[output.name]
        return (
            rounded(gathered(layer)[name].cpu(), DTYPES[output.dtype]).contiguous().view(-1).view(torch.uint8).numpy()
        )

    files = writer.split_into_files(outputs, writer.SHARD_BYTES)
    if not folder:
        for output in (output for some in files.values() for output in some if output.name in sources):
            gathered(sources[output.name][0])
        return
    assets = _configs(model.module, base, folder) | trained_assets(base)
    writer.write_model(folder, files, functools.partial(map, content), assets)


def _plan(
    model: LoadedModel, layers: dict[str, dict[str, Tensor]], stored: dict[str, Stored], dtype: str | None
) -> tuple[list[OutputTensor], dict[str, tuple[str, str]]]:
    """Returns the tensors to write, and the layer and name in the model of each one that the model holds.

    Any other tensor is copied from the base's files.
    """
    made: dict[str, tuple[str, Tensor]] = {}
    for layer, tensors in layers.items():
        shapes = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in tensors.items()}
        made |= {name: (layer, each) for name, each in as_stored(model.module, shapes).items()}
    # The files may call a tensor otherwise than transformers would, as without its prefix, or hold a tied one twice.
    state = model.module.state_dict(keep_vars=True)
    known_as = {name: name for name in stored if name in made}
    firsts = {tensor: name for tensors in layers.values() for name, tensor in tensors.items()}
    unloaded = []  # such as the layers for multi-token prediction, which are copied as they are
    for name, (parameter, is_converted) in loaded_as(model.module, stored.keys() - made.keys()).items():
        if parameter not in state:
            unloaded.append(stored[name])
        elif not is_converted:
            [known_as[name]] = as_stored(model.module, {firsts[state[parameter]]: torch.empty(0)})
    known_as |= {name: name for name in made.keys() - set(known_as.values())}
    kept = writer.kept_in_fp32(list(stored.values()))
    names = {kind: name for name, kind in DTYPES.items()}
    outputs = []
    for name, source in known_as.items():
        tensor = made[source][1]
        own = stored[name].dtype if name in stored else names[tensor.dtype]
        own = dtype if dtype and tensor.is_floating_point() and name not in kept else own
        outputs.append(OutputTensor(name, own, tuple(tensor.shape), tensor.to(DTYPES[own]).nbytes))
    outputs += [OutputTensor(each.name, each.dtype, each.shape, each.size) for each in unloaded]
    return outputs, {name: (made[source][0], source) for name, source in known_as.items()}


def _configs(module: Any, base: ModelFiles, folder: Path) -> ModelAssets:
    """Returns the base's configs with what has changed. A new shape, or code from elsewhere, is saved anew instead."""
    changes: dict[str, Any] = {"dtype": NAMES[SHORT_NAMES[base.dtype]]} if base.dtype else {}
    changes |= {"vocab_size": module.config.get_text_config().vocab_size} if base.new_tokens else {}
    assets = inherited(base, changes | head_changes(module, base))
    if base.has_weights and "--" not in str(assets.read(CONFIG).get("auto_map")):
        return assets
    kind = next(each for each in type(module).__mro__ if not each.__name__.startswith("FSDP"))
    config = copy.deepcopy(module.config)
    config.architectures = [kind.__name__]
    config.dtype = shipped_dtype(base)
    if module.is_remote_code():
        custom_object_save(object.__new__(kind), folder, config=config)
    return assets.with_json(CONFIG, json.loads(config.to_json_string()))


def shipped_dtype(base: ModelFiles) -> torch.dtype:
    """Returns the dtype of most of the saved model: the job's, or the base's. A random start is fp32."""
    sizes = Counter[str]()
    for tensor in _stored(base).values():
        sizes[tensor.dtype] += tensor.size
    return DTYPES[SHORT_NAMES[base.dtype] if base.dtype else max(sizes, key=sizes.__getitem__, default="F32")]


def fp32_weights(model: LoadedModel, base: ModelFiles) -> set[str]:
    """Returns the weights that stay fp32 in a 16-bit model."""
    kept = writer.kept_in_fp32(list(_stored(base).values()))
    return {parameter for parameter, _ in loaded_as(model.module, kept).values()} if kept else set()


def _stored(base: ModelFiles) -> dict[str, Stored]:
    files = sorted(dense(base).folder.glob(WEIGHT_FILES[0])) if base.has_weights else []
    return {name: tensor for file in files for name, tensor in tensors_in(file).items()}


def _by_layer(model: LoadedModel) -> dict[str, dict[str, Tensor]]:
    """Returns the tensors to save, by their layers' names. Those of no layer are together, and tied ones come once."""
    layers: dict[str, dict[str, Tensor]] = {}
    for name, tensor in model.module.state_dict(keep_vars=True).items():
        if name in model.placement.weights or not isinstance(tensor, nn.Parameter):
            layer = re.match(r".*?\.\d+\.", name)
            layers.setdefault(layer[0] if layer else "", {})[name] = tensor
    return layers

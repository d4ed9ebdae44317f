"""Maps a model's parameters, by the names that adapters use, to the tensors in its safetensors files.

Mostly the names are the same, and the files' headers are enough. Only where they may not be is the model built, on the
meta device. Importing torch and transformers takes longer than merging a small model, so only that path imports them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from truetune.errors import InputError, refusing_model
from truetune.export.merge.adapters import Adapter
from truetune.export.stored import Stored
from truetune.job.model_files import ModelFiles
from truetune.storage.tensor_files import Shape

# Their linear layers keep a weight as [in, out], which a square one doesn't show.
CONV1D_TYPES = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")


@dataclass(frozen=True)
class Piece:
    name: str  # of a tensor in the files
    rows: np.ndarray | None = None  # which of the parameter's rows it holds, if the files split the parameter


@dataclass(frozen=True)
class WeightMap:
    shapes: dict[str, Shape]  # in the order of the modules' own parameters
    pieces: Callable[[str], list[Piece]] = lambda parameter: [Piece(parameter)]  # the tensors that hold a parameter
    transposed: set[str] = field(default_factory=set)  # the parameters that are kept as [in, out]
    by_token: list[str] = field(default_factory=list)  # the embedding, the head, and the head's bias
    tied: bool = False  # whether the embedding and the head share a weight


def weight_map_of(
    base: ModelFiles, config: dict[str, Any], stored: dict[str, Stored], adapters: Sequence[Adapter]
) -> WeightMap:
    vocabulary = (config.get("text_config") or config).get("vocab_size")
    changed = {parameter for adapter in adapters for parameter in adapter.parameters}
    shapes = {name: tensor.shape for name, tensor in stored.items()}
    if (
        vocabulary
        and config.get("model_type") not in CONV1D_TYPES
        and "auto_map" not in config
        and not any(adapter.settings.target_parameters for adapter in adapters)
        and all(name in shapes and len(shapes[name]) < 3 and vocabulary not in shapes[name] for name in changed)
    ):
        return WeightMap(shapes)
    # An adapter for a model of several parts was made either on its own class, or on its text model alone.
    is_text_alone = not any(part in name for name in changed for part in ("language_model.", "text_model."))
    return _from_meta_model(_meta_model(base, is_text_alone), stored)


def _from_meta_model(model: Any, stored: dict[str, Stored]) -> WeightMap:
    """Returns the weight map that follows from transformers' rules for loading this model."""
    import torch
    from transformers.pytorch_utils import Conv1D

    from truetune.model.weights.architecture import as_stored, loaded_as

    state = model.state_dict()
    renamed: dict[str, str] = {}  # each parameter's name in the files
    converted: dict[str, set[str]] = {}  # the tensors from which transformers assembles a parameter
    for name, (parameter, by_converter) in loaded_as(model, stored).items():
        if by_converter:
            converted.setdefault(parameter, set()).add(name)
        else:
            renamed[parameter if parameter in state else name] = name

    def pieces(parameter: str) -> list[Piece]:
        if parameter in renamed or parameter not in state:
            return [Piece(renamed.get(parameter, parameter))]
        if parameter not in converted:  # a tied weight that the files leave out
            return list(map(Piece, as_stored(model, {parameter: torch.empty(0)})))
        return _split_pieces(model, parameter, state[parameter].shape, stored)

    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    by_token = [f"{names[module]}.weight" for module in (embedding, head) if module is not None]
    tied = head is not None and head.weight is embedding.weight
    present = renamed.keys() | converted.keys() | set(by_token if tied else ())
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items() if name in present}
    transposed = {
        f"{name}.{own}"
        for module, name in names.items()
        for own, _ in module.named_parameters(recurse=False)
        if isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
    }
    # An adapter from an older transformers has the names of the files.
    shapes |= {name: tensor.shape for name, tensor in stored.items() if name not in state}
    bias = [f"{names[head]}.bias"] if getattr(head, "bias", None) is not None else []
    return WeightMap(shapes, pieces, transposed, by_token + bias, tied)


def _meta_model(base: ModelFiles, is_text_alone: bool) -> Any:
    """Builds the base model on the meta device, with no weights."""
    import torch
    import transformers

    with refusing_model(f"{base.name}:", f"{base.name}: transformers can't build it", "Check its config.json."):
        config = transformers.AutoConfig.from_pretrained(base.folder, trust_remote_code=base.trust_remote_code)
        named = getattr(transformers, (config.architectures or [""])[0], None)
        with torch.device("meta"):
            is_causal = is_text_alone or config.get_text_config() is config
            if named and not (is_causal and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
                return named(config)
            return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=base.trust_remote_code)


def _split_pieces(model: Any, parameter: str, shape: Shape, stored: dict[str, Stored]) -> list[Piece]:
    """Returns the pieces of a parameter that the files split, such as experts that the model keeps in one tensor."""
    from truetune.model.weights.architecture import stored_rows

    pieces = stored_rows(model, parameter, shape, {name: tensor.shape for name, tensor in stored.items()})
    if pieces is None:
        raise InputError(
            f"{parameter}: transformers rearranges it as it loads this model, which a merge by rows can't undo. "
            "Save the base with save_pretrained(save_original_format=False), and merge into that."
        )
    return [Piece(name, rows.numpy()) for name, rows in pieces.items()]

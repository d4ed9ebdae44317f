"""Where a model's parameters, by the names that adapters use, lie in its files.

Mostly the names are the same, and the files say all. Only where they may not do we build the model, with no
weights: importing torch and transformers takes longer than merging a small one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from truetune.export.merge.adapters import Adapter
from truetune.export.stored import Shape, Stored
from truetune.job.base_model import ModelFiles

# Their linear layers keep a weight as [in, out], which a square one doesn't show.
CONV1D_TYPES = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")


@dataclass(frozen=True)
class Piece:
    name: str  # of a tensor in the files
    rows: np.ndarray | None = None  # which of the parameter's rows it holds, if the parameter is cut up


@dataclass(frozen=True)
class WeightMap:
    shapes: dict[str, Shape]  # in the order of the modules' own parameters
    pieces: Callable[[str], list[Piece]] = lambda parameter: [Piece(parameter)]
    transposed: set[str] = field(default_factory=set)
    by_token: list[str] = field(default_factory=list)  # the embedding, the head, and the head's bias
    tied: bool = False  # the first two of those


def weight_map_of(
    base: ModelFiles, config: dict[str, Any], stored: dict[str, Stored], adapters: Sequence[Adapter]
) -> WeightMap:
    vocabulary = (config.get("text_config") or config).get("vocab_size")
    changed = {parameter for adapter in adapters for parameter in adapter.parameters}
    if (
        vocabulary
        and config.get("model_type") not in CONV1D_TYPES
        and "auto_map" not in config
        and not any(adapter.settings.target_parameters for adapter in adapters)
        and all(name in stored and len(shape := stored[name].shape) < 3 and vocabulary not in shape for name in changed)
    ):
        return WeightMap({name: tensor.shape for name, tensor in stored.items()})
    from truetune.export.merge.meta_model import weight_map_from_meta_model

    return weight_map_from_meta_model(base, stored)

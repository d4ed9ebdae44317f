"""Runs the layers that carry a state from token to token, such as a hybrid's, inside a pack.

The rest of the model sees the examples end to end. Such a layer's mixer gets them as the rows of a batch instead,
padded at their ends. Each row starts from an empty state, and padding that comes after a token can't change it.
"""

from typing import Any

import torch
from torch import Tensor, nn

from truetune.kernels.packed_batch import PackedBatch


def mixers_in(layer: nn.Module) -> list[str]:
    """Returns the names of a layer's modules that mix tokens by a state. Every known kind has a convolution."""
    return [name for name, part in layer.named_children() if any(isinstance(x, nn.Conv1d) for x in part.modules())]


def run_mixer(mixer: nn.Module, batch: PackedBatch, /, hidden_states: Tensor, *more: Any, **options: Any) -> Tensor:
    """Runs a mixer on each example of hidden_states[1, T, D] by itself. Examples of like lengths share a call."""
    # The mask hides nothing, and the other three describe the pack. None has the rows' shape.
    options = {name: value for name, value in options.items() if name not in ("batch", "attention_kernel")}
    options |= dict.fromkeys(options.keys() & {"attention_mask", "position_ids", "cache_position"})
    rows = batch.as_rows
    outputs = []
    for indices in rows.groups:
        padded = hidden_states[0].index_select(0, indices.flatten()).unflatten(0, indices.shape)
        outputs.append(mixer(padded, *more, **options).flatten(0, 1))
    return torch.cat(outputs).index_select(0, rows.back)[None]

"""DoRA: LoRA whose merged weights are scaled, output by output, to trained lengths."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from truetune.distributed.shards import fill, whole
from truetune.kernels.table import Kernels


def magnitudes(layer: Any) -> Tensor | None:
    """Returns a LoRA layer's trained lengths, [O], if it has DoRA."""
    vectors = getattr(layer, "lora_magnitude_vector", None) or {}
    return vectors["default"].weight if "default" in vectors else None


def lengths(layer: Any, weight: Tensor) -> Tensor:
    """Returns the length of each output's weights, shaped to scale `weight`, which is laid out as the base's."""
    inputs = 0 if isinstance(layer.get_base_layer(), Conv1D) else 1
    return torch.linalg.vector_norm(weight, dim=inputs, keepdim=True, dtype=torch.float32)


@torch.no_grad()
def reset_magnitudes(module: nn.Module) -> None:
    """Sets the trained lengths to the base's own, at which they change nothing. Sharded workers all call it."""
    for layer in module.modules():
        if (trained := magnitudes(layer)) is not None:
            fill(trained, lengths(layer, whole(layer.get_base_layer().weight)).flatten())  # type: ignore[operator]


def ratios(trained: Tensor, weight: Tensor, a: Tensor, b: Tensor, scale: float, kernels: Kernels) -> Tensor:
    """Returns the trained lengths over those of the rows of `weight + scale * b @ a`, which is never made.

    As in DoRA's paper, no gradient goes through the divisor.
    """
    with torch.no_grad():
        mixed = kernels.lora_matmul(weight, a.T).mul_(2 * scale)
        kernels.lora_matmul(b, kernels.lora_matmul(a, a.T).mul_(scale**2), onto=mixed)
        squares = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).square_()
        squares += (mixed.float() * b).sum(1)
    return trained / torch.where(squares > 0, squares, 1).sqrt()

"""DoRA, a variant of LoRA that rescales each output's row of the merged weight to a trained length, its magnitude."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from truetune.distributed.shards import fill, whole
from truetune.kernels.table import Kernels


def magnitudes(layer: Any) -> Tensor | None:
    """Returns a LoRA layer's trained magnitudes, one for each output, or None if the layer doesn't use DoRA."""
    vectors = getattr(layer, "lora_magnitude_vector", None) or {}
    return vectors["default"].weight if "default" in vectors else None


def lengths(layer: Any, weight: Tensor) -> Tensor:
    """Returns the L2 norm of each output's weights in `weight`, shaped to broadcast against it.

    `weight` has the layout of the layer's base weight, which in a Conv1D is transposed.
    """
    inputs = 0 if isinstance(layer.get_base_layer(), Conv1D) else 1
    return torch.linalg.vector_norm(weight, dim=inputs, keepdim=True, dtype=torch.float32)


@torch.no_grad()
def reset_magnitudes(module: nn.Module) -> None:
    """Sets every DoRA magnitude in the module to its base weight's norm, so that the rescaling starts as a no-op.

    If the model is sharded, every worker must call this.
    """
    for layer in module.modules():
        if (trained := magnitudes(layer)) is not None:
            fill(trained, lengths(layer, whole(layer.get_base_layer().weight)).flatten())  # type: ignore[operator]


def ratios(trained: Tensor, weight: Tensor, a: Tensor, b: Tensor, scale: float, kernels: Kernels) -> Tensor:
    """Returns DoRA's factor for each output: its `trained` magnitude over the norm of its row of the merged weight.

    The merged weight, `weight + scale * b @ a`, is never built: the squared norms are expanded into low-rank products.
    As in DoRA's paper, no gradient flows through the norms.
    """
    with torch.no_grad():
        mixed = kernels.lora_matmul(weight, a.T).mul_(2 * scale)
        kernels.lora_matmul(b, kernels.lora_matmul(a, a.T).mul_(scale**2), onto=mixed)
        squares = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).square_()
        squares += (mixed.float() * b).sum(1)
    return trained / torch.where(squares > 0, squares, 1).sqrt()

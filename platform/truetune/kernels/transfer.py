"""Copies data between the host and a GPU with as little waiting as possible.

The host queues work ahead of the GPU. It has to wait for that queue whenever it reads a result, or copies from memory
that isn't pinned.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Returns the values as a tensor on the device, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def read_together(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns the tensors on the CPU. If all are on a GPU, they are joined as bytes and copied in one read."""
    if not (tensors and all(each.is_cuda for each in tensors)):
        return [each.cpu() for each in tensors]
    raw = [each.reshape(-1).view(torch.uint8) for each in tensors]
    parts = torch.cat(raw).cpu().split(list(map(len, raw)))
    return [part.clone().view(each.dtype).view(each.shape) for part, each in zip(parts, tensors, strict=True)]

"""Reads and writes tensors that FSDP2 has sharded by rows. Each function also accepts a tensor that isn't sharded."""

import math
import sys
from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    """Returns whether the tensor is a DTensor."""
    # This module is slow to import, and no DTensor can exist unless it is already loaded.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def rows_of(count: int, rank: int, workers: int) -> range:
    """Returns which of `count` rows a worker owns. As in `torch.chunk`, the last workers may have fewer, or none."""
    each = math.ceil(count / workers)
    return range(count)[rank * each : (rank + 1) * each]


def own_rows(tensor: Tensor) -> range:
    """Returns the range of the tensor's rows that this worker holds."""
    if not is_sharded(tensor):
        return range(len(tensor))
    mesh = tensor.device_mesh  # type: ignore[attr-defined]
    return rows_of(len(tensor), mesh.get_local_rank(), mesh.size())


def local(tensor: Any) -> Tensor:
    """Returns this worker's shard of the tensor. It shares memory with `tensor`, so writing to it changes `tensor`."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """Returns the whole tensor, detached. If it is sharded, this gathers it, and every worker must make the call."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


@torch.no_grad()
def fill(tensor: Tensor, values: Tensor) -> None:
    """Copies this worker's rows of `values`, which has the whole shape, into `tensor`."""
    rows = own_rows(tensor)
    local(tensor).copy_(values[rows.start : rows.stop])

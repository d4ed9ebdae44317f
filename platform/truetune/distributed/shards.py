"""Functions on a tensor that FSDP2 has cut into runs of rows, one for each worker. They take whole tensors too."""

import sys
from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded wherever there are shards
    return module is not None and isinstance(tensor, module.DTensor)


def rows_of(count: int, rank: int, workers: int) -> range:
    """Returns one worker's rows, as `torch.chunk` cuts them: the last workers may have fewer, or none."""
    each = -(-count // workers)
    return range(count)[rank * each : (rank + 1) * each]


def own_rows(tensor: Tensor) -> range:
    if not is_sharded(tensor):
        return range(len(tensor))
    mesh = tensor.device_mesh  # type: ignore[attr-defined]
    return rows_of(len(tensor), mesh.get_local_rank(), mesh.size())


def local(tensor: Any) -> Tensor:
    """Returns what this worker holds. Writing to it changes `tensor`."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """Gathers the whole tensor. Every worker has to call it."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


@torch.no_grad()
def fill(tensor: Tensor, values: Tensor) -> None:
    """Copies this worker's rows of `values`, which has the whole shape, into `tensor`."""
    rows = own_rows(tensor)
    local(tensor).copy_(values[rows.start : rows.stop])

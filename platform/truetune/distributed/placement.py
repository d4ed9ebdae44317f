"""How a model's weights are spread over the workers: replicated here, or sharded by the subclass in `sharding.py`."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn

from truetune.distributed.group import ALONE, Group
from truetune.distributed.reducer import Reducer
from truetune.distributed.replicated import ReplicatedReducer
from truetune.kernels.table import Kernels


class Placement:
    """A model's weights when they are replicated, so that every worker holds all of them."""

    is_sharded = False
    shard_group = ALONE  # the workers that hold one copy of the weights between them

    def __init__(self, module: nn.Module, group: Group = ALONE) -> None:
        self.group = group  # all the workers that train the model
        self.weights = dict(module.named_parameters())

    @property
    def trained(self) -> dict[str, nn.Parameter]:
        """The weights that require a gradient, by name."""
        return {name: weight for name, weight in self.weights.items() if weight.requires_grad}

    def release(self) -> None:
        """Frees the weights that a forward pass gathered, when no backward pass will follow. Only sharding has any."""

    def keep_gathered(self, dtype: torch.dtype, spare_bytes: float) -> None:
        """Lets as many sharded layers as fit in `spare_bytes` stay gathered from a forward pass to its backward pass.

        Every worker calls it. It changes no byte.
        """

    def gathered(self, dtype: torch.dtype, free_bytes: float) -> AbstractContextManager[None]:
        """Returns a context in which sharded weights, once gathered, stay so. Every worker must enter it.

        It changes nothing if on any worker they would take more than `free_bytes` in `dtype`.
        """
        return nullcontext()

    def reducer(self, kernels: Kernels, packs_per_step: int, exact: bool) -> Reducer:
        """Returns a new Reducer that sums the trained weights' gradients over `group`."""
        return ReplicatedReducer(dict(self.trained), kernels, packs_per_step, exact, self.group)

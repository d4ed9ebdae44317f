"""How a model's weights are spread over the workers. `sharding.py` has the other way."""

from torch import nn

from truetune.distributed.group import ALONE, Group
from truetune.distributed.reducer import Reducer
from truetune.distributed.replicated import ReplicatedReducer
from truetune.kernels.table import Kernels


class Placement:
    """Replicated weights: every worker holds all of them."""

    is_sharded = False
    shard_group = ALONE  # the workers that hold one copy of the weights between them

    def __init__(self, module: nn.Module, group: Group = ALONE) -> None:
        self.group = group  # all the workers that train the model
        self.weights = dict(module.named_parameters())

    @property
    def trained(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.weights.items() if weight.requires_grad}

    def release(self) -> None:
        """Frees whatever a forward pass gathered, if its backward pass won't come."""

    def reducer(self, kernels: Kernels, packs_per_step: int, exact: bool) -> Reducer:
        return ReplicatedReducer(dict(self.trained), kernels, packs_per_step, exact, self.group)

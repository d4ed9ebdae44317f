"""Weights that FSDP2 has sharded by rows, and the sum of their gradients.

FSDP2 gathers the weights and frees them. The gradients are taken from it, a layer at a time,
because its own reduction adds floats, in an order that depends on the number of workers.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from truetune.distributed.group import Group
from truetune.distributed.placement import Placement
from truetune.distributed.reducer import Reducer
from truetune.distributed.shards import is_sharded, local
from truetune.kernels.table import Kernels

BUCKET = {"cpu": 2**20, "cuda": 2**24}  # elements in one reduce-scatter


class Sharded(Placement):
    """Each worker holds its own rows of every weight. A unit, which is a layer or the root, is gathered at one go."""

    is_sharded = True

    def __init__(self, root: Any, layers: list[Any]) -> None:
        super().__init__(root)  # the shards, which leave the module while it computes
        self.root, self.layers, self.shard_group = root, layers, Group.world()

    def release(self) -> None:
        self.root.reset_iter_state()

    def reducer(self, kernels: Kernels, packs_per_step: int, exact: bool) -> Reducer:
        return ShardedReducer(self, kernels, packs_per_step, exact)


class ShardedReducer(Reducer):
    """Reduce-scatters each unit's gradient during the backward pass, so that a worker keeps only its own rows' sum.

    Workers gather each unit together, so all of them run the same number of micro-batches, if need be fillers.
    """

    def __init__(self, sharded: Sharded, kernels: Kernels, packs_per_step: int, exact: bool) -> None:
        self._sharded, self._gathered = sharded, _gathered_weights(sharded)
        # As in FSDP2, every worker has room for as many rows as the first.
        workers = sharded.shard_group.size
        whole = {name: weight for weights in self._gathered.values() for name, weight in weights.items()}
        sizes = {name: -(-len(weight) // workers) * weight.shape[1:].numel() for name, weight in whole.items()}
        weights = {name: local(weight) for name, weight in sharded.trained.items()}
        super().__init__(weights, sizes, kernels, packs_per_step, exact)
        unit_sizes = [sum(sizes[name] for name in names) for names in self._gathered.values()]
        self._unit_totals = dict(zip(self._gathered, self._total.split(unit_sizes), strict=True))
        self._current: nn.Module | None = None  # the unit that the backward pass is in
        self._is_filler = False
        sharded.root.set_requires_gradient_sync(False)
        for layer in sharded.layers:
            layer.register_forward_hook(self._watch_backward)

    def start_micro_batch(self) -> None:
        super().start_micro_batch()
        self._is_filler = False
        self._anyone_works(here=True)

    def add_gradient(self) -> None:
        self._enter(self._sharded.root)
        self._enter(None)
        if any(weight.grad is not None for weights in self._gathered.values() for weight in weights.values()):
            raise RuntimeError("A layer got a gradient after its turn in the backward pass")

    def run_fillers(self, run_filler: Callable[[], object]) -> None:
        self._is_filler = True
        while self._anyone_works(here=False):
            run_filler()
        self._sharded.release()

    def _anyone_works(self, here: bool) -> bool:
        """Returns whether some worker is starting a real micro-batch. All workers ask before each of theirs."""
        return self._group.any(here)

    def _watch_backward(self, layer: nn.Module, _inputs: object, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple | list) else output
        if hidden.requires_grad:
            hidden.register_hook(lambda _: self._enter(layer))

    def _enter(self, unit: nn.Module | None) -> None:
        """Reduces the unit that the backward pass leaves: autograd is done with it when it reaches the one before."""
        if self._current is not None:
            self._reduce_scatter(self._current)
        self._current = unit

    @torch.no_grad()
    def _reduce_scatter(self, unit: nn.Module) -> None:
        grads = {}
        for name, weight in self._gathered[unit].items():
            if weight.grad is not None and not self._is_filler:
                grads[name] = self._take(name, weight.grad)
            weight.grad = None
        total, workers = self._unit_totals[unit], self._group.size
        width = max(1, BUCKET[total.device.type] // workers)
        for start in range(0, len(total), width):
            part = total[start : start + width]
            bucket = torch.zeros(workers, len(part), device=part.device)  # a row for each worker
            for name, elements, columns in self._overlaps(unit, start, len(part)):
                if name in grads:
                    _copy_shares(grads[name], len(self._parts[name]), elements, bucket[:, columns])
            terms, summed = part.new_zeros(bucket.numel()), torch.empty_like(part)
            self._add(terms, bucket.view(-1))
            dist.reduce_scatter_single(summed, terms)
            part.add_(summed)

    def _overlaps(self, unit: nn.Module, start: int, length: int) -> Iterator[tuple[str, slice, slice]]:
        """Yields the weights in a stretch of a unit's total: where in a worker's share, and where in the stretch."""
        offset = -start
        for name in self._gathered[unit]:
            size = len(self._parts[name])
            first, last = max(offset, 0), min(offset + size, length)
            if first < last:
                yield name, slice(first - offset, last - offset), slice(first, last)
            offset += size


def _copy_shares(flat: Tensor, share: int, elements: slice, target: Tensor) -> None:
    """Cuts `flat` into shares of `share` elements, and copies the `elements` of each into its row of target[W, N]."""
    full = len(flat) // share
    target[:full] = flat[: full * share].view(full, share)[:, elements]
    rest = flat[full * share :][elements]
    if len(rest):
        target[full, : len(rest)] = rest


def _gathered_weights(sharded: Sharded) -> dict[nn.Module, dict[str, Tensor]]:
    """Returns the whole weights that each unit trains. FSDP2 keeps these objects, and frees only their memory."""
    prefixes = {module: name for name, module in sharded.root.named_modules()}
    gathered = {}
    for unit in (sharded.root, *sharded.layers):
        unit.unshard()
        weights = unit.named_parameters(prefixes[unit])
        gathered[unit] = {name: weight for name, weight in weights if weight.requires_grad and not is_sharded(weight)}
        unit.reshard()
    return gathered

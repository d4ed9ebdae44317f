"""Weights that FSDP2 has sharded by rows, and the sum of their gradients.

FSDP2 gathers the weights and frees them. The gradients are taken from it, a layer at a time,
because its own reduction adds floats, in an order that depends on the number of workers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from truetune import compat
from truetune.distributed.exchange import Exchange
from truetune.distributed.group import Group
from truetune.distributed.placement import Placement
from truetune.distributed.reducer import Reducer
from truetune.distributed.shards import is_sharded, local
from truetune.kernels.table import Kernels

BUCKET = {"cpu": 2**20, "cuda": 2**26}  # elements in one transfer


class Sharded(Placement):
    """Each worker holds its own rows of every weight. A unit, which is a layer or the root, is gathered at one go."""

    is_sharded = True

    def __init__(self, root: Any, layers: list[Any], group: Group) -> None:
        super().__init__(root, group)  # the shards, which leave the module while it computes
        self.root, self.layers, self.shard_group = root, layers, group

    def release(self) -> None:
        compat.reset_fsdp(self.root)

    def reducer(self, kernels: Kernels, packs_per_step: int, exact: bool) -> Reducer:
        return ShardedReducer(self, kernels, packs_per_step, exact)


class ShardedReducer(Reducer):
    """Sends each unit's gradient to its owners while the next is computed. A worker keeps only its own rows' sum.

    Workers gather each unit together, so all of them run the same number of micro-batches, if need be fillers.
    """

    def __init__(self, sharded: Sharded, kernels: Kernels, packs_per_step: int, exact: bool) -> None:
        self._sharded, self._gathered = sharded, _gathered_weights(sharded)
        # As in FSDP2, every worker has room for as many rows as the first.
        workers = sharded.shard_group.size
        whole = {name: weight for weights in self._gathered.values() for name, weight in weights.items()}
        sizes = {name: -(-len(weight) // workers) * weight.shape[1:].numel() for name, weight in whole.items()}
        weights = {name: local(weight) for name, weight in sharded.trained.items()}
        super().__init__(weights, sizes, kernels, packs_per_step, exact, sharded.group)
        self._exchange = Exchange(self._group, self._add)
        self._current: nn.Module | None = None  # the unit that the backward pass is in
        self._is_filler = False
        sharded.root.set_requires_gradient_sync(False)
        for layer in sharded.layers:
            layer.register_forward_hook(self._watch_backward)

    def start_step(self, loss_scale: float) -> None:
        super().start_step(loss_scale)
        self._current = None
        for weights in self._gathered.values():
            for weight in weights.values():  # a backward pass that raised, as a parity check's may, has left some
                weight.grad = None

    def start_micro_batch(self, is_last: bool = False) -> None:
        super().start_micro_batch()
        self._is_filler = False
        self._anyone_works(here=True)

    def add_gradient(self) -> None:
        self._enter(self._sharded.root)
        self._enter(None)
        self._exchange.finish()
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
        """Sends the unit that the backward pass leaves: autograd is done with it when it reaches the one before."""
        if self._current is not None and self._gathered[self._current]:
            self._send(self._current)
        self._current = unit

    @torch.no_grad()
    def _send(self, unit: nn.Module) -> None:
        weights, workers = self._gathered[unit], self._group.size
        if self._is_filler:
            for weight in weights.values():
                weight.grad = None
        grads, stretch = self._take(weights.items()), self._stretch(list(weights))
        width, dtype = max(1, BUCKET[self._total.device.type] // workers), next(iter(weights.values())).dtype
        self._exchange.advance()
        for start in range(stretch.start, stretch.stop, width):
            stop = min(start + width, stretch.stop)
            shares = self._total.new_zeros(workers, stop - start, dtype=dtype)  # a row for each worker
            for name, grad in grads.items():
                span = self._spans[name]
                first, last = max(span.start, start), min(span.stop, stop)
                if first < last:
                    elements = slice(first - span.start, last - span.start)
                    _copy_shares(grad, span.stop - span.start, elements, shares[:, first - start : last - start])
            self._exchange.start(shares, self._total[start:stop])
            if unit is self._sharded.root:  # it is large, and no computing is left to overlap with
                self._exchange.finish()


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

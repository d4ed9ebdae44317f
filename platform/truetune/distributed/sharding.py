"""The Placement and the Reducer for weights that FSDP2 has sharded by rows.

FSDP2 gathers the weights and frees them, but doesn't reduce the gradients: it would add floats, in an order that
depends on the number of workers. ShardedReducer takes the gradients from it instead, a layer at a time.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from truetune import compat
from truetune.distributed.exchange import Exchange
from truetune.distributed.group import Group
from truetune.distributed.link import others_share
from truetune.distributed.placement import Placement
from truetune.distributed.reducer import Reducer
from truetune.distributed.shards import is_sharded, local
from truetune.kernels.table import Kernels

BUCKET = {"cpu": 2**20, "cuda": 2**26}  # elements in one transfer of gradients that are copied together
LARGE = 2**20  # a gradient of this many elements is sent by itself, from where it is


class Sharded(Placement):
    """A model's weights when each worker holds only its own rows of each.

    FSDP2 gathers the weights one unit at a time. A unit is a layer, or the root module with all remaining weights.
    """

    is_sharded = True

    def __init__(self, root: Any, layers: list[Any], group: Group) -> None:
        # This keeps the shards in `weights`. While the module computes, FSDP2 swaps them for the gathered weights.
        super().__init__(root, group)
        self.root = root
        self.layers = layers
        self.shard_group = group
        self._freed = len(layers)  # how many layers are gathered a second time for their backward pass

    def release(self) -> None:
        compat.reset_fsdp(self.root)

    def keep_gathered(self, dtype: torch.dtype, spare_bytes: float) -> None:
        largest = max((sum(weight.numel() for weight in layer.parameters()) for layer in self.layers), default=1)
        too_many = len(self.layers) - max(0, int(spare_bytes // (largest * dtype.itemsize)))
        [self._freed] = self.group.combine([max(0, too_many)], "MAX")
        self._free_after_forward(self._freed)

    @contextmanager
    def gathered(self, dtype: torch.dtype, free_bytes: float) -> Iterator[None]:
        whole = sum(weight.numel() for weight in self.weights.values()) * dtype.itemsize
        if not self.group.any(whole > free_bytes):
            self._free_after_forward(0)
        try:
            yield
        finally:
            self._free_after_forward(self._freed)
            for layer in self.layers:
                layer.reshard()

    def _free_after_forward(self, count: int) -> None:
        """Has FSDP2 free the first `count` layers after their forward pass, and gather them again when needed."""
        for number, layer in enumerate(self.layers):
            layer.set_reshard_after_forward(number < count, recurse=False)

    def reducer(self, kernels: Kernels, packs_per_step: int, exact: bool) -> Reducer:
        return ShardedReducer(self, kernels, packs_per_step, exact)


class ShardedReducer(Reducer):
    """Sums sharded gradients, so that each worker keeps the sum for only its own rows.

    Each unit's gradient is sent to its owners while the backward pass computes the next unit's. Workers gather each
    unit together, so all must run the same number of micro-batches. A worker with too few runs dummy ones, called
    fillers, whose gradients are discarded.
    """

    def __init__(self, sharded: Sharded, kernels: Kernels, packs_per_step: int, exact: bool) -> None:
        self._sharded = sharded
        self._gathered = _gathered_weights(sharded)
        # As in FSDP2, every worker's share is padded to the number of rows that rank 0 has.
        workers = sharded.shard_group.size
        whole = {name: weight for weights in self._gathered.values() for name, weight in weights.items()}
        sizes = {name: math.ceil(len(weight) / workers) * weight.shape[1:].numel() for name, weight in whole.items()}
        weights = {name: local(weight) for name, weight in sharded.trained.items()}
        super().__init__(weights, sizes, kernels, packs_per_step, exact, sharded.group)
        self._exchange = Exchange(self._group, self._add)
        self._current: nn.Module | None = None  # the unit that the backward pass is in
        self._is_filler = False
        self._micro_batches = 0  # of the step, with fillers
        sharded.root.set_requires_gradient_sync(False)
        for layer in sharded.layers:
            layer.register_forward_hook(self._watch_backward)

    def start_step(self, loss_scale: float) -> None:
        super().start_step(loss_scale)
        self._current = None
        self._micro_batches = 0
        for weights in self._gathered.values():
            for weight in weights.values():  # a backward pass that raised, as in a parity check, may have left one
                weight.grad = None

    @property
    def sent(self) -> float:
        """In each micro-batch, the weights are gathered about twice, and the gradient is sent once."""
        trained = [weight for weights in self._gathered.values() for weight in weights.values()]
        numbers = 2 * sum(each.numel() for each in self._sharded.weights.values()) + sum(map(torch.numel, trained))
        return self._micro_batches * others_share(self._group) * numbers * trained[0].itemsize

    def start_micro_batch(self, is_one_pass: bool = False, is_last: bool = False) -> None:
        super().start_micro_batch()
        self._is_filler = False
        self._anyone_works(here=True)

    def add_gradient(self) -> None:
        self._micro_batches += 1
        self._enter(self._sharded.root)  # sends the first layer's gradient
        self._enter(None)  # sends the root's
        self._exchange.finish()
        if any(weight.grad is not None for weights in self._gathered.values() for weight in weights.values()):
            raise RuntimeError("A layer got a gradient after its turn in the backward pass")

    def run_fillers(self, run_filler: Callable[[], object]) -> None:
        self._is_filler = True
        while self._anyone_works(here=False):
            run_filler()
        self._sharded.release()

    def _anyone_works(self, here: bool) -> bool:
        """Returns whether any worker is starting a real micro-batch. `here` says whether this worker is.

        Every worker calls it before each micro-batch, real or filler.
        """
        return self._group.any(here)

    def _watch_backward(self, layer: nn.Module, _inputs: object, output: Any) -> None:
        """A forward hook that arranges for `_enter(layer)` to be called when the backward pass reaches the layer."""
        hidden = output[0] if isinstance(output, tuple | list) else output
        if hidden.requires_grad:
            hidden.register_hook(lambda _: self._enter(layer))

    def _enter(self, unit: nn.Module | None) -> None:
        """Notes that the backward pass has reached `unit`, and sends the gradient of the unit that it has just left."""
        if self._current is not None and self._gathered[self._current]:
            self._send(self._current)
        self._current = unit

    @torch.no_grad()
    def _send(self, unit: nn.Module) -> None:
        """Takes a unit's gradients, and starts to send each worker its rows of them."""
        weights = self._gathered[unit]
        workers = self._group.size
        if self._is_filler:
            for weight in weights.values():
                weight.grad = None
        grads = self._take(weights.items())
        self._exchange.advance()

        def goes_as_it_is(name: str) -> bool:
            return weights[name].numel() >= LARGE and len(weights[name]) % workers == 0

        for is_whole, names in groupby(weights, goes_as_it_is):
            if not is_whole:
                self._send_copies(unit, list(names), grads)
                continue
            for name in names:
                grad = grads.pop(name) if name in grads else weights[name].new_zeros(weights[name].numel())
                self._start(unit, grad.view(workers, -1), self._spans[name])

    def _start(self, unit: nn.Module, shares: Tensor, span: slice) -> None:
        """Starts the transfer of shares[workers, N], each row of which is for a `span` of its worker's sum."""
        self._exchange.start(shares, self._total[span])
        if unit is self._sharded.root:  # the root is large, and no computing is left to overlap with
            self._exchange.finish()

    def _send_copies(self, unit: nn.Module, names: list[str], grads: dict[str, Tensor]) -> None:
        """Sends the gradients of consecutive weights that are small, or that need padding, in buckets of their own."""
        workers = self._group.size
        stretch = self._stretch(names)
        width = max(1, BUCKET[self._total.device.type] // workers)  # elements for each worker in one transfer
        dtype = self._gathered[unit][names[0]].dtype
        for start in range(stretch.start, stretch.stop, width):
            stop = min(start + width, stretch.stop)
            shares = self._total.new_zeros(workers, stop - start, dtype=dtype)  # a row for each worker
            for name, grad in grads.items():
                span = self._spans[name]
                first, last = max(span.start, start), min(span.stop, stop)
                if first < last:
                    elements = slice(first - span.start, last - span.start)
                    _copy_shares(grad, span.stop - span.start, elements, shares[:, first - start : last - start])
            self._start(unit, shares, slice(start, stop))


def _copy_shares(flat: Tensor, share: int, elements: slice, target: Tensor) -> None:
    """Copies a slice of each worker's share of a flat gradient into that worker's row of target[workers, N].

    `flat` is cut into shares of `share` elements, of which the last may be short. `elements` is the slice to take from
    each share.
    """
    full = len(flat) // share
    target[:full] = flat[: full * share].view(full, share)[:, elements]
    rest = flat[full * share :][elements]
    if len(rest):
        target[full, : len(rest)] = rest


def _gathered_weights(sharded: Sharded) -> dict[nn.Module, dict[str, Tensor]]:
    """Returns each unit's trained weights in their gathered form, by name. These receive the gradients.

    The tensors stay valid between passes: FSDP2 frees only their memory, and keeps the objects.
    """
    prefixes = {module: name for name, module in sharded.root.named_modules()}
    gathered = {}
    for unit in (sharded.root, *sharded.layers):
        unit.unshard()
        weights = unit.named_parameters(prefixes[unit])
        gathered[unit] = {name: weight for name, weight in weights if weight.requires_grad and not is_sharded(weight)}
        unit.reshard()
    return gathered

"""A step's gradient under FSDP2, added up as integers, with each worker keeping only its own rows.

FSDP2 gathers the weights and frees them. The gradients are taken from it, a layer at a time,
because its own reduction adds floats, in an order that depends on the number of workers.
"""

import math
from collections.abc import Iterator
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from truetune.distributed.reducer import GRADIENT_UNIT, SLICE, sum_over_workers
from truetune.distributed.shards import is_sharded
from truetune.model.loading import LoadedModel

BUCKET = {"cpu": 2**20, "cuda": 2**24}  # elements in one reduce-scatter
LIMB = 2.0**30


class ShardedSum:
    """Each pass is a term. Every worker has to make the same calls, as `Lockstep` sees to."""

    def __init__(self, loaded: LoadedModel, weights: dict[str, Tensor], most_passes: int, exact: bool) -> None:
        """`weights` are this worker's rows."""
        self.limit = 2.0**62 * GRADIENT_UNIT / most_passes
        self.loss_scale = 1.0
        self._weights, self._exact, self._workers = weights, exact, dist.get_world_size()
        self._place = next(iter(weights.values())).device
        self._dtype = torch.int64 if exact else torch.float32
        self._root, *layers = loaded.units
        self._gathered = _gathered_weights(loaded)
        # As FSDP2 does, every worker gets room for as many rows as the first has.
        self._sizes = {name: -(-len(w) // self._workers) * w.shape[1:].numel() for name, w in loaded.trained.items()}
        self._totals, self._parts = {}, dict[str, Tensor]()
        for unit, gathered in self._gathered.items():
            sizes = [self._sizes[name] for name in gathered]
            self._totals[unit] = torch.zeros(sum(sizes), dtype=self._dtype, device=self._place)
            self._parts |= zip(gathered, self._totals[unit].split(sizes), strict=True)
        self._largest = torch.zeros((), device=self._place)
        self._used = set[str]()
        self._open: nn.Module | None = None  # the layer that the backward pass is in
        self.counts = True  # whether the pass under way is a real one
        self._root.set_requires_gradient_sync(False)
        for layer in layers:
            layer.register_forward_hook(self._watch)

    def end_pass(self) -> None:
        self._enter(self._root)
        self._enter(None)
        if any(weight.grad is not None for gathered in self._gathered.values() for weight in gathered.values()):
            raise RuntimeError("A layer got a gradient after its turn in the backward pass")

    def add_pack(self, loss_scale: float = 1.0) -> bool:
        """Its passes are in the sum already. False on NaN or overflow, and then the sum must be discarded."""
        largest = float(self._largest)
        self._largest.zero_()
        return largest < self.limit * loss_scale

    def finish(self) -> Tensor:
        """Leaves the sum in the `.grad` of this worker's rows, and returns the norm of the whole."""
        grads = []
        used = sum_over_workers([name in self._used for name in self._weights])
        for name, weight in compress(self._weights.items(), used):
            grad = self._parts[name][: weight.numel()].to(torch.float32, copy=True).view(weight.shape)
            weight.grad = grad.mul_(GRADIENT_UNIT) if self._exact else grad
            grads.append(grad.view(-1))
        self.discard()
        return _norm(grads, self._exact)

    def discard(self) -> None:
        self._used.clear()
        for total in self._totals.values():
            total.zero_()

    def _watch(self, layer: nn.Module, _inputs: object, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple | list) else output
        if hidden.requires_grad:
            hidden.register_hook(lambda _: self._enter(layer))

    def _enter(self, unit: nn.Module | None) -> None:
        """Autograd is done with a layer by the time it reaches the one before."""
        if self._open is not None:
            self._reduce(self._open)
        self._open = unit

    @torch.no_grad()
    def _reduce(self, unit: nn.Module) -> None:
        grads = {}
        for name, weight in self._gathered[unit].items():
            if self.counts and weight.grad is not None:
                grads[name] = weight.grad.reshape(-1)
                self._used.add(name)
                self._largest = torch.maximum(self._largest, torch.stack(weight.grad.aminmax()).abs().max())
            weight.grad = None
        total, width = self._totals[unit], max(1, BUCKET[self._place.type] // self._workers)
        scale = 1 / (self.loss_scale * (GRADIENT_UNIT if self._exact else 1))
        for start in range(0, len(total), width):
            part = total[start : start + width]
            bucket = torch.zeros(self._workers, len(part), device=self._place)
            for name, own, columns in self._overlaps(unit, start, len(part)):
                if name in grads:
                    _deal(grads[name], self._sizes[name], own, bucket[:, columns])
            terms = bucket.mul_(scale).round_().long() if self._exact else bucket.mul_(scale)
            summed = torch.empty_like(part)
            dist.reduce_scatter_single(summed, terms.view(-1))
            part.add_(summed)

    def _overlaps(self, unit: nn.Module, start: int, length: int) -> Iterator[tuple[str, slice, slice]]:
        """The weights in a stretch of a unit's total: where in a worker's share of each, and where in the stretch."""
        offset = -start
        for name in self._gathered[unit]:
            first, last = max(offset, 0), min(offset + self._sizes[name], length)
            if first < last:
                yield name, slice(first - offset, last - offset), slice(first, last)
            offset += self._sizes[name]


def _deal(flat: Tensor, share: int, own: slice, target: Tensor) -> None:
    """Copies the elements `own` of each worker's share of `flat` into its row of target[W, N]."""
    full = len(flat) // share
    target[:full] = flat[: full * share].view(full, share)[:, own]
    if len(rest := flat[full * share :][own]):
        target[full, : len(rest)] = rest


def _gathered_weights(loaded: LoadedModel) -> dict[nn.Module, dict[str, Tensor]]:
    """The whole weights that each unit trains. FSDP2 keeps these objects, and frees only their memory."""
    prefixes = {module: name for name, module in loaded.model.named_modules()}
    gathered = {}
    for unit in loaded.units:
        unit.unshard()
        weights = unit.named_parameters(prefixes[unit])
        gathered[unit] = {name: weight for name, weight in weights if weight.requires_grad and not is_sharded(weight)}
        unit.reshard()
    return gathered


def _norm(grads: list[Tensor], exact: bool) -> Tensor:
    """With `exact`, the same however the rows are dealt: each square is 60 bits of fixed point, in two limbs."""
    grads = [grad for grad in grads if len(grad)] or [grads[0].new_zeros(1)]
    if not exact:
        squares = torch.nn.utils.get_total_norm(grads).square()
        dist.all_reduce(squares)
        return squares.sqrt()
    largest = torch.nn.utils.get_total_norm(grads, math.inf)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    unit = 2.0 ** math.frexp(float(largest))[1]
    limbs = []
    for grad in grads:
        for values in grad.split(SLICE * 64 if grad.is_cuda else SLICE):
            squares = values.double().square_().mul_(LIMB / unit**2)
            limbs.append(torch.stack([squares.long().sum(), squares.frac_().mul_(LIMB).long().sum()]))
    total = sum(high * int(LIMB) + low for high, low in torch.stack(limbs).tolist())
    # Python's integers have no limit, and torch's do.
    digits = torch.tensor([total >> 80, (total >> 40) % 2**40, total % 2**40])
    dist.all_reduce(digits)
    total = sum(digit << shift for digit, shift in zip(digits.tolist(), (80, 40, 0), strict=True))
    return torch.tensor(math.sqrt(total) / LIMB * unit)

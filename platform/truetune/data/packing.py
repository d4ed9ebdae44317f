"""Balances a step's examples over packs, and packs over workers, by estimated cost."""

import bisect
import heapq
from collections.abc import Sequence

import numpy as np

from truetune.data.index import ExampleIndex
from truetune.data.prefixes import most_shared_with_previous, shared_with_previous

SWAPS = 16  # the most swaps that `balance` tries


def split_into_packs(batch: ExampleIndex, count: int) -> tuple[ExampleIndex, ...]:
    """Splits a batch into `count` packs of near-equal cost. Neighbours in a pack compute a shared prefix once."""
    if not batch:
        return ()
    by_prefix = batch.take(np.lexsort(batch.marks.T[::-1])) if batch.marks.size else batch
    shared = shared_with_previous(by_prefix.marks)
    if not shared.any():
        return tuple(batch.take(np.array(members)) for members in balance(_costs(batch, 0).tolist(), count))
    # Try two splits, and keep the one whose costliest pack is cheaper. The first ignores all prefixes but the one that
    # every example shares. The second keeps examples with the same prefix together.
    choices = [
        balance(_costs(by_prefix, shared[1:].min()).tolist(), count),
        _contiguous_bins(by_prefix, shared, count),
    ]
    packings = (tuple(by_prefix.take(np.array(members)) for members in bins) for bins in choices)
    return min(packings, key=lambda packs: max(map(cost, packs)))


def cost(pack: ExampleIndex) -> int:
    """Returns the estimated work of running a pack, in which a prefix that neighbours share is computed once."""
    return int(_costs(pack, shared_with_previous(pack.marks)).sum())


def computed_tokens(pack: ExampleIndex) -> int:
    """Estimates how many of a pack's tokens remain to be computed after sharing.

    It takes each shared prefix to be as long as its marks allow. Otherwise the end of a long prefix would count as
    every example's own tokens, and computing that prefix once more would look cheap beside them.
    """
    shared = most_shared_with_previous(pack.marks, prompts=pack.tokens - pack.supervised)
    return int(pack.tokens.sum() - shared.sum())


def balance(costs: Sequence[int], count: int) -> list[list[int]]:
    """Splits items into `count` bins of near-equal cost, and returns each bin's indices into `costs`.

    Each item, the costliest first, goes into the lightest bin. Then swaps even out the heaviest and the lightest bin.
    """
    bins: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for position in sorted(range(len(costs)), key=lambda position: -costs[position]):
        load, lightest = loads[0]
        heapq.heapreplace(loads, (load + costs[position], lightest))
        bins[lightest].append(position)
    for _ in range(SWAPS):
        bins.sort(key=lambda members: -sum(costs[position] for position in members))
        if not _swap(costs, bins[0], bins[-1]):
            break
    return [sorted(members) for members in bins]


def _swap(costs: Sequence[int], heavy: list[int], light: list[int]) -> bool:
    """Swaps the pair of items that best evens out two bins, in place. Returns False if no swap would help."""
    if not light:
        return False
    # Only each bin's last 64 items are tried, which bounds the work.
    heavy_costs = [costs[position] for position in heavy[-64:]]
    light_costs = [costs[position] for position in light[-64:]]
    gap = sum(costs[position] for position in heavy) - sum(costs[position] for position in light)
    after = np.abs(gap - 2 * np.subtract.outer(heavy_costs, light_costs))
    if after.min() >= gap:
        return False
    i, j = divmod(int(after.argmin()), len(light_costs))
    i, j = i - len(heavy_costs), j - len(light_costs)  # as indices from the bins' ends
    heavy[i], light[j] = light[j], heavy[i]
    return True


def _contiguous_bins(by_prefix: ExampleIndex, shared: np.ndarray, count: int) -> list[list[int]]:
    """Cuts the sorted examples into `count` consecutive runs, so that the costliest run is as cheap as possible.

    `shared` has the tokens that each example shares with the one before. They are free, except at the start of a run.
    """
    alone = _costs(by_prefix, 0).tolist()
    following = _costs(by_prefix, shared).tolist()

    def runs(bound: int) -> list[list[int]]:
        """Starts a new run whenever the cost would pass `bound`, or each example left is needed to fill a run."""
        found = [[0]]
        load = alone[0]
        for position in range(1, len(alone)):
            load += following[position]
            if load > bound or len(alone) - position <= count - len(found):
                found.append([])
                load = alone[position]
            found[-1].append(position)
        return found

    least_bound = bisect.bisect_left(range(sum(alone)), True, max(alone), key=lambda bound: len(runs(bound)) <= count)
    return runs(least_bound)


def _costs(examples: ExampleIndex, shared: np.ndarray | int) -> np.ndarray:
    """Estimates each example's work, given how many of its first tokens are `shared` and so already computed.

    The unit is a quarter of one token's pass through the layers. The three terms are the layers, the head and
    attention.
    """
    return 4 * (examples.tokens - shared) + examples.supervised + (examples.lengths**2 - shared**2) // 1024

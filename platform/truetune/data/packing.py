"""A step's examples into packs, and its packs to workers, so that the slowest ends as early as it can."""

import bisect
import heapq
from collections.abc import Sequence

import numpy as np

from truetune.data.index import ExampleIndex
from truetune.data.prefixes import shared_with_previous

SWAPS = 16  # the most that one deal tries


def split_into_packs(batch: ExampleIndex, count: int) -> tuple[ExampleIndex, ...]:
    """Examples that begin alike come side by side in a pack, where their prefix is computed once."""
    ranked = batch.take(np.lexsort(batch.marks.T[::-1])) if batch.marks.size else batch
    shared = shared_with_previous(ranked.marks)
    if not shared.any():
        return tuple(batch.take(np.array(hand)) for hand in balance(_costs(batch, 0).tolist(), count))
    # Either every pack pays for what all examples share, or the packs part them by their prefixes.
    choices = balance(_costs(ranked, shared[1:].min()).tolist(), count), _cut(ranked, shared, count)
    dealt = (tuple(ranked.take(np.array(hand)) for hand in hands) for hands in choices)
    return min(dealt, key=lambda packs: max(map(cost, packs)))


def cost(pack: ExampleIndex) -> int:
    return int(_costs(pack, shared_with_previous(pack.marks)).sum())


def balance(costs: Sequence[int], hands: int) -> list[list[int]]:
    """Splits places into hands of near-equal cost: the dearest first, each to the lightest hand, and then swaps."""
    dealt: list[list[int]] = [[] for _ in range(hands)]
    loads = [(0, hand) for hand in range(hands)]
    for position in sorted(range(len(costs)), key=lambda position: -costs[position]):
        load, hand = loads[0]
        heapq.heapreplace(loads, (load + costs[position], hand))
        dealt[hand].append(position)
    for _ in range(SWAPS):
        dealt.sort(key=lambda hand: -sum(costs[position] for position in hand))
        if not _swap(costs, dealt[0], dealt[-1]):
            break
    return [sorted(hand) for hand in dealt]


def _swap(costs: Sequence[int], heavy: list[int], light: list[int]) -> bool:
    """Exchanges the two places that bring the hands nearest to each other, if any do."""
    if not light:
        return False
    given, taken = ([costs[position] for position in hand[-64:]] for hand in (heavy, light))
    gap = sum(costs[position] for position in heavy) - sum(costs[position] for position in light)
    after = np.abs(gap - 2 * np.subtract.outer(given, taken))
    if after.min() >= gap:
        return False
    i, j = divmod(int(after.argmin()), len(taken))
    i, j = i - len(given), j - len(taken)
    heavy[i], light[j] = light[j], heavy[i]
    return True


def _cut(ranked: ExampleIndex, shared: np.ndarray, count: int) -> list[list[int]]:
    """Runs of neighbours, with the dearest as cheap as it can be. The first of each pays for its prefix."""
    alone, following = _costs(ranked, 0).tolist(), _costs(ranked, shared).tolist()

    def runs(bound: int) -> list[list[int]]:
        found, load = [[0]], alone[0]
        for position in range(1, len(alone)):
            load += following[position]
            if load > bound or len(alone) - position <= count - len(found):
                found.append([])
                load = alone[position]
            found[-1].append(position)
        return found

    return runs(bisect.bisect_left(range(sum(alone)), True, max(alone), key=lambda bound: len(runs(bound)) <= count))


def _costs(examples: ExampleIndex, shared: np.ndarray | int) -> np.ndarray:
    """Work in quarter tokens: the layers for each token that isn't shared, the head for supervised ones, attention."""
    return 4 * (examples.lengths - shared) + examples.supervised + (examples.lengths**2 - shared**2) // 1024

"""Sharded workers gather each layer together, so all must make the same number of passes."""

from collections.abc import Iterator, Sequence

import numpy as np

from truetune.data.packs import Example
from truetune.engine.forward import Path
from truetune.engine.model import Network
from truetune.engine.objective import Objective, Scores, cross_entropy
from truetune.engine.sharded_sum import ShardedSum
from truetune.engine.sums import sum_over_workers

FILLER = Example("", np.array([0, 0]), np.array([False, True]))


class Lockstep:
    """A path that tells the other workers of each pass."""

    def __init__(self, path: Path, network: Network, gradient: ShardedSum) -> None:
        self.name = path.name
        self._path, self._network, self._gradient = path, network, gradient

    def passes(self, examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
        return self._path.passes(examples)

    def run(self, examples: Sequence[Example], objective: Objective, loss_weight: float | None) -> Scores:
        parts = []
        for some in self.passes(examples):
            sum_over_workers([1])
            parts.append(self._pass(some, objective, loss_weight, counts=True))
        return Scores.join(parts)

    def keep_company(self, training: bool) -> None:
        """Ends this worker's part in a step: it makes passes that add nothing, until all have ended theirs."""
        while any(sum_over_workers([0])):
            self._pass([FILLER], cross_entropy, 0.0 if training else None, counts=False)
        self._network.reshard()

    def _pass(self, examples: Sequence[Example], objective: Objective, weight: float | None, counts: bool) -> Scores:
        self._gradient.counts = counts
        scores = self._path.run(examples, objective, weight)
        if weight is not None:
            self._gradient.end_pass()
        return scores

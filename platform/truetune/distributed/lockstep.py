"""Sharded workers gather each layer together, so all must make the same number of passes."""

from collections.abc import Iterator, Sequence

import numpy as np

from truetune.data.packs import Example
from truetune.distributed.reducer import sum_over_workers
from truetune.distributed.sharding import ShardedSum
from truetune.losses.objective import LossOutput, Objective, cross_entropy
from truetune.model.forward import Path
from truetune.model.loading import LoadedModel

FILLER = Example("", np.array([0, 0]), np.array([False, True]))


class Lockstep:
    """A path that tells the other workers of each pass."""

    def __init__(self, path: Path, loaded: LoadedModel, gradient: ShardedSum) -> None:
        self.name = path.name
        self._path, self._network, self._gradient = path, loaded, gradient

    def passes(self, examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
        return self._path.passes(examples)

    def run(self, examples: Sequence[Example], objective: Objective, loss_weight: float | None) -> LossOutput:
        parts = []
        for some in self.passes(examples):
            sum_over_workers([1])
            parts.append(self._pass(some, objective, loss_weight, counts=True))
        return LossOutput.join(parts)

    def keep_company(self, training: bool) -> None:
        """Ends this worker's part in a step: it makes passes that add nothing, until all have ended theirs."""
        while any(sum_over_workers([0])):
            self._pass([FILLER], cross_entropy, 0.0 if training else None, counts=False)
        self._network.reshard()

    def _pass(
        self, examples: Sequence[Example], objective: Objective, weight: float | None, counts: bool
    ) -> LossOutput:
        self._gradient.counts = counts
        scores = self._path.run(examples, objective, weight)
        if weight is not None:
            self._gradient.end_pass()
        return scores

"""Where the tokens of a pass's examples lie: end to end, with a prefix that neighbours share laid down once."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from truetune.data.packs import Example

# A pass may go over its limit by so many times a shared prefix, rather than compute that prefix again.
PREFIX_ALLOWANCE = 3


@dataclass(frozen=True)
class Span:
    """One example. Its last token is only ever a target, so it isn't fed in."""

    places: Tensor  # [L - 1], of its tokens among the pass's, on the CPU
    shared: int  # how many of them earlier examples laid down; the rest are its own, and lie side by side

    @property
    def own(self) -> int:
        return len(self.places) - self.shared


@dataclass(frozen=True)
class PackedBatch:
    spans: list[Span]
    inputs: Tensor  # [1, T]
    positions: Tensor  # [1, T]
    predicting: Tensor  # [S], the place that predicts each supervised token; a shared one may occur twice
    targets: Tensor  # [S]

    @staticmethod
    def of(examples: Sequence[Example], device: torch.device, least_shared: int | None = None) -> "PackedBatch":
        spans, inputs, positions, predicting = [], [], [], []
        places, total = np.arange(0), 0
        for example, shared in zip(examples, _shared(examples, least_shared), strict=True):
            own = example.tokens[shared:-1]
            places = np.concatenate([places[:shared], total + np.arange(len(own))])
            spans.append(Span(torch.from_numpy(places), shared))
            inputs.append(own)
            positions.append(shared + np.arange(len(own)))
            predicting.append(places[example.supervised[1:]])
            total += len(own)

        def tensor(parts: list[np.ndarray]) -> Tensor:
            return torch.tensor(np.concatenate(parts), dtype=torch.int64, device=device)

        targets = tensor([example.targets for example in examples])
        return PackedBatch(spans, tensor(inputs)[None], tensor(positions)[None], tensor(predicting), targets)

    @functools.cached_property
    def own(self) -> list[int]:
        return [span.own for span in self.spans]

    @functools.cached_property
    def lengths(self) -> list[int]:
        return [len(span.places) for span in self.spans]

    @functools.cached_property
    def seen(self) -> Tensor | None:
        """Every example's places, end to end, on the device. None if nothing is shared, and they are 0 to T."""
        if self.own == self.lengths:
            return None
        return torch.cat([span.places for span in self.spans]).to(self.inputs.device)

    @functools.cached_property
    def starts(self) -> Tensor:
        """[2, N + 1], on the device: where each example starts among the pass's tokens, and among `seen`."""
        sums = [[0, *itertools.accumulate(counts)] for counts in (self.own, self.lengths)]
        return torch.tensor(sums, dtype=torch.int32, device=self.inputs.device)


def passes(examples: Sequence[Example], limit: int, least_shared: int | None) -> Iterator[Sequence[Example]]:
    """Runs of examples within `limit` tokens and the prefix allowance. A longer example goes alone."""
    start = tokens = 0
    for place, shared in enumerate(_shared(examples, least_shared)):
        length = len(examples[place].tokens)
        if tokens and tokens + length - shared > limit + PREFIX_ALLOWANCE * shared:
            yield examples[start:place]
            start, tokens, shared = place, 0, 0
        tokens += length - shared
    yield examples[start:]


def _shared(examples: Sequence[Example], least: int | None) -> Iterator[int]:
    """How many tokens each takes from the one before it. It keeps at least one of its own."""
    yield 0
    for before, example in itertools.pairwise(examples):
        most = min(len(before.tokens) - 1, len(example.tokens) - 2)
        common = int(np.append(before.tokens[:most] != example.tokens[:most], True).argmax())
        yield common if least is not None and common >= least else 0

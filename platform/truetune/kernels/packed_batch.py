"""A micro-batch as the model and its attention take it: examples end to end, with a shared prefix only once."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from truetune.data.examples import Example
from truetune.kernels.transfer import to_device


@dataclass(frozen=True)
class Span:
    """Where one example's tokens lie in the batch. Its last token is only ever a target, so it isn't fed in."""

    indices: Tensor  # [L - 1], into the batch's T tokens, on the CPU
    shared: int  # so many of them are earlier examples' too; the rest are its own, and lie side by side


@dataclass(frozen=True)
class PackedBatch:
    spans: list[Span]
    inputs: Tensor  # [1, T]
    positions: Tensor  # [1, T], each token's within its example
    predicting: Tensor  # [S], the token whose output predicts each target; a shared one may occur twice
    predicting_once: Tensor  # the same tokens, sorted and without repeats
    targets: Tensor  # [S], the supervised tokens

    @staticmethod
    def of(examples: Sequence[Example], device: torch.device, least_shared: int | None = None) -> "PackedBatch":
        """Packs the examples. Neighbours share a prefix of `least_shared` tokens or more; with None, none."""
        spans, inputs, positions, predicting = [], [], [], []
        indices, total = np.arange(0), 0
        for example, shared in zip(examples, shared_prefixes(examples, least_shared), strict=True):
            own = example.tokens[shared:-1]
            indices = np.concatenate([indices[:shared], total + np.arange(len(own))])
            spans.append(Span(torch.from_numpy(indices), shared))
            inputs.append(own)
            positions.append(shared + np.arange(len(own)))
            predicting.append(indices[example.supervised[1:]])
            total += len(own)

        def tensor(parts: list[np.ndarray]) -> Tensor:
            return to_device(np.concatenate(parts, dtype=np.int64), device)

        once, targets = [np.unique(np.concatenate(predicting))], [example.targets for example in examples]
        return PackedBatch(
            spans, tensor(inputs)[None], tensor(positions)[None], *map(tensor, (predicting, once, targets))
        )

    @functools.cached_property
    def query_lengths(self) -> list[int]:
        return [len(span.indices) - span.shared for span in self.spans]

    @functools.cached_property
    def key_lengths(self) -> list[int]:
        return [len(span.indices) for span in self.spans]

    @functools.cached_property
    def starts(self) -> list[Tensor]:
        """Two of [N + 1], on the device: where each example's queries start, and where its `unshared` keys do."""
        sums = (np.cumsum([0, *counts], dtype=np.int32) for counts in (self.query_lengths, self.key_lengths))
        return [to_device(each, self.inputs.device) for each in sums]

    def unshared(self, states: Tensor, dim: int) -> Tensor:
        """Returns keys or values, whose tokens lie along `dim`, with a shared prefix copied for each example."""
        return states if self.query_lengths == self.key_lengths else states.index_select(dim, self._key_indices)

    def by_example(self, layers: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
        """Cuts each layer's values[T, N] into its examples', a shared prefix and all."""
        return list(zip(*(self.unshared(each, 0).split(self.key_lengths) for each in layers), strict=True))

    @functools.cached_property
    def _key_indices(self) -> Tensor:
        return to_device(torch.cat([span.indices for span in self.spans]).numpy(), self.inputs.device)


def shared_prefixes(examples: Sequence[Example], least: int | None) -> Iterator[int]:
    """Yields how many tokens each example takes from the one before it. Each keeps at least one of its own.

    Answers to one prompt, such as a chosen and a rejected one, share it however short it is.
    """
    yield 0
    for before, example in itertools.pairwise(examples):
        most = min(len(before.tokens) - 1, len(example.tokens) - 2)
        differs = np.append(before.tokens[:most] != example.tokens[:most], True)
        common = int(differs.argmax())
        yield common if least is not None and (common >= least or example.shares_prompt) else 0

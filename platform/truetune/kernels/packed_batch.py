"""A micro-batch laid out for the model: its examples end to end with no padding, and each shared prefix only once."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truetune.data.examples import Example, with_image_ids
from truetune.kernels.transfer import to_device

MOST_PADDED = 1.2  # a group of padded rows has at most this many times its examples' tokens


@dataclass(frozen=True)
class Span:
    """Where one example's tokens lie in a PackedBatch.

    Of an example's L tokens the last is only ever a target, so only L - 1 are in the batch.
    """

    indices: Tensor  # [L - 1], into the batch's T tokens, on the CPU
    shared: int  # how many leading tokens are an earlier example's too; the rest are its own, and contiguous


@dataclass(frozen=True)
class ExampleRun:
    """Consecutive examples of a PackedBatch, as one call of the flash kernel takes them."""

    queries: int
    keys: int  # with a shared prefix counted for each example
    longest_query: int
    longest_key: int
    query_starts: Tensor  # the running totals of the examples' lengths, from 0, in int32 on the device
    key_starts: Tensor

    @staticmethod
    def of(query_lengths: list[int], key_lengths: list[int], device: torch.device) -> "ExampleRun":
        starts = (to_device(np.cumsum([0, *each], dtype=np.int32), device) for each in (query_lengths, key_lengths))
        return ExampleRun(sum(query_lengths), sum(key_lengths), max(query_lengths), max(key_lengths), *starts)


@dataclass(frozen=True)
class PaddedRows:
    """A PackedBatch's examples as the rows of a few matrices. A row is padded with its last token."""

    groups: list[Tensor]  # each [B, L], indices into the batch's T tokens
    back: Tensor  # [T], where each token is when the groups are flattened and joined


@dataclass(frozen=True)
class PackedBatch:
    """The tensors of one micro-batch, whose examples form a single row of T tokens with S supervised targets."""

    spans: list[Span]  # one for each example
    inputs: Tensor  # [1, T]
    positions: Tensor  # [1, T], each token's position within its example
    predicting: Tensor  # [S], the index of the token that predicts each target; a shared token may occur twice
    predicting_once: Tensor  # the same indices, sorted and without repeats
    targets: Tensor  # [S], the supervised tokens
    images: Any = None  # its `PackedImages`, if an example has any

    @staticmethod
    def of(examples: Sequence[Example], device: torch.device, least_shared: int | None = None) -> "PackedBatch":
        """Packs the examples, and copies the batch to the device.

        An example reuses the prefix that it has in common with the previous example, if that is at least `least_shared`
        tokens long. With None, nothing is shared.
        """
        spans, inputs, positions, predicting = [], [], [], []
        indices = np.arange(0)  # of the previous example's tokens
        total = 0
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

        return PackedBatch(
            spans,
            inputs=tensor(inputs)[None],
            positions=tensor(positions)[None],
            predicting=tensor(predicting),
            predicting_once=tensor([np.unique(np.concatenate(predicting))]),
            targets=tensor([example.targets for example in examples]),
        )

    @functools.cached_property
    def query_lengths(self) -> list[int]:
        """The number of tokens that each example adds to the batch, which leaves out a shared prefix."""
        return [len(span.indices) - span.shared for span in self.spans]

    @functools.cached_property
    def key_lengths(self) -> list[int]:
        """The number of tokens that each example attends to, which includes a shared prefix."""
        return [len(span.indices) for span in self.spans]

    def runs(self, alone: tuple[int, ...] = ()) -> list[ExampleRun]:
        """Cuts the examples into runs, so that each example whose index is in `alone` is a run by itself."""
        if alone not in self._runs:
            cuts = sorted({0, len(self.spans), *alone, *(index + 1 for index in alone)})
            self._runs[alone] = [
                ExampleRun.of(self.query_lengths[first:last], self.key_lengths[first:last], self.inputs.device)
                for first, last in itertools.pairwise(cuts)
            ]
        return self._runs[alone]

    @functools.cached_property
    def _runs(self) -> dict[tuple[int, ...], list[ExampleRun]]:
        return {}  # every layer asks for the same

    @functools.cached_property
    def as_rows(self) -> PaddedRows:
        """The examples as padded rows, in groups of like lengths. No prefix may be shared."""
        groups: list[list[np.ndarray]] = []
        for indices in sorted((span.indices.numpy() for span in self.spans), key=len, reverse=True):
            last = groups[-1] if groups else []
            if last and (len(last) + 1) * len(last[0]) <= MOST_PADDED * (sum(map(len, last)) + len(indices)):
                last.append(indices)
            else:
                groups.append([indices])
        back = np.empty(self.inputs.shape[1], np.int64)
        start = 0
        for rows in groups:
            for indices in rows:
                back[indices] = start + np.arange(len(indices))
                start += len(rows[0])
        padded = [np.stack([np.pad(row, (0, len(rows[0]) - len(row)), "edge") for row in rows]) for rows in groups]
        return PaddedRows([to_device(each, self.inputs.device) for each in padded], to_device(back, self.inputs.device))

    def unshared(self, states: Tensor, dim: int) -> Tensor:
        """Returns keys or values, whose tokens lie along `dim`, with a shared prefix copied for each example."""
        return states if self.query_lengths == self.key_lengths else states.index_select(dim, self._key_indices)

    def by_example(self, layers: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
        """Regroups values[T, N] of each layer by example: `result[example][layer]` includes any shared prefix."""
        return list(zip(*(self.unshared(each, 0).split(self.key_lengths) for each in layers), strict=True))

    @functools.cached_property
    def _key_indices(self) -> Tensor:
        return to_device(torch.cat([span.indices for span in self.spans]).numpy(), self.inputs.device)


def shared_prefixes(examples: Sequence[Example], least: int | None) -> Iterator[int]:
    """Yields, for each example, how many leading tokens it reuses from the previous example.

    A common prefix is reused if it has at least `least` tokens, or at any length if both examples answer one prompt, as
    a chosen and a rejected answer do. With `least` None, nothing is reused. Every example keeps at least one input
    token of its own. A prefix ends where two examples have different images.
    """
    yield 0
    for before, example in itertools.pairwise(examples):
        most = min(len(before.tokens) - 1, len(example.tokens) - 2)
        ours, theirs = (with_image_ids(each.tokens, each.images)[:most] for each in (example, before))
        differs = np.append(ours != theirs, True)
        common = int(differs.argmax())
        yield common if least is not None and (common >= least or example.shares_prompt) else 0

"""The sampler's key-value cache for one attention layer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from truetune.kernels.packed_batch import PackedBatch


@dataclass(frozen=True)
class KeyValues:
    """One layer's cached keys and values, for B rows that are sampled side by side.

    The P tokens that all rows start with are stored once. Each row has L places for its own tokens, so its token at
    position `p` is in place `p - P`. K is the number of key heads, and D their width.
    """

    shared_keys: Tensor  # [K, P, D]
    shared_values: Tensor
    keys: Tensor  # [B, K, L, D]
    values: Tensor

    @staticmethod
    def of(key: Tensor, value: Tensor, batch: PackedBatch, room: int) -> "KeyValues":
        """Builds the cache from the prompts' key and value[1, K, T, D], with `room` for each row's new tokens."""
        shared = min((span.shared for span in batch.spans[1:]), default=0)
        places = max(batch.key_lengths) - shared + room

        def own(states: Tensor) -> Tensor:
            """Returns [B, K, L, D]: each row's states after the shared tokens, followed by zeros."""
            held = states.new_zeros(len(batch.spans), states.shape[1], places, states.shape[3])
            for row, span in zip(held, batch.spans, strict=True):
                row[:, : len(span.indices) - shared] = states[0][:, span.indices[shared:]]
            return held

        key = key.to(value.dtype)  # under autocast, the rotary embedding may have made the keys fp32
        shared_keys = key[0, :, :shared].clone(memory_format=torch.contiguous_format)
        shared_values = value[0, :, :shared].clone(memory_format=torch.contiguous_format)
        return KeyValues(shared_keys, shared_values, own(key), own(value))

    @property
    def shared(self) -> int:
        """The number of tokens that all rows start with, P."""
        return self.shared_keys.shape[1]

    def append(self, key: Tensor, value: Tensor, rows: Tensor, positions: Tensor) -> None:
        """Stores one new token for each of rows[B], at positions[B]. `key` and `value` are [1, K, B, D]."""
        places = positions - self.shared
        for held, states in (self.keys, key), (self.values, value):
            held[rows, :, places] = states[0].transpose(0, 1).to(held.dtype)

    def move(self, source: int, target: int, length: int) -> None:
        """Copies the row `source`, which has `length` tokens, over the row `target`."""
        for held in self.keys, self.values:
            held[target, :, : length - self.shared] = held[source, :, : length - self.shared]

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
    def of(key: Tensor, value: Tensor, batch: PackedBatch, shared: int, places: int) -> "KeyValues":
        """Builds a cache with a row for each of the batch's prompts, from their key and value[1, K, T, D].

        `shared` is P, and `places` is L.
        """
        key = key.to(value.dtype)  # under autocast, the rotary embedding may have made the keys fp32
        cache = KeyValues(
            shared_keys=key[0, :, :shared].clone(memory_format=torch.contiguous_format),
            shared_values=value[0, :, :shared].clone(memory_format=torch.contiguous_format),
            keys=key.new_zeros(len(batch.spans), key.shape[1], places, key.shape[3]),
            values=value.new_zeros(len(batch.spans), value.shape[1], places, value.shape[3]),
        )
        cache.fill(key, value, batch, first_row=0)
        return cache

    @property
    def shared(self) -> int:
        """The number of tokens that all rows start with, P."""
        return self.shared_keys.shape[1]

    def fill(self, key: Tensor, value: Tensor, batch: PackedBatch, first_row: int) -> None:
        """Stores the batch's prompts in the rows from `first_row` on. `key` and `value` are [1, K, T, D]."""
        for row, span in enumerate(batch.spans, first_row):
            own = span.indices[self.shared :]
            self.keys[row, :, : len(own)] = key[0][:, own]
            self.values[row, :, : len(own)] = value[0][:, own]

    def append(self, key: Tensor, value: Tensor, rows: Tensor, positions: Tensor) -> None:
        """Stores one new token for each of rows[B], at positions[B]. `key` and `value` are [1, K, B, D]."""
        places = positions - self.shared
        for held, states in (self.keys, key), (self.values, value):
            held[rows, :, places] = states[0].transpose(0, 1).to(held.dtype)

    def move(self, source: int, target: int, length: int) -> None:
        """Copies the row `source`, which has `length` tokens, over the row `target`."""
        for held in self.keys, self.values:
            held[target, :, : length - self.shared] = held[source, :, : length - self.shared]

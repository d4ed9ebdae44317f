"""The sampler's key-value cache for one attention layer."""

from dataclasses import dataclass

import torch
from torch import Tensor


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
    def of(key: Tensor, value: Tensor, rows: int, shared: int, places: int) -> "KeyValues":
        """Builds a cache of empty rows. The first `shared` tokens of key and value[1, K, T, D] are common to all."""
        key = key.to(value.dtype)  # under autocast, the rotary embedding may have made the keys fp32
        return KeyValues(
            shared_keys=key[0, :, :shared].clone(memory_format=torch.contiguous_format),
            shared_values=value[0, :, :shared].clone(memory_format=torch.contiguous_format),
            keys=key.new_zeros(rows, key.shape[1], places, key.shape[3]),
            values=value.new_zeros(rows, value.shape[1], places, value.shape[3]),
        )

    @property
    def shared(self) -> int:
        """The number of tokens that all rows start with, P."""
        return self.shared_keys.shape[1]

    def move(self, source: int, target: int, length: int) -> None:
        """Copies the row `source`, which has `length` tokens, over the row `target`."""
        for held in self.keys, self.values:
            held[target, :, : length - self.shared] = held[source, :, : length - self.shared]

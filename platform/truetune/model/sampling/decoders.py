"""Two ways to run a model a token at a time: with our key-value cache, and with the model's own."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truetune.data.examples import Example
from truetune.data.prefixes import LEAST_SHARED
from truetune.kernels.key_values import KeyValues
from truetune.kernels.packed_batch import PackedBatch
from truetune.kernels.transfer import to_device
from truetune.model.device import Device
from truetune.model.forward.fused_linear import IS_DECODING
from truetune.model.forward.packed import PackedForward


class CachedDecoder(ExitStack):
    """Runs a group's rows side by side in the packed forward pass. Their common opening is computed and kept once."""

    def __init__(self, forward: PackedForward) -> None:
        super().__init__()
        self._forward, self._device = forward, forward.device.torch_device
        self._layers: list[KeyValues] = []
        self._lengths: list[int] = []  # how many tokens each row has been fed

    def start(self, prompts: Sequence[Sequence[int]], room: int) -> Tensor:
        """Forgets any earlier group, and returns the logits[B, V] that follow each prompt."""
        self._layers, self._lengths = [], [len(prompt) for prompt in prompts]
        examples = [
            Example("", np.array([*each, 0]), np.arange(len(each) + 1) == len(each), shares_prompt=each == before)
            for before, each in pairwise([(), *prompts])
        ]
        batch = PackedBatch.of(examples, self._device, LEAST_SHARED)

        def attend(query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Tensor:
            self._layers.append(KeyValues.of(key, value, batch, room))
            return self._forward.device.kernels.attention(query, key, value, *more, **options)

        return self._forward.run(batch, attend).logits(slice(None))

    def advance(self, tokens: list[int]) -> Tensor:
        """Feeds a token to each row, and returns the logits that follow."""
        inputs, positions = (to_device(np.array(each), self._device) for each in (tokens, self._lengths))
        rows, layers = torch.arange(len(tokens), device=self._device), iter(self._layers)
        self._lengths = [length + 1 for length in self._lengths]

        def attend(query: Tensor, key: Tensor, value: Tensor, _: PackedBatch, *more: Any, **options: Any) -> Tensor:
            cache = next(layers)
            cache.append(key, value, rows, positions)
            return self._forward.device.kernels.decode(query, cache, positions, max(self._lengths), *more, **options)

        batch = PackedBatch([], inputs[None], positions[None], rows, rows, inputs)
        before = IS_DECODING.set(True)
        try:
            return self._forward.run(batch, attend).logits(slice(None))
        finally:
            IS_DECODING.reset(before)

    def drop(self, row: int) -> None:
        """Ends a row. The last row takes its place."""
        length = self._lengths.pop()
        if row < len(self._lengths):
            self._lengths[row] = length
            for layer in self._layers:
                layer.move(len(self._lengths), row, length)


class OwnCacheDecoder(ExitStack):
    """Runs one row in the model's own cached forward pass. It is used inside `with`."""

    def __init__(self, module: Any, device: Device) -> None:
        super().__init__()
        self._module, self._device, self._cache = module, device, dict[str, Any]()
        self._takes, self._tokens = inspect.signature(module.forward).parameters, list[int]()
        if (attention := module.config._attn_implementation) != "eager":  # ours knows nothing of that cache
            self.callback(module.set_attn_implementation, attention)
            module.set_attn_implementation("eager")

    def start(self, prompts: Sequence[Sequence[int]], room: int) -> Tensor:
        [prompt], self._cache, self._tokens = prompts, {}, []
        return self.advance(list(prompt))

    def advance(self, tokens: list[int]) -> Tensor:
        """A model that hands back no cache is fed all its tokens again."""
        first = len(self._tokens) if self._cache else 0
        self._tokens += tokens
        inputs = to_device(np.array([self._tokens[first:]]), self._device.torch_device)
        optional = {"position_ids": torch.arange(first, len(self._tokens), device=inputs.device)[None]}
        known = {name: each for name, each in (optional | {"logits_to_keep": 1}).items() if name in self._takes}
        with self._device.autocast():
            output = self._module(input_ids=inputs, use_cache=True, **self._cache, **known)
        held = (name for name in ("past_key_values", "cache_params", "state", "cache") if name in output)
        self._cache = {"cache" if "cache" in self._takes else name: output[name] for name in held}  # its newer name
        return output.logits[:, -1].float()

    def drop(self, row: int) -> None:
        self._cache = {}


Decoder = CachedDecoder | OwnCacheDecoder

"""Decoders, which run a model one token at a time: one with our key-value cache, and one with the model's own.

Both are context managers with the methods `start`, `admit`, `advance` and `drop`, and for episodes `past_of` and
`resume`. A row is one answer in progress.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from truetune.data.examples import Example, ExampleImage, read_at_its_end
from truetune.data.prefixes import LEAST_SHARED
from truetune.kernels.key_values import KeyValues
from truetune.kernels.packed_batch import PackedBatch, Span, shared_prefixes
from truetune.kernels.transfer import to_device
from truetune.model.device import Device
from truetune.model.forward.contract import Forward
from truetune.model.forward.packed import PackedForward
from truetune.model.forward.prepared_weights import IS_DECODING
from truetune.model.sampling.contract import Prompt
from truetune.model.sampling.graphs import DecodingStep
from truetune.model.vision.sight import Sight, own_inputs
from truetune.model.weights.architecture import use_attention


class Past(NamedTuple):
    """What a CachedDecoder keeps of an episode between two turns."""

    layers: list[tuple[Tensor, Tensor]]  # the keys and values of its tokens after the common prefix
    length: int
    offset: int | None


class CachedDecoder(ExitStack):
    """Decodes several rows as one batch, using the packed forward pass and our key-value cache.

    The prefix that all prompts have in common is computed and cached once, even for prompts that are admitted later.
    """

    def __init__(self, forward: PackedForward, fastest: Callable[[DecodingStep], DecodingStep] | None = None) -> None:
        """With `fastest`, every step has the shapes of the whole cache, and is run as that function has remade it."""
        super().__init__()
        self._forward = forward
        self._fastest = fastest
        self._kernels = forward.device.kernels
        self.callback(forward.weights.forget_trained)
        self.callback(self._free)
        self._device = forward.device.torch_device
        self._layers: list[KeyValues] = []
        self._lengths: list[int] = []  # how many tokens each row has been fed
        self._offsets: list[int] = []  # if the rows have any, what their images add to a token's rotary position
        self._whole_step: tuple[Tensor, DecodingStep] | None = None  # with the tensor that it reads its inputs from

    def start(self, prompts: Sequence[Prompt], room: int, waiting: Sequence[Prompt] = ()) -> Tensor:
        """Starts a new batch with a row for each prompt, and returns the logits[B, V] of each row's first new token.

        `room` is the most tokens that any row will be fed afterwards. `waiting` are the prompts that `admit` will be
        given later, in order. The cache is laid out to suit them too.
        """
        self._free()
        self._lengths = [len(prompt.tokens) for prompt in prompts]
        every = [*prompts, *waiting]
        examples = _as_examples(every)
        shared = min(list(shared_prefixes(examples, LEAST_SHARED))[1:], default=0)
        places = max(len(prompt.tokens) for prompt in every) - shared + room
        batch = self._forward.packed(examples[: len(prompts)], LEAST_SHARED)
        self._offsets = list(batch.images.offsets) if batch.images else []
        store = self._storing(batch, shared, first_row=0)

        def attend(query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Tensor:
            self._layers.append(KeyValues.of(key, value, len(prompts), shared, places))
            store(self._layers[-1], key, value)
            return self._kernels.attention(query, key, value, *more, **options)

        return self._forward.run(batch, attend).logits(slice(None))

    def admit(self, prompts: Sequence[Prompt]) -> Tensor:
        """Adds a row for each of N waiting prompts, and returns the logits[N, V] of their first new tokens.

        The new rows come after the others, and take the places in the cache that `drop` has freed.
        """
        shared = self._layers[0].shared
        examples = _as_examples([replace(prompt, tokens=prompt.tokens[shared:]) for prompt in prompts])
        batch = _after_cached_prefix(PackedBatch.of(examples, self._device, LEAST_SHARED), shared)
        store = self._storing(batch, shared, first_row=len(self._lengths))
        self._lengths += [len(prompt.tokens) for prompt in prompts]
        layers = iter(self._layers)

        def attend(query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Tensor:
            cache = next(layers)
            store(cache, key, value)
            key = torch.cat([key, cache.shared_keys[None]], dim=2)
            value = torch.cat([value, cache.shared_values[None]], dim=2)
            return self._kernels.attention(query, key, value, *more, **options)

        return self._forward.run(batch, attend).logits(slice(None))

    def past_of(self, row: int) -> Past:
        """Returns a copy of all that is cached of a row, for `resume`."""
        own = self._lengths[row] - self._layers[0].shared
        layers = [(each.keys[row, :, :own].clone(), each.values[row, :, :own].clone()) for each in self._layers]
        return Past(layers, self._lengths[row], self._offsets[row] if self._offsets else None)

    def resume(self, pasts: Sequence[Past], unread: Sequence[Sequence[int]]) -> Tensor:
        """Adds a row for each of N pasts, feeds it its `unread` tokens, and returns the logits[N, V] that follow."""
        shared, first_row = self._layers[0].shared, len(self._lengths)
        batch = PackedBatch.of([read_at_its_end(tokens) for tokens in unread], self._device)
        # Attention finds the common prefix after the batch's own tokens, and then each row's past.
        prefix = batch.inputs.shape[1] + torch.arange(shared)
        ends = batch.inputs.shape[1] + shared + np.cumsum([past.length - shared for past in pasts])
        spans = [
            Span(torch.cat([prefix, torch.arange(end - (past.length - shared), end), span.indices]), past.length)
            for past, end, span in zip(pasts, ends.tolist(), batch.spans, strict=True)
        ]
        counts = list(map(len, unread))
        rows, before, offsets = (
            to_device(np.repeat(each, counts), self._device)
            for each in (first_row + np.arange(len(pasts)), [x.length for x in pasts], [x.offset or 0 for x in pasts])
        )
        positions = batch.positions[0] + before
        batch = replace(batch, spans=spans, positions=(positions + offsets)[None])
        self._lengths += [past.length + count for past, count in zip(pasts, counts, strict=True)]
        self._offsets += [past.offset for past in pasts if past.offset is not None]
        layers = iter(zip(self._layers, zip(*(past.layers for past in pasts), strict=True), strict=True))

        def attend(query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Tensor:
            cache, own = next(layers)
            for row, (keys, values) in enumerate(own, first_row):
                cache.keys[row, :, : keys.shape[1]], cache.values[row, :, : keys.shape[1]] = keys, values
            self._kernels.store(cache, key, value, rows, positions)
            key = torch.cat([key[0], cache.shared_keys, *(keys for keys, _ in own)], dim=1)[None]
            value = torch.cat([value[0], cache.shared_values, *(values for _, values in own)], dim=1)[None]
            return self._kernels.attention(query, key, value, *more, **options)

        return self._forward.run(batch, attend).logits(slice(None))

    def _storing(self, batch: PackedBatch, shared: int, first_row: int) -> Callable[[KeyValues, Tensor, Tensor], None]:
        """Returns a function that stores a layer's keys and values of the batch's prompts, in rows from `first_row`."""
        own = [span.indices[shared:].numpy() for span in batch.spans]
        rows = [np.full(len(each), row) for row, each in enumerate(own, first_row)]
        positions = [shared + np.arange(len(each)) for each in own]
        tokens, *at = (to_device(np.concatenate(parts), self._device) for parts in (own, rows, positions))

        def store(cache: KeyValues, key: Tensor, value: Tensor) -> None:
            self._kernels.store(cache, key.index_select(2, tokens), value.index_select(2, tokens), *at)

        return store

    def advance(self, tokens: list[int]) -> Tensor:
        """Feeds one token to each row, and returns the logits[B, V] of each row's next token."""
        positions, self._lengths = self._lengths, [length + 1 for length in self._lengths]
        given = np.array([tokens, positions, *([self._offsets] if self._offsets else [])])
        if not self._fastest:
            return self._step(to_device(given, self._device), max(self._lengths))
        # Rows that are free write into their own first place, which a new prompt will overwrite.
        cache = self._layers[0]
        rows, _, places, _ = cache.keys.shape
        padded = np.tile([[0], [cache.shared], [0]][: len(given)], rows)
        padded[:, : len(tokens)] = given
        fed = to_device(padded, self._device)
        if not self._whole_step:
            self._whole_step = fed, self._fastest(partial(self._step, fed, cache.shared + places))
        read, step = self._whole_step
        read.copy_(fed)
        return step()[: len(tokens)]

    def _step(self, fed: Tensor, longest: int) -> Tensor:
        """Runs the model on `fed`: each row's token, its position and any offset. No row has over `longest` tokens."""
        inputs, positions, *offsets = fed
        rows = torch.arange(len(inputs), device=self._device)
        layers = iter(self._layers)

        def attend(query: Tensor, key: Tensor, value: Tensor, _: PackedBatch, *more: Any, **options: Any) -> Tensor:
            cache = next(layers)
            self._kernels.store(cache, key, value, rows, positions)
            return self._kernels.decode(query, cache, positions, longest, *more, **options)

        batch = PackedBatch(
            spans=[],
            inputs=inputs[None],
            positions=sum(offsets, positions)[None],
            predicting=rows,
            predicting_once=rows,
            targets=inputs,
        )
        before = IS_DECODING.set(True)
        try:
            return self._forward.run(batch, attend).logits(slice(None))
        finally:
            IS_DECODING.reset(before)

    def _free(self) -> None:
        self._whole_step = None
        self._layers = []

    def drop(self, row: int) -> None:
        """Removes a finished row from the batch, and moves the last row into its place."""
        length = self._lengths.pop()
        if self._offsets:
            self._offsets[row] = self._offsets[-1]
            self._offsets.pop()
        if row < len(self._lengths):
            self._lengths[row] = length
            for layer in self._layers:
                layer.move(len(self._lengths), row, length)


def _as_examples(prompts: Sequence[Prompt]) -> list[Example]:
    pairs = pairwise([Prompt((), 0), *prompts])
    return [read_at_its_end(each.tokens, each.tokens == before.tokens, each.images) for before, each in pairs]


def _after_cached_prefix(batch: PackedBatch, length: int) -> PackedBatch:
    """Returns the batch with each example continuing a cached prefix of `length` tokens.

    The model is fed only the batch's T tokens. Attention finds the prefix's keys and values after theirs, from index T.
    """
    prefix = batch.inputs.shape[1] + torch.arange(length)
    spans = [Span(torch.cat([prefix, span.indices]), length + span.shared) for span in batch.spans]
    return replace(batch, spans=spans, positions=batch.positions + length)


class OwnCacheDecoder(ExitStack):
    """Decodes a single row with the model's own forward pass and cache, for models that CachedDecoder can't run.

    Making one switches the model to eager attention. Leaving its `with` block switches the model back.
    """

    def __init__(self, module: Any, device: Device, sight: Sight | None = None) -> None:
        super().__init__()
        self._sight = sight
        self._images: Sequence[ExampleImage] = ()
        self._module = module
        self._device = device
        self._parameters = inspect.signature(module.forward).parameters
        self._cache: dict[str, Any] = {}  # the model's cache, under the keyword that its `forward` takes it by
        self._tokens: list[int] = []  # all that the row has been fed
        attention = module.config._attn_implementation
        if attention != "eager":  # our attention can't use the model's cache
            self.callback(use_attention, module, attention, bool(sight))
            use_attention(module, "eager", bool(sight))

    def start(self, prompts: Sequence[Prompt], room: int, waiting: Sequence[Prompt] = ()) -> Tensor:
        """Does what `admit` does: the model's own cache grows by itself, and shares nothing between prompts."""
        return self.admit(prompts)

    def admit(self, prompts: Sequence[Prompt]) -> Tensor:
        """Starts a new row from the only prompt in `prompts`, and returns the logits[1, V] of its first new token."""
        [prompt] = prompts
        self._cache = {}
        self._tokens = []
        self._images = prompt.images
        return self.advance(list(prompt.tokens))

    def advance(self, tokens: list[int]) -> Tensor:
        """Feeds `tokens` to the row, and returns the logits[1, V] of its next token.

        A model that returns no cache is fed the whole row again on each call.
        """
        first = len(self._tokens) if self._cache else 0
        self._tokens += tokens
        inputs = to_device(np.array([self._tokens[first:]]), self._device.torch_device)
        positions = torch.arange(first, len(self._tokens), device=inputs.device)[None]
        optional = {"position_ids": positions, "logits_to_keep": 1}
        known = {name: value for name, value in optional.items() if name in self._parameters}
        if self._images:  # only the model knows the positions that follow from them
            known.pop("position_ids", None)
            known |= {} if first else own_inputs(self._sight, self._images, inputs)
        with self._device.autocast():
            output = self._module(input_ids=inputs, use_cache=True, **self._cache, **known)
        # Families name their cache differently. Where `forward` has the newer keyword `cache`, it is passed as that.
        self._cache = {}
        for name in ("past_key_values", "cache_params", "state", "cache"):
            if name in output:
                self._cache["cache" if "cache" in self._parameters else name] = output[name]
        return output.logits[:, -1].float()

    def past_of(self, row: int) -> Any:
        return self._cache, self._tokens, self._images

    def resume(self, pasts: Sequence[Any], unread: Sequence[Sequence[int]]) -> Tensor:
        [(self._cache, self._tokens, self._images)], [tokens] = pasts, unread
        return self.advance(list(tokens))

    def drop(self, row: int) -> None:
        """Ends the row, and frees its cache."""
        self._cache = {}


class HeadDecoder(ExitStack):
    """Runs a model whose head gives a label or a score. That is its whole answer, so nothing is cached."""

    def __init__(self, forward: Forward) -> None:
        super().__init__()
        self._forward = forward

    def start(self, prompts: Sequence[Prompt], room: int, waiting: Sequence[Prompt] = ()) -> Tensor:
        return self.admit(prompts)

    def admit(self, prompts: Sequence[Prompt]) -> Tensor:
        return self._forward(_as_examples(prompts)).logits(slice(None))

    def advance(self, tokens: list[int]) -> Tensor:
        raise RuntimeError("A head's answer has room for one token")

    def past_of(self, row: int) -> Any:
        raise RuntimeError("A head's answer has one turn")

    def resume(self, pasts: Sequence[Any], unread: Sequence[Sequence[int]]) -> Tensor:
        raise RuntimeError("A head's answer has one turn")

    def drop(self, row: int) -> None:
        pass


Decoder = CachedDecoder | OwnCacheDecoder | HeadDecoder

"""The fast forward pass: transformers' own model, with our attention and fused layers plugged in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from truetune.data.examples import Example
from truetune.data.prefixes import LEAST_SHARED
from truetune.kernels.packed_batch import PackedBatch, shared_prefixes
from truetune.model.device import Device
from truetune.model.forward.contract import Forward, ForwardOutput
from truetune.model.forward.fused_layers import fused_layer
from truetune.model.forward.fused_linear import fused_linear
from truetune.model.forward.head import Head
from truetune.model.forward.obstacles import FAST, UNPACKED
from truetune.model.forward.prepared_weights import PreparedWeights
from truetune.model.forward.recurrent import mixers_in, run_mixer
from truetune.model.vision.packed_images import PackedImages
from truetune.model.weights.architecture import BODY, carried_weights, text_body, use_attention
from truetune.model.weights.loading import LoadedModel, Sizes
from truetune.model.weights.token_rows import fused_embedding

PACKED = "truetune_packed"  # our name in transformers' attention interface
# The base limits on a micro-batch's tokens. A device reaches full speed well below its limit, so a longer
# micro-batch would only hold more activations.
MICRO_BATCH_TOKENS = {"cpu": 384, "mps": 4096, "cuda": 16384}
# On CUDA the limit falls as the model grows, so that tokens * layers * width stays near CUDA_STATES.
CUDA_STATES = 2**28
CUDA_LEAST_TOKENS = 4096
# To avoid computing a shared prefix again, a micro-batch may exceed its limit by this many times the prefix's length.
PREFIX_ALLOWANCE = 3
# The options of attention that the kernels take: transformers' name for each, and the kernels' name.
OPTIONS = {"softcap": "softcap", "dropout": "dropout", "s_aux": "sinks"}
# Arguments that are safe to ignore, as transformers' eager attention does. It takes the window from the mask.
HARMLESS = {
    "position_ids",
    "cache_position",
    "use_cache",
    "sliding_window",
    "output_attentions",
    "output_router_logits",
}


def micro_batch_tokens(device_type: str, compiled: bool, sizes: Sizes) -> int:
    """Returns the limit on a micro-batch's tokens, for a model of these sizes on this kind of device.

    With `compiled` kernels a CPU's limit is 2.5 times as high, because they keep about half as much for each token.
    """
    most = MICRO_BATCH_TOKENS[device_type]
    if device_type == "cuda":
        return min(most, max(CUDA_LEAST_TOKENS, CUDA_STATES // (sizes.layers * sizes.width)))
    return most * 5 // 2 if compiled else most


def split_pack(
    examples: Sequence[Example], limit: int, least_shared: int | None, one_by_one: bool = False
) -> Iterator[tuple[Sequence[Example], int]]:
    """Yields a pack's micro-batches, each with the number of tokens that its examples reuse from the one before.

    A micro-batch is consecutive examples that fit the token `limit`. A shared prefix counts once, and raises the limit
    by PREFIX_ALLOWANCE times its length. An example that is over the limit by itself gets its own micro-batch.
    """
    start = tokens = reused = 0
    sharing = shared_prefixes([each for example in examples for each in example.sequences], least_shared)
    for index, example in enumerate(examples):
        # `shared` tokens are reused from the previous example, and `within` between this example's own sequences.
        shared, *within = (next(sharing) for _ in example.sequences)
        length = sum(len(each.tokens) for each in example.sequences) - sum(within)
        fits = tokens + length - shared <= limit + PREFIX_ALLOWANCE * shared
        if tokens and (one_by_one or not fits):
            yield examples[start:index], reused
            start = index
            tokens = reused = 0
            shared = 0  # the new micro-batch computes the prefix again
        tokens += length - shared
        reused += shared
    yield examples[start:], reused


class PackedForward(Forward):
    """Runs a micro-batch's examples end to end in one row, with no padding and with our kernels.

    A shared prefix is computed once, and the head runs only on the tokens that predict a target. The constructor
    patches the model, and `remove()` undoes the patches. If the constructor raises, the model is left as it was.
    """

    def __init__(self, loaded: LoadedModel, device: Device, path: str = FAST, least_shared: int = LEAST_SHARED) -> None:
        """Patches the model for `path`, which is FAST, UNSHARED or UNPACKED.

        On the FAST path, consecutive examples share a common prefix of at least `least_shared` tokens.
        """
        self.name = path
        self.least_shared = least_shared if path == FAST else None
        self._model = model = loaded.module
        self._sight = loaded.sight
        body = text_body(model)
        self.device = device
        self.weights = weights = PreparedWeights(device, loaded.placement.is_sharded)
        self._limit = micro_batch_tokens(device.torch_device.type, device.kernels.compiler != "none", loaded.sizes)
        with ExitStack() as undo:
            undo.callback(model.set_attn_implementation, model.config._attn_implementation)
            use_attention(model, PACKED, fast_tower=bool(loaded.sight))
            if loaded.sight:
                undo.enter_context(body.register_forward_pre_hook(_with_images, with_kwargs=True))
            if body.config._attn_implementation != PACKED:
                raise NotImplementedError("transformers wouldn't change its attention")
            # Trained embeddings are fp32. Without this cast, every layer's input would be fp32 too.
            if device.precision == "bf16":
                undo.enter_context(model.get_input_embeddings().register_forward_hook(lambda _, __, x: x.bfloat16()))
            layers = list(getattr(body, "layers", None) or [])
            # A trained tower runs once for each image, so autograd has to add up its gradients.
            trained_vision = {weight for weight in carried_weights(model) if weight.requires_grad}
            for module in model.modules():
                if trained_vision and not trained_vision.isdisjoint(module.parameters()):
                    continue
                forward = fused_linear(module, weights) or fused_layer(module, weights) or fused_embedding(module)
                if module in layers:
                    mixers = [] if path == UNPACKED else mixers_in(module)
                    is_last = module is layers[-1] and hasattr(getattr(module, "mlp", None), "down_proj")
                    forward = partial(_packed_layer, module, mixers, is_last) if mixers or is_last else forward
                if forward:
                    module.forward = forward
                    undo.callback(delattr, module, "forward")
            self.remove = undo.pop_all().close

    def micro_batches(self, examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
        """Splits a pack as `split_pack` does. On the UNPACKED path, every example gets its own micro-batch."""
        parts = split_pack(examples, self._limit, self.least_shared, one_by_one=self.name == UNPACKED)
        return (micro_batch for micro_batch, _ in parts)

    def __call__(
        self, examples: Sequence[Example], grad_scale: float | None = None, routers: bool = False
    ) -> ForwardOutput:
        if self.name == UNPACKED and len(examples) > 1:  # a preference pair
            parts = [self([example], grad_scale) for example in examples]
            hidden = torch.cat([part.hidden for part in parts])
            targets = torch.cat([part.targets for part in parts])
            return replace(parts[-1], hidden=hidden, targets=targets)
        return self.run(self.packed(examples, self.least_shared), self.device.kernels.attention, grad_scale, routers)

    def packed(self, examples: Sequence[Example], least_shared: int | None) -> PackedBatch:
        """Returns the examples as one batch on the device, with their images."""
        batch = PackedBatch.of(examples, self.device.torch_device, least_shared)
        if not any(example.images for example in examples):
            return batch
        assert self._sight
        return replace(batch, images=PackedImages.of(examples, batch, self._sight))

    def run(
        self,
        batch: PackedBatch,
        attention: Callable[..., Tensor],
        grad_scale: float | None = None,
        routers: bool = False,
    ) -> ForwardOutput:
        """Runs the model on a batch that is already packed.

        Each attention layer calls `attention`, which has the attention kernel's signature. The sampler passes a
        function that also fills or reads its key-value cache.
        """
        device = self.device
        body = getattr(self._model, BODY, None) or text_body(self._model)
        # transformers passes these keywords on to each layer, and so to `packed_attention`.
        keywords: dict[str, Any] = {"batch": batch, "attention_kernel": attention}
        if routers:
            keywords["output_router_logits"] = True
        # With no mask, transformers would read the positions from the device, to see whether they are packed.
        mask = torch.ones_like(batch.inputs, dtype=torch.bool)
        with torch.set_grad_enabled(grad_scale is not None), device.autocast():
            output = body(
                input_ids=batch.inputs, position_ids=batch.positions, attention_mask=mask, use_cache=False, **keywords
            )
            hidden = output.last_hidden_state.squeeze(0).index_select(0, batch.predicting)
            routed = batch.by_example(output.router_logits) if routers else ()
        return ForwardOutput(hidden, Head(self._model, self.weights), batch.targets, device, grad_scale, routed)


def _with_images(body: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Puts a batch's images into the text model's inputs. In a hook, a sharded embedding is whole."""
    batch = keywords.get("batch")
    if batch is None or batch.images is None:
        return arguments, keywords
    return arguments, keywords | batch.images.inputs(body.get_input_embeddings(), batch.inputs)


def _packed_layer(layer: Any, mixers: list[str], is_last: bool, *arguments: Any, **options: Any) -> Any:
    """Runs one of the model's layers, with those of its parts replaced that need to know the packed batch.

    Its `mixers` run on each example by itself. If it `is_last`, its MLP skips the tokens that predict no target: only
    the head follows, and it never reads those.
    """
    batch = options.get("batch")
    # OwnCacheDecoder calls the model with no packed batch, and a decoding step reads every token.
    if batch is None or not batch.spans:
        return type(layer).forward(layer, *arguments, **options)
    parts: dict[str, Any] = {name: partial(run_mixer, getattr(layer, name), batch) for name in mixers}
    if is_last:
        read = batch.predicting_once
        parts["mlp"] = lambda x: torch.zeros_like(x).index_copy_(
            1, read, layer.mlp(x.index_select(1, read)).to(x.dtype)
        )
    # Swap the parts in a shallow copy of the layer. The layer itself can't be patched just for this call, because
    # activation checkpointing runs it again in the backward pass.
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer), **parts)
    return type(layer).forward(twin, *arguments, **options)


@dataclass(frozen=True)
class Window:
    """Stands in for a layer's attention mask: each token sees the last `size` tokens, or with None all earlier ones.

    transformers' eager attention learns a layer's window only from its mask, so the mask is our source too.
    """

    size: int | None

    def __getitem__(self, index: Any) -> "Window":
        """Allows indexing that keeps the whole mask, and refuses any other.

        Gemma 4 slices its masks to the queries that it needs, and in training it needs all of them.
        """
        if not all(each is ... or (isinstance(each, slice) and not (each.start or each.stop)) for each in index):
            raise NotImplementedError("its layers attend from only some of the tokens")
        return self


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Window,
    *,
    batch: PackedBatch,
    attention_kernel: Callable[..., Tensor],
    scaling: float | None = None,
    **given: Any,
) -> tuple[Tensor, None]:
    """Passes a call from one of the model's attention layers on to `attention_kernel`.

    This is the function that transformers' attention interface knows as PACKED.
    """
    # Refuse unknown arguments: the effect of ignoring one might be too small for the parity check to see.
    if unknown := sorted(name for name in given.keys() - HARMLESS - OPTIONS.keys() if given[name] is not None):
        raise NotImplementedError(f"its attention takes {unknown[0]}, which ours doesn't know")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    options = {}
    for name, kernels_name in OPTIONS.items():
        option = given.get(name)
        if torch.is_tensor(option) or option:  # None and 0 mean that the option is off
            options[kernels_name] = option
    result = attention_kernel(query, key, value, batch, scale, attention_mask.size, **options)
    if batch.images and batch.images.two_way:
        if options:
            raise NotImplementedError(f"its attention inside an image takes {min(options)}, which ours doesn't know")
        result = batch.images.with_two_way_attention(result, query, key, value, scale, attention_mask.size)
    return result, None


AttentionInterface.register(PACKED, packed_attention)
AttentionMaskInterface.register(PACKED, lambda local_size=None, **_: Window(local_size))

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
from truetune.model.weights.architecture import BODY, text_body
from truetune.model.weights.loading import LoadedModel, Sizes
from truetune.model.weights.token_rows import fused_embedding

PACKED = "truetune_packed"  # our name in transformers' attention interface
# A device is at full speed well before its limit, so a longer micro-batch would only hold more activations.
MICRO_BATCH_TOKENS = {"cpu": 384, "mps": 4096, "cuda": 16384}
# On CUDA the limit falls as the model grows: a micro-batch has about so many tokens times layers times width.
CUDA_STATES, CUDA_LEAST_TOKENS = 2**28, 4096
PREFIX_ALLOWANCE = 3  # a micro-batch may pass its limit by so many times a shared prefix, rather than compute it again
OPTIONS = {"softcap": "softcap", "dropout": "dropout", "s_aux": "sinks"}  # transformers' names, and the kernels'
# Arguments that transformers' own eager attention ignores too. It learns a window from the mask.
HARMLESS = {
    "position_ids",
    "cache_position",
    "use_cache",
    "sliding_window",
    "output_attentions",
    "output_router_logits",
}


def micro_batch_tokens(device_type: str, compiled: bool, sizes: Sizes) -> int:
    """Returns the limit. A CPU's C kernels keep about half as much for each token, so they get more."""
    most = MICRO_BATCH_TOKENS[device_type]
    if device_type == "cuda":
        return min(most, max(CUDA_LEAST_TOKENS, CUDA_STATES // (sizes.layers * sizes.width)))
    return most * (5 if compiled else 2) // 2


class PackedForward(Forward):
    """Runs examples end to end with no padding, a shared prefix once, and the head on supervised tokens only.

    It changes how the model computes until `remove` is called. If it can't be made, it leaves the model as it was.
    """

    def __init__(self, loaded: LoadedModel, device: Device, path: str = FAST, least_shared: int = LEAST_SHARED) -> None:
        """On the FAST path, a prefix of `least_shared` tokens or more is computed once. UNPACKED examples go alone."""
        self.name, self.least_shared = path, least_shared if path == FAST else None
        self._model = model = loaded.module
        body = text_body(model)
        self.device = device
        self._limit = micro_batch_tokens(device.torch_device.type, device.kernels.compiler != "none", loaded.sizes)
        with ExitStack() as undo:
            undo.callback(model.set_attn_implementation, model.config._attn_implementation)
            model.set_attn_implementation(PACKED)
            if body.config._attn_implementation != PACKED:
                raise NotImplementedError("transformers wouldn't change its attention")
            if device.precision == "bf16":  # trained embeddings are fp32, which every layer's input would then be
                undo.enter_context(model.get_input_embeddings().register_forward_hook(lambda _, __, x: x.bfloat16()))
            layers = getattr(body, "layers", None)
            for module in model.modules():
                forward = fused_linear(module, device) or fused_layer(module, device.kernels) or fused_embedding(module)
                if layers and module is layers[-1] and hasattr(getattr(module, "mlp", None), "down_proj"):
                    forward = partial(_last_layer, module)
                if forward:
                    module.forward = forward
                    undo.callback(delattr, module, "forward")
            self.remove = undo.pop_all().close

    def micro_batches(self, examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
        """Yields runs of examples within the limit and the prefix allowance. A longer example goes alone."""
        start = tokens = 0
        sharing = shared_prefixes([each for example in examples for each in example.sequences], self.least_shared)
        for index, example in enumerate(examples):
            shared, *within = (next(sharing) for _ in example.sequences)
            length = sum(len(each.tokens) for each in example.sequences) - sum(within)
            if tokens and (self.name == UNPACKED or tokens + length - shared > self._limit + PREFIX_ALLOWANCE * shared):
                yield examples[start:index]
                start, tokens, shared = index, 0, 0
            tokens += length - shared
        yield examples[start:]

    def __call__(
        self, examples: Sequence[Example], grad_scale: float | None = None, routers: bool = False
    ) -> ForwardOutput:
        if self.name == UNPACKED and len(examples) > 1:  # a preference pair
            parts = [self([example], grad_scale) for example in examples]
            hidden, targets = torch.cat([part.hidden for part in parts]), torch.cat([part.targets for part in parts])
            return replace(parts[-1], hidden=hidden, targets=targets)
        batch = PackedBatch.of(examples, self.device.torch_device, self.least_shared)
        return self.run(batch, self.device.kernels.attention, grad_scale, routers)

    def run(
        self,
        batch: PackedBatch,
        attention: Callable[..., Tensor],
        grad_scale: float | None = None,
        routers: bool = False,
    ) -> ForwardOutput:
        """Runs a packed micro-batch. Each attention layer in turn calls `attention`, as it would the kernel."""
        device, body = self.device, getattr(self._model, BODY, None) or text_body(self._model)
        ours: dict[str, Any] = {"batch": batch, "attention_kernel": attention}  # transformers hands these to each layer
        ours |= {"output_router_logits": True} if routers else {}
        # With no mask, transformers would read the positions from the device, to see whether they are packed.
        no_padding = {"attention_mask": torch.ones_like(batch.inputs, dtype=torch.bool)}
        with torch.set_grad_enabled(grad_scale is not None), device.autocast():
            output = body(input_ids=batch.inputs, position_ids=batch.positions, use_cache=False, **ours, **no_padding)
            hidden = output.last_hidden_state.squeeze(0).index_select(0, batch.predicting)
            routed = batch.by_example(output.router_logits) if routers else ()
        return ForwardOutput(hidden, Head(self._model, device), batch.targets, device, grad_scale, routed)


def _last_layer(layer: Any, *arguments: Any, **options: Any) -> Any:
    """Runs the last layer with its MLP on only the tokens that predict a target, since only the head follows it."""
    if "batch" not in options:  # the sampler's fallback calls the model itself
        return type(layer).forward(layer, *arguments, **options)
    read = options["batch"].predicting_once

    def mlp(x: Tensor) -> Tensor:
        return torch.zeros_like(x).index_copy_(1, read, layer.mlp(x.index_select(1, read)).to(x.dtype))

    # A twin of the layer for this call alone, which activation checkpointing keeps for the backward pass.
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer), mlp=mlp)
    return type(layer).forward(twin, *arguments, **options)


@dataclass(frozen=True)
class Window:
    """Stands in for a layer's mask: causal, over the last `size` tokens or, with None, all of them.

    The eager model learns each layer's window from its mask alone, so we take it from there too.
    """

    size: int | None

    def __getitem__(self, index: Any) -> "Window":
        """Gemma 4 cuts its masks down to the queries that it needs, which in training are all."""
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
    """Passes a call from one of the model's attention layers on to the kernel."""
    # What a kernel ignored might be too faint for the parity check to see.
    if unknown := sorted(name for name in given.keys() - HARMLESS - OPTIONS.keys() if given[name] is not None):
        raise NotImplementedError(f"its attention takes {unknown[0]}, which ours doesn't know")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    options = {
        ours: given[name] for name, ours in OPTIONS.items() if torch.is_tensor(given.get(name)) or given.get(name)
    }
    return attention_kernel(query, key, value, batch, scale, attention_mask.size, **options), None


AttentionInterface.register(PACKED, packed_attention)
AttentionMaskInterface.register(PACKED, lambda local_size=None, **_: Window(local_size))

"""The two paths from examples to losses and gradients: the plain one and the fast one."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel

from truetune.data.packs import Example
from truetune.data.prefixes import LEAST_SHARED
from truetune.losses.objective import LossOutput, Objective
from truetune.model.attention import PACKED
from truetune.model.device import Device
from truetune.model.fused_layers import fused_forward
from truetune.model.fused_linear import fused_linear
from truetune.model.head import Head
from truetune.model.packed_batch import PackedBatch, passes

# Tokens in one forward and backward pass. A CPU is at full speed well before its limit, so a
# longer pass would only hold more activations.
PASS_TOKENS = {"cpu": 384, "mps": 4096, "cuda": 16384}
# A sharded model's method for its layers without the head, which FSDP2 treats as a forward pass.
BODY = "forward_body"


def pass_tokens(device_type: str, fused: bool) -> int:
    """Fused layers keep about half as much for each token."""
    return PASS_TOKENS[device_type] * (5 if fused else 2) // 2


class Path(Protocol):
    name: str

    def passes(self, examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
        """The examples of each forward pass that `run` would make."""

    def run(self, examples: Sequence[Example], objective: Objective, loss_weight: float | None) -> LossOutput:
        """Scores the examples' supervised tokens, in order. With a `loss_weight`, also adds the
        gradient of that multiple of their summed loss to the trained weights' `.grad`."""


class Predictor(Path, Protocol):
    def predict(self, examples: Sequence[Example]) -> Callable[[slice], Tensor]:
        """Makes one pass, with no gradient. Gives the fp32 logits of any run of its supervised tokens."""


class EagerForward:
    """The model's own eager forward pass, one example at a time."""

    name = "plain"

    def __init__(self, model: PreTrainedModel, device: Device) -> None:
        self._model, self._device = model, device

    def passes(self, examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
        return ([example] for example in examples)

    def run(self, examples: Sequence[Example], objective: Objective, loss_weight: float | None) -> LossOutput:
        parts = []
        for example in examples:
            logits, targets = self._forward(example, training=loss_weight is not None)
            scores, grad = objective(logits.detach(), targets)
            if loss_weight is not None:
                logits.backward(grad.mul_(loss_weight))
            parts.append(scores)
        return LossOutput.join(parts)

    def predict(self, examples: Sequence[Example]) -> Callable[[slice], Tensor]:
        [example] = examples
        return self._forward(example, training=False)[0].__getitem__

    def _forward(self, example: Example, training: bool) -> tuple[Tensor, Tensor]:
        """logits[S, V] and targets[S]."""
        batch = PackedBatch.of([example], self._device.torch_device)
        with torch.set_grad_enabled(training), self._device.autocast():
            logits = self._model(input_ids=batch.inputs, use_cache=False).logits
            return logits[0, batch.predicting].float(), batch.targets


class PackedForward:
    """Examples end to end with no padding, shared prefixes once, fused layers, and the head on supervised tokens only.

    It changes how `model` computes until `remove` is called.
    """

    def __init__(self, model: PreTrainedModel, device: Device, least_shared: int | None = LEAST_SHARED) -> None:
        """A prefix of `least_shared` tokens or more is computed once. With None, none is."""
        self.name, self.least_shared = "fast" if least_shared else "unshared", least_shared
        self.head = Head.of(model, device)
        self._model, self._device = model, device
        self._replaced, self._read = set[Any](), torch.empty(0)
        try:
            self._install(model, device)
        except BaseException:
            self.remove()
            raise

    def _install(self, model: PreTrainedModel, device: Device) -> None:
        model.set_attn_implementation(PACKED)
        if model.config._attn_implementation != PACKED:
            raise NotImplementedError("it doesn't use transformers' attention interface")
        for module in model.modules():
            self._replace(module, fused_linear(module, device) or (fused_forward(module) if device.fused else None))
        # Nothing follows the last layer's MLP but the head.
        layers = getattr(model.base_model, "layers", None)
        if layers and hasattr(last := getattr(layers[-1], "mlp", None), "down_proj"):
            self._replace(last, partial(_only_where_read, layers[-1].mlp.forward, self._places_read))

    def remove(self) -> None:
        self._model.set_attn_implementation("eager")
        while self._replaced:
            del self._replaced.pop().forward

    def passes(self, examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
        return passes(examples, pass_tokens(self._device.torch_device.type, self._device.fused), self.least_shared)

    def run(self, examples: Sequence[Example], objective: Objective, loss_weight: float | None) -> LossOutput:
        return LossOutput.join([self._pass(some, objective, loss_weight) for some in self.passes(examples)])

    def predict(self, examples: Sequence[Example]) -> Callable[[slice], Tensor]:
        hidden, _ = self._body(examples, training=False)
        return lambda rows: self.head.logits(hidden[rows])

    def _pass(self, examples: Sequence[Example], objective: Objective, loss_weight: float | None) -> LossOutput:
        hidden, targets = self._body(examples, training=loss_weight is not None)
        scores, grad = self.head.score(hidden, targets, objective, loss_weight)
        if loss_weight is not None:
            hidden.backward(grad)
        return scores

    def _body(self, examples: Sequence[Example], training: bool) -> tuple[Tensor, Tensor]:
        """hidden[S, D] and targets[S]."""
        batch = PackedBatch.of(examples, self._device.torch_device, self.least_shared)
        self._read = batch.predicting.unique()
        options = {"position_ids": batch.positions, "batch": batch, "native": self._device.fused}
        with torch.set_grad_enabled(training), self._device.autocast():
            body = getattr(self._model, BODY, self._model.base_model)(
                input_ids=batch.inputs, use_cache=False, **options
            )
            return body.last_hidden_state[0].index_select(0, batch.predicting), batch.targets

    def _replace(self, module: Any, forward: Callable[..., Any] | None) -> None:
        if forward:
            module.forward = forward
            self._replaced.add(module)

    def _places_read(self) -> Tensor | None:
        """None while the model writes a sample answer, with its own attention."""
        return self._read if self._model.config._attn_implementation == PACKED else None


def _only_where_read(forward: Callable[[Tensor], Tensor], read: Callable[[], Tensor | None], x: Tensor) -> Tensor:
    if (places := read()) is None:
        return forward(x)
    return torch.zeros_like(x).index_copy_(1, places, forward(x.index_select(1, places)).to(x.dtype))

"""The two paths from examples to losses and gradients: the plain one and the fast one."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from truetune.data.packs import Example
from truetune.engine.attention import PACKED
from truetune.engine.device import Device
from truetune.engine.head import Head
from truetune.engine.linear import fuse_linears
from truetune.engine.objective import Objective, Scores

# Tokens in one forward and backward pass. A CPU is at full speed well before its limit, so a
# longer pass would only hold more activations.
PASS_TOKENS = {"cpu": 384, "mps": 4096, "cuda": 16384}
# A sharded model's method for its layers without the head, which FSDP2 treats as a forward pass.
BODY = "forward_body"


class Path(Protocol):
    name: str

    def passes(self, examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
        """The examples of each forward pass that `run` would make."""

    def run(self, examples: Sequence[Example], objective: Objective, loss_weight: float | None) -> Scores:
        """Scores the examples' supervised tokens, in order. With a `loss_weight`, also adds the
        gradient of that multiple of their summed loss to the trained weights' `.grad`."""


class Predictor(Path, Protocol):
    def predict(self, examples: Sequence[Example]) -> Callable[[slice], Tensor]:
        """Makes one pass, with no gradient. Gives the fp32 logits of any run of its supervised tokens."""


class PlainPath:
    """The model's own eager forward pass, one example at a time."""

    name = "plain"

    def __init__(self, model: PreTrainedModel, device: Device) -> None:
        self._model, self._device = model, device

    def passes(self, examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
        return ([example] for example in examples)

    def run(self, examples: Sequence[Example], objective: Objective, loss_weight: float | None) -> Scores:
        parts = []
        for example in examples:
            logits, targets = self._forward(example, training=loss_weight is not None)
            scores, grad = objective(logits.detach(), targets)
            if loss_weight is not None:
                logits.backward(grad.mul_(loss_weight))
            parts.append(scores)
        return Scores.join(parts)

    def predict(self, examples: Sequence[Example]) -> Callable[[slice], Tensor]:
        [example] = examples
        return self._forward(example, training=False)[0].__getitem__

    def _forward(self, example: Example, training: bool) -> tuple[Tensor, Tensor]:
        """logits[S, V] and targets[S]."""
        inputs, places, targets = _tensors([example], self._device)
        with torch.set_grad_enabled(training), self._device.autocast():
            return self._model(input_ids=inputs, use_cache=False).logits[0, places].float(), targets


class FastPath:
    """Examples end to end with no padding, fused linear layers, and the head on supervised tokens only.

    It changes how `model` computes until `remove` is called.
    """

    name = "fast"

    def __init__(self, model: PreTrainedModel, device: Device) -> None:
        self.head = Head.of(model, device)
        self._model, self._device = model, device
        model.set_attn_implementation(PACKED)
        if model.config._attn_implementation != PACKED:
            raise NotImplementedError("it doesn't use transformers' attention interface")
        self._unfuse = fuse_linears(model, device)

    def remove(self) -> None:
        self._model.set_attn_implementation("eager")
        self._unfuse()

    def passes(self, examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
        return _passes(examples, PASS_TOKENS[self._device.place.type])

    def run(self, examples: Sequence[Example], objective: Objective, loss_weight: float | None) -> Scores:
        return Scores.join([self._pass(some, objective, loss_weight) for some in self.passes(examples)])

    def predict(self, examples: Sequence[Example]) -> Callable[[slice], Tensor]:
        hidden, _ = self._body(examples, training=False)
        return lambda rows: self.head.logits(hidden[rows])

    def _pass(self, examples: Sequence[Example], objective: Objective, loss_weight: float | None) -> Scores:
        hidden, targets = self._body(examples, training=loss_weight is not None)
        scores, grad = self.head.score(hidden, targets, objective, loss_weight)
        if loss_weight is not None:
            hidden.backward(grad)
        return scores

    def _body(self, examples: Sequence[Example], training: bool) -> tuple[Tensor, Tensor]:
        """hidden[S, D] and targets[S]."""
        inputs, places, targets = _tensors(examples, self._device)
        lengths = [len(example.tokens) - 1 for example in examples]
        positions = torch.cat([torch.arange(length) for length in lengths])[None].to(inputs.device)
        with torch.set_grad_enabled(training), self._device.autocast():
            body = getattr(self._model, BODY, self._model.base_model)(
                input_ids=inputs, position_ids=positions, use_cache=False, example_lengths=lengths
            )
            return body.last_hidden_state[0].index_select(0, places), targets


def _tensors(examples: Sequence[Example], device: Device) -> tuple[Tensor, Tensor, Tensor]:
    """inputs[1, T], and the places[S] in them that predict the targets[S].

    An example's last token is only ever a target, so it isn't fed in.
    """
    inputs = np.concatenate([example.tokens[:-1] for example in examples])
    places = np.flatnonzero(np.concatenate([example.supervised[1:] for example in examples]))
    targets = np.concatenate([example.tokens[1:] for example in examples])[places]

    def tensor(values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=device.place)

    return tensor(inputs)[None], tensor(places), tensor(targets)


def _passes(examples: Sequence[Example], limit: int) -> Iterator[Sequence[Example]]:
    """Runs of examples within `limit` tokens. A longer example goes alone."""
    start = tokens = 0
    for place, example in enumerate(examples):
        if tokens and tokens + len(example.tokens) > limit:
            yield examples[start:place]
            start, tokens = place, 0
        tokens += len(example.tokens)
    yield examples[start:]

"""The contract of a forward pass, and the eager one. `packed_forward.py` has the fast one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor, nn

from truetune.data.examples import Example
from truetune.kernels.packed_batch import PackedBatch
from truetune.model.device import Device
from truetune.model.forward.head import Head, IdentityHead

T = TypeVar("T")
CHUNK_LOGITS = {"cpu": 2**23, "mps": 2**25, "cuda": 2**27}  # so that a micro-batch's logits never exist all at once


@dataclass(frozen=True)
class ForwardOutput:
    """A model's predictions of a micro-batch's S supervised tokens, in order, and the way back for a gradient.

    A loss over tokens calls `cross_entropy` or `apply_loss`.
    A loss over whole sequences calls `sequence_logprobs`.
    """

    hidden: Tensor  # [S, D], which `head` turns into logits; with an IdentityHead, the logits[S, V] themselves
    head: Head | IdentityHead
    targets: Tensor  # [S]
    device: Device
    grad_scale: float | None  # multiplies every gradient that is sent back; None if none is wanted
    router_logits: Sequence[tuple[Tensor, ...]] = ()  # if asked for: for each example, each layer's [L - 1, experts]
    other_loss: Tensor | None = None  # a scalar from the same forward pass, whose gradient goes back with the rest

    @torch.no_grad()
    def logits(self, rows: slice) -> Tensor:
        """Returns the fp32 logits of some of the tokens."""
        return self.head.transform.apply(self.head(self.hidden[rows]))

    def chunks(self, scale: int = 1) -> list[slice]:
        """Splits the tokens evenly into chunks of about `scale` times CHUNK_LOGITS logits, or fewer."""
        tokens, limit = len(self.targets), scale * CHUNK_LOGITS[self.hidden.device.type]
        count = -(-tokens * self.head.vocabulary // limit)
        size = -(-tokens // count)
        return [slice(start, start + size) for start in range(0, tokens, size)]

    def apply_loss(self, loss: Callable[[Tensor, slice], T], chunk_scale: int = 1) -> list[T]:
        """Returns `loss(logits, rows)` for each chunk, and in training runs the backward pass, which ends this output.

        `loss` must overwrite its logits with their gradient. That goes through the head while the chunk is at hand.
        """
        transform, grad_scale = self.head.transform, self.grad_scale

        def of_outputs(outputs: Tensor, rows: slice) -> tuple[T, Tensor]:
            logits = transform.apply(outputs)
            slope = None if grad_scale is None else transform.slope(logits)
            return loss(logits, rows), transform.backward(logits, slope, 1.0 if grad_scale is None else grad_scale)

        return self._each_chunk(of_outputs, chunk_scale)

    def cross_entropy(self, chunk_scale: int = 1) -> tuple[Tensor, Tensor]:
        """Does `apply_loss(cross_entropy_in_place)` in one kernel, with no fp32 logits, and joins the results."""
        grad_scale = 1.0 if self.grad_scale is None else self.grad_scale

        def of_outputs(outputs: Tensor, rows: slice) -> tuple[tuple[Tensor, Tensor], Tensor]:
            kernel = self.device.kernels.cross_entropy
            return kernel(outputs, self.targets[rows], self.head.transform, grad_scale), outputs

        losses, likeliest = map(torch.cat, zip(*self._each_chunk(of_outputs, chunk_scale), strict=True))
        return losses, likeliest == self.targets

    @torch.no_grad()
    def _each_chunk(self, of_outputs: Callable[[Tensor, slice], tuple[T, Tensor]], chunk_scale: int) -> list[T]:
        """`of_outputs` takes the head's outputs for some rows, and returns a result and their gradient."""
        results, grad_hidden = [], self.hidden.detach()  # each chunk's gradient takes the place of its rows
        for rows in self.chunks(chunk_scale):
            result, grad = of_outputs(self.head(self.hidden[rows]), rows)
            results.append(result)
            if self.grad_scale is not None:
                grad_hidden[rows] = self.head.backward(self.hidden[rows], grad)
            del grad  # before the next chunk is made, or the layers' gradients
        if self.grad_scale is not None:
            other = [] if self.other_loss is None or not self.other_loss.requires_grad else [self.other_loss]
            scales = [torch.full_like(each, self.grad_scale) for each in other]
            torch.autograd.backward([self.hidden, *other], [grad_hidden, *scales])
        return results

    def cross_entropy_in_place(self, logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        """Returns each token's loss and whether it was predicted, and overwrites `logits` with their gradient."""
        losses, likeliest = self.device.kernels.cross_entropy(logits, self.targets[rows])
        return losses, likeliest == self.targets[rows]

    def logprobs(self) -> Tensor:
        """Returns each target's log-probability, [S], outside autograd."""
        return replace(self, grad_scale=None).sequence_logprobs()[0]

    @torch.no_grad()
    def sequence_logprobs(self, chunk_scale: int = 1) -> tuple[Tensor, Tensor, Callable[[Tensor], None]]:
        """Returns each target's log-probability, whether it was predicted, and a function for the backward pass.

        That takes a loss's gradient[S] with respect to the log-probabilities. A frozen head is run just once: each
        token's gradient goes through it now, and is scaled then.
        """
        is_early = self.grad_scale is not None and self.head.is_frozen
        grad_hidden, results = self.hidden.detach(), []  # each chunk's gradient takes the place of its rows
        for rows in self.chunks(chunk_scale):
            outputs, scale = self.head(self.hidden[rows]), self.grad_scale or 1.0
            results.append(self.device.kernels.cross_entropy(outputs, self.targets[rows], self.head.transform, scale))
            if is_early:
                grad_hidden[rows] = self.head.backward(self.hidden[rows], outputs)
            del outputs

        def backward(grad: Tensor) -> None:
            def scaled(logits: Tensor, rows: slice) -> None:
                self.cross_entropy_in_place(logits, rows)
                logits.mul_(-grad[rows, None])

            if is_early:
                self.hidden.backward(grad_hidden.mul_(-grad[:, None] * bool(self.grad_scale)))
            elif self.grad_scale is not None:
                self.apply_loss(scaled, chunk_scale)

        losses, likeliest = map(torch.cat, zip(*results, strict=True))
        return -losses, likeliest == self.targets, backward


class Forward(ABC):
    """A way to run a model on examples. It keeps no state between calls."""

    name: str  # the "path" of run.json and of messages
    device: Device

    def micro_batches(self, examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
        """Splits a pack's examples into those that one call takes. By default, one at a time."""
        return ([example] for example in examples)

    @abstractmethod
    def __call__(
        self, examples: Sequence[Example], grad_scale: float | None = None, routers: bool = False
    ) -> ForwardOutput:
        """Runs one micro-batch. With a `grad_scale`, it keeps what a backward pass needs. See `router_logits` too."""


class EagerForward(Forward):
    """The model's own forward pass, with eager attention, on one example at a time."""

    name = "plain"

    def __init__(self, module: nn.Module, device: Device) -> None:
        self._module, self.device = module, device

    def __call__(
        self, examples: Sequence[Example], grad_scale: float | None = None, routers: bool = False
    ) -> ForwardOutput:
        batches = [PackedBatch.of([example], self.device.torch_device) for example in examples]
        with torch.set_grad_enabled(grad_scale is not None), self.device.autocast():
            outputs = [self._module(input_ids=each.inputs, use_cache=False) for each in batches]
            parts = [output.logits[0, each.predicting] for output, each in zip(outputs, batches, strict=True)]
            logits, targets = torch.cat(parts).float(), torch.cat([each.targets for each in batches])
        routed = [output.router_logits for output in outputs if routers]
        return ForwardOutput(logits, IdentityHead(logits.shape[-1]), targets, self.device, grad_scale, routed)

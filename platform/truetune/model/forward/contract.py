"""The interface of a forward pass (`Forward` and `ForwardOutput`), and the eager one. `packed.py` has the fast one."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from truetune.data.examples import Example
from truetune.kernels.logits import LogitTransform
from truetune.kernels.packed_batch import PackedBatch
from truetune.model.device import Device
from truetune.model.forward.head import Head, IdentityHead
from truetune.model.vision.sight import Sight, own_inputs
from truetune.model.weights.score_head import has_head

T = TypeVar("T")
# The head computes about this many logits at a time, so that a micro-batch's logits are never all in memory.
CHUNK_LOGITS = {"cpu": 2**23, "mps": 2**25, "cuda": 2**27}


@dataclass(frozen=True)
class ForwardOutput:
    """The result of a forward pass on a micro-batch, from which a loss gets logits and runs the backward pass.

    It holds the hidden states that predict the S supervised tokens, in order, and computes their logits a chunk at a
    time. A loss over tokens calls `cross_entropy` or `apply_loss`, and a loss over whole sequences calls
    `sequence_logprobs`. In training these overwrite `hidden` with its gradient, so an output can be used only once.
    """

    hidden: Tensor  # [S, D], which `head` turns into logits; with an IdentityHead, the logits[S, V] themselves
    head: Head | IdentityHead
    targets: Tensor  # [S]
    device: Device
    grad_scale: float | None  # multiplies every gradient; None if there is to be no backward pass
    router_logits: Sequence[tuple[Tensor, ...]] = ()  # if asked for: for each example, each layer's [L - 1, experts]
    other_loss: Tensor | None = None  # a scalar from the same forward pass, backpropagated along with the loss

    @torch.no_grad()
    def logits(self, rows: slice) -> Tensor:
        """Returns the fp32 logits of the supervised tokens in `rows`, outside autograd."""
        return self.head.transform.apply(self.head(self.hidden[rows]))

    def at_temperature(self, temperature: float) -> "ForwardOutput":
        """Returns the output with its logits divided by a temperature."""
        head, transform = copy.copy(self.head), self.head.transform
        tempered = LogitTransform(
            scale=transform.scale / temperature, cap=transform.cap and transform.cap / temperature
        )
        vars(head)["transform"] = tempered
        return replace(self, head=head)

    def chunks(self, scale: int = 1) -> list[slice]:
        """Splits the tokens evenly into chunks of about `scale` times CHUNK_LOGITS logits, or fewer."""
        tokens = len(self.targets)
        limit = scale * CHUNK_LOGITS[self.hidden.device.type]
        count = math.ceil(tokens * self.head.vocabulary / limit)
        size = math.ceil(tokens / count)
        return [slice(start, start + size) for start in range(0, tokens, size)]

    def apply_loss(
        self, loss: Callable[[Tensor, slice], T], chunk_scale: int = 1, chunks: list[slice] | None = None
    ) -> list[T]:
        """Calls `loss(logits, rows)` on each chunk of tokens and returns the results. In training, also backpropagates.

        `loss` must overwrite `logits` with the loss's gradient with respect to them. That gradient goes back through
        the head at once, so only one chunk's logits exist at a time. `chunk_scale` multiplies the size of a chunk, and
        a loss that needs certain tokens together passes its own `chunks`.
        """
        transform = self.head.transform
        grad_scale = self.grad_scale

        def of_outputs(outputs: Tensor, rows: slice) -> tuple[T, Tensor]:
            logits = transform.apply(outputs)
            slope = None if grad_scale is None else transform.slope(logits)
            return loss(logits, rows), transform.backward(logits, slope, 1.0 if grad_scale is None else grad_scale)

        return self._each_chunk(of_outputs, chunks or self.chunks(chunk_scale))

    def cross_entropy(self, chunk_scale: int = 1) -> tuple[Tensor, Tensor]:
        """Returns each target's loss, [S], and whether it was the likeliest token. In training, also backpropagates.

        It computes what `apply_loss(cross_entropy_in_place)` would, in one kernel that needs no fp32 copy of the
        logits.
        """

        def kernel(outputs: Tensor, rows: slice, grad_scale: float) -> tuple[Tensor, Tensor]:
            return self.device.kernels.cross_entropy(outputs, self.targets[rows], self.head.transform, grad_scale)

        losses, likeliest = map(torch.cat, zip(*self.apply_kernel(kernel, chunk_scale), strict=True))
        return losses, likeliest == self.targets

    def apply_kernel(self, kernel: Callable[[Tensor, slice, float], T], chunk_scale: int = 1) -> list[T]:
        """Does what `apply_loss` does, for a `kernel(outputs, rows, grad_scale)` that takes the head's own outputs.

        The kernel applies `head.transform` itself, and overwrites `outputs` with their gradient times `grad_scale`.
        """
        scale = 1.0 if self.grad_scale is None else self.grad_scale
        return self._each_chunk(lambda outputs, rows: (kernel(outputs, rows, scale), outputs), self.chunks(chunk_scale))

    @torch.no_grad()
    def _each_chunk(self, of_outputs: Callable[[Tensor, slice], tuple[T, Tensor]], chunks: list[slice]) -> list[T]:
        """Runs the head and `of_outputs` on each chunk and returns the results. In training, also backpropagates.

        `of_outputs(outputs, rows)` takes the head's outputs for a chunk, and returns a result and the outputs'
        gradient.
        """
        results = []
        grad_hidden = self.hidden.detach()  # shares memory: each chunk's gradient overwrites its hidden states
        for rows in chunks:
            result, grad = of_outputs(self.head(self.hidden[rows]), rows)
            results.append(result)
            if self.grad_scale is not None:
                grad_hidden[rows] = self.head.backward(self.hidden[rows], grad)
            del grad  # free it before the next chunk's outputs, or the layers' gradients, are allocated
        if self.grad_scale is not None:
            self._backward(grad_hidden)
        return results

    def _backward(self, grad_hidden: Tensor) -> None:
        """Runs the layers' backward pass, from the gradient of `hidden` and from any `other_loss`."""
        tensors, grads = [self.hidden], [grad_hidden]
        if self.other_loss is not None and self.other_loss.requires_grad:
            tensors.append(self.other_loss)
            grads.append(torch.full_like(self.other_loss, self.grad_scale or 0.0))
        torch.autograd.backward(tensors, grads)

    def cross_entropy_in_place(self, logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        """Returns each target's loss and whether it was the likeliest. Overwrites `logits` with their gradient."""
        losses, likeliest = self.device.kernels.cross_entropy(logits, self.targets[rows])
        return losses, likeliest == self.targets[rows]

    def logprobs(self) -> Tensor:
        """Returns each target's log-probability, [S], outside autograd."""
        return replace(self, grad_scale=None).sequence_logprobs()[0]

    @torch.no_grad()
    def sequence_logprobs(self, chunk_scale: int = 1) -> tuple[Tensor, Tensor, Callable[[Tensor], None]]:
        """Returns each target's log-probability, whether it was the likeliest token, and a `backward` function.

        Call `backward(grad)` with the loss's gradient[S] with respect to the log-probabilities.

        A trained head runs a second time in `backward`. A frozen head runs only once: each token's gradient goes back
        through it now, and `backward` only scales the result by `grad`.
        """
        head_runs_once = self.grad_scale is not None and self.head.is_frozen
        results = []
        grad_hidden = self.hidden.detach()  # shares memory: each chunk's gradient overwrites its hidden states
        scale = self.grad_scale or 1.0
        for rows in self.chunks(chunk_scale):
            outputs = self.head(self.hidden[rows])
            results.append(self.device.kernels.cross_entropy(outputs, self.targets[rows], self.head.transform, scale))
            if head_runs_once:
                grad_hidden[rows] = self.head.backward(self.hidden[rows], outputs)
            del outputs

        def backward(grad: Tensor) -> None:
            def scaled(logits: Tensor, rows: slice) -> None:
                self.cross_entropy_in_place(logits, rows)
                logits.mul_(-grad[rows, None])

            if head_runs_once:
                # `grad_hidden` already includes the gradient scale, unless that is 0, as it is in a filler.
                remaining_scale = 1 if self.grad_scale else 0
                self._backward(grad_hidden.mul_(-grad[:, None] * remaining_scale))
            elif self.grad_scale is not None:
                self.apply_loss(scaled, chunk_scale)

        losses, likeliest = map(torch.cat, zip(*results, strict=True))
        return -losses, likeliest == self.targets, backward


class Forward(ABC):
    """A way to run a model on examples. It keeps no state between calls."""

    name: str  # what run.json and messages call this forward pass's "path", such as "fast" or "plain"
    device: Device

    def micro_batches(self, examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
        """Splits a pack's examples into micro-batches, one for each call. By default, each example is on its own."""
        return ([example] for example in examples)

    @abstractmethod
    def __call__(
        self, examples: Sequence[Example], grad_scale: float | None = None, routers: bool = False
    ) -> ForwardOutput:
        """Runs the model on one micro-batch.

        With a `grad_scale`, the output can run a backward pass, whose gradients are multiplied by that scale. With
        `routers`, the output includes the `router_logits` of a mixture of experts.
        """


class EagerForward(Forward):
    """The model's own forward pass, with eager attention, on one example at a time."""

    name = "plain"

    def __init__(self, module: nn.Module, device: Device, sight: Sight | None = None) -> None:
        self._module: Any = module
        self._sight = sight
        self.device = device.for_eager_model()

    def __call__(
        self, examples: Sequence[Example], grad_scale: float | None = None, routers: bool = False
    ) -> ForwardOutput:
        batches = [PackedBatch.of([example], self.device.torch_device) for example in examples]
        with torch.set_grad_enabled(grad_scale is not None), self.device.autocast():
            outputs = [self._run(example, each.inputs) for example, each in zip(examples, batches, strict=True)]
            parts = [output.logits[0, each.predicting] for output, each in zip(outputs, batches, strict=True)]
            logits = torch.cat(parts).float()
            targets = torch.cat([each.targets for each in batches])
        routed = [output.router_logits for output in outputs] if routers else []
        return ForwardOutput(logits, IdentityHead(logits.shape[-1]), targets, self.device, grad_scale, routed)

    def _run(self, example: Example, tokens: Tensor) -> Any:
        """Returns the model's output, with logits for every token."""
        inputs = {"input_ids": tokens, "use_cache": False} | own_inputs(self._sight, example.images, tokens)
        if not has_head(self._module):
            return self._module(**inputs)
        seen: list[Tensor] = []  # the model itself returns only one token's
        with self._module.get_output_embeddings().register_forward_hook(lambda _, __, logits: seen.append(logits)):
            output = self._module(**inputs)
        output.logits = seen[0] + 0 * output.logits.sum()  # FSDP2 begins its backward pass at the model's own output
        return output

"""Takes the fast path only after it has given the plain path's numbers on this model and device."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from truetune.data.packs import Example
from truetune.data.prefixes import LEAST_SHARED
from truetune.data.randomness import key
from truetune.engine.device import Device
from truetune.engine.forward import FastPath, Path, PlainPath
from truetune.engine.head import Head
from truetune.engine.model import Network
from truetune.engine.objective import cross_entropy
from truetune.engine.shards import fill, local, whole
from truetune.engine.sums import sum_over_workers
from truetune.errors import first_line

LENGTHS = (13, 6, 9, 7)
SHARED = (0, 0, 4, 3)  # tokens that each has in common with the one before
NO_INPUTS = torch.empty(0, dtype=torch.int64), torch.empty(0, 0)
# Relative error in the losses. Gradients get ten times as much.
TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 1e-2, "bf16": 3e-2}


class Disproved(Exception):
    """Why the fast path can't be trusted with a model."""


@dataclass(frozen=True)
class _Outcome:
    losses: Tensor
    inputs: Tensor  # [T]
    input_gradient: Tensor  # [T, D]
    gradient_norms: Tensor

    @property
    def token_gradient(self) -> Tensor:
        """For each distinct token, since a shared prefix takes the gradients of all its examples."""
        tokens, places = self.inputs.unique(return_inverse=True)
        return torch.zeros(len(tokens), self.input_gradient.shape[1]).index_add_(0, places, self.input_gradient)


def choose_path(network: Network, device: Device, longest: int) -> tuple[FastPath | PlainPath, str | None]:
    """The fastest path that is right, and why not a faster one. `longest` is the longest example's length.

    Every worker calls it, and all take the same path.
    """
    plain = PlainPath(network.model, device)
    examples = _examples(network.model, longest)
    tolerance = TOLERANCES["tf32" if (device.place.type, device.precision) == ("cuda", "fp32") else device.precision]

    def prove(least_shared: int | None) -> FastPath:
        _check_lengths(network.model, longest)
        _check_head(network.model, Head.of(network.model, device), tolerance)
        with ExitStack() as on_failure:
            on_failure.callback((fast := FastPath(network.model, device, least_shared)).remove)
            actual = _measure(fast, network, examples)
            _agree("losses", actual.losses, expected.losses, tolerance)
            _agree("input gradients", actual.token_gradient, expected.token_gradient, 10 * tolerance)
            _agree("weight gradients", actual.gradient_norms, expected.gradient_norms, 10 * tolerance)
            _check_isolation(fast, network, examples)
            on_failure.pop_all()
        fast.least_shared = least_shared and LEAST_SHARED
        return fast

    reason = None
    with _on_trial(network):
        expected = _measure(plain, network, examples)
        for least_shared in (2, None):
            try:
                return prove(least_shared), reason
            except (Disproved, NotImplementedError) as error:
                reason = first_line(error)
            except (torch.OutOfMemoryError, torch.distributed.DistError):  # no verdict on the path
                raise
            except Exception as error:  # a model can fail in any way when it's called in a way it doesn't expect
                reason = f"its packed forward pass raised {type(error).__name__}: {first_line(error)}"
            network.reshard()
    return plain, reason


def _examples(model: PreTrainedModel, longest: int) -> list[Example]:
    """The same on every worker. Each has a prompt of two tokens."""
    vocabulary, tokens, examples = model.config.get_text_config().vocab_size, list[int](), []
    for i, (length, shared) in enumerate(zip(LENGTHS, SHARED, strict=True)):
        tokens = [*tokens[:shared], *(key("proof", i, j) % vocabulary for j in range(shared, length))][:longest]
        examples.append(Example("", np.array(tokens), np.arange(len(tokens)) >= 2))
    return examples


@contextmanager
def _on_trial(network: Network) -> Iterator[None]:
    """Turns dropout off, and fills LoRA's zero matrices, which would hide any fault in its matmuls."""
    zeros = [weight for weight in network.trained.values() if network.adapter and not whole(weight).any()]
    generator = torch.Generator().manual_seed(0)
    network.model.eval()
    for weight in zeros:
        fill(weight, torch.randn(weight.shape, generator=generator) * 0.02)
    try:
        yield
    finally:
        network.reshard()
        for weight in zeros:
            local(weight).data.zero_()
        network.model.zero_grad()


def _measure(path: Path, network: Network, examples: list[Example], first_counts: bool = True) -> _Outcome:
    """Runs the examples forward and backward. Without `first_counts`, the first one adds no loss."""
    if not first_counts:
        examples = [Example("", examples[0].tokens, np.zeros_like(examples[0].supervised)), *examples[1:]]
    probes: list[tuple[Tensor, Tensor]] = []

    def add_probe(_module: object, inputs: tuple[Tensor, ...], embedded: Tensor) -> Tensor:
        probes.append((inputs[0], probe := torch.zeros_like(embedded, requires_grad=True)))
        return embedded + probe

    for weight in network.trained.values():
        weight.grad = None
    with network.model.get_input_embeddings().register_forward_hook(add_probe):
        losses = path.run(examples, cross_entropy, loss_weight=1.0).losses
    found = [(ids.flatten(), probe.grad.flatten(0, -2).float()) for ids, probe in probes if probe.grad is not None]
    inputs, gradient = (torch.cat(parts).cpu() for parts in zip(*found or [NO_INPUTS], strict=True))
    norms = [0.0 if weight.grad is None else float(whole(weight.grad.norm())) for weight in network.trained.values()]
    return _Outcome(losses, inputs, gradient, torch.tensor(norms))


def _agree(what: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    error, size = float((actual.float() - expected.float()).norm()), float(expected.float().norm())
    if _on_any_worker(not error <= tolerance * size):
        raise Disproved(f"its {what} differ from the eager model's by {error / (size or 1):.1e}")


def _on_any_worker(fault: bool) -> bool:
    return any(sum_over_workers([fault]))


def _check_isolation(fast: FastPath, network: Network, examples: list[Example]) -> None:
    """A leak can be too faint to see in the losses until training feeds it, but its gradient isn't zero."""
    gradient = _measure(fast, network, examples, first_counts=False).input_gradient
    if _on_any_worker(bool(gradient[: len(examples[0].tokens) - 1].any())):
        raise Disproved("the examples of a pack would see each other")


@torch.no_grad()
def _check_head(model: PreTrainedModel, head: Head, tolerance: float) -> None:
    """Sends large logits through the model's last lines, where small ones would hide a soft cap."""
    ramp = torch.linspace(-100, 100, head.layer.out_features, device=head.device.place)
    with head.layer.register_forward_hook(lambda _module, _inputs, logits: ramp.expand_as(logits).clone()):
        inputs = torch.zeros((1, 2), dtype=torch.int64, device=head.device.place)
        expected = model(input_ids=inputs, use_cache=False).logits[0, 0]
    _agree("scaled logits", head.finish(ramp), expected, tolerance)


def _check_lengths(model: PreTrainedModel, longest: int) -> None:
    """Rules out what differs only in long examples, which the proof's short ones can't show."""
    config = model.config.get_text_config()
    if longest > (getattr(config, "attention_chunk_size", None) or longest):
        raise Disproved("its attention works in chunks that are shorter than the longest example")
    if getattr(config, "attn_temperature_tuning", False):
        raise Disproved("its attention is scaled by a token's place in the pass")
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if settings.get("rope_type") in ("dynamic", "longrope"):
            limit = settings.get("original_max_position_embeddings") or config.max_position_embeddings
            if longest > limit:
                raise Disproved("its rotary embedding would change with a pack's longest example")

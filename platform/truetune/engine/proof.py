"""Takes the fast path only after it has given the plain path's numbers on this model and device."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from truetune.data.packs import Example
from truetune.data.plan import key
from truetune.engine.device import Device
from truetune.engine.forward import FastPath, Path, PlainPath
from truetune.engine.head import Head
from truetune.engine.model import Network
from truetune.engine.objective import cross_entropy
from truetune.engine.shards import fill, local, whole
from truetune.engine.sums import sum_over_workers
from truetune.errors import first_line

LENGTHS = (13, 6, 9)
# Relative error in the losses. Gradients get ten times as much.
TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 1e-2, "bf16": 3e-2}


class Disproved(Exception):
    """Why the fast path can't be trusted with a model."""


@dataclass(frozen=True)
class _Outcome:
    losses: Tensor
    input_gradient: Tensor
    gradient_norms: Tensor


def choose_path(network: Network, device: Device, longest: int) -> tuple[FastPath | PlainPath, str | None]:
    """The fast path, or the plain one and the reason. `longest` is the longest example's length.

    Every worker calls it, and all take the same path.
    """
    plain = PlainPath(network.model, device)
    examples = _examples(network.model, longest)
    tolerance = TOLERANCES["tf32" if (device.place.type, device.precision) == ("cuda", "fp32") else device.precision]
    with _on_trial(network), ExitStack() as on_failure:
        expected = _measure(plain, network, examples)
        try:
            _check_lengths(network.model, longest)
            _check_head(network.model, Head.of(network.model, device), tolerance)
            fast = FastPath(network.model, device)
            on_failure.callback(fast.remove)
            actual = _measure(fast, network, examples)
            _agree("losses", actual.losses, expected.losses, tolerance)
            _agree("input gradients", actual.input_gradient, expected.input_gradient, 10 * tolerance)
            _agree("weight gradients", actual.gradient_norms, expected.gradient_norms, 10 * tolerance)
            _check_isolation(fast, network, examples)
        except (Disproved, NotImplementedError) as error:
            return plain, first_line(error)
        except (torch.OutOfMemoryError, torch.distributed.DistError):  # no verdict on the path
            raise
        except Exception as error:  # a model can fail in any way when it's called in a way it doesn't expect
            return plain, f"its packed forward pass raised {type(error).__name__}: {first_line(error)}"
        on_failure.pop_all()
    return fast, None


def _examples(model: PreTrainedModel, longest: int) -> list[Example]:
    """The same on every worker. Each has a prompt of two tokens."""
    vocabulary = model.config.get_text_config().vocab_size
    lengths = [min(length, longest) for length in LENGTHS]
    return [
        Example("", np.array([key("proof", i, j) % vocabulary for j in range(length)]), np.arange(length) >= 2)
        for i, length in enumerate(lengths)
    ]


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
    probes: list[Tensor] = []

    def add_probe(_module: object, _inputs: object, embedded: Tensor) -> Tensor:
        probes.append(torch.zeros_like(embedded, requires_grad=True))
        return embedded + probes[-1]

    for weight in network.trained.values():
        weight.grad = None
    with network.model.get_input_embeddings().register_forward_hook(add_probe):
        losses = path.run(examples, cross_entropy, loss_weight=1.0).losses
    gradients = [probe.grad.flatten(0, -2) for probe in probes if probe.grad is not None]
    norms = [0.0 if weight.grad is None else float(whole(weight.grad.norm())) for weight in network.trained.values()]
    return _Outcome(losses, torch.cat(gradients) if gradients else torch.empty(0), torch.tensor(norms))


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
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if settings.get("rope_type") in ("dynamic", "longrope"):
            limit = settings.get("original_max_position_embeddings") or config.max_position_embeddings
            if longest > limit:
                raise Disproved("its rotary embedding would change with a pack's longest example")

"""The parity check: a model trains packed only after that has given its own eager losses and gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from truetune.data.examples import Example
from truetune.data.randomness import key
from truetune.distributed.group import Group
from truetune.distributed.shards import fill, local, whole
from truetune.errors import first_line
from truetune.kernels.table import LAYER_KERNELS
from truetune.model.device import Device, fallback_warning
from truetune.model.forward.contract import EagerForward, Forward
from truetune.model.forward.fused_linear import dropout_mask
from truetune.model.forward.head import Head
from truetune.model.forward.obstacles import FAST, PLAIN, UNPACKED, UNSHARED, known_obstacle
from truetune.model.forward.packed import PackedForward
from truetune.model.forward.passed_checks import PassedCheck
from truetune.model.weights.loading import LoadedModel

# Each probe example's length, and how many of its tokens it shares with the one before.
SHORT = ((13, 0), (6, 0), (9, 4), (7, 3))
LONG = ((136, 0), (76, 70))  # past the tiles of 64 and 128 that kernels work in; repeated where examples are shorter
# The relative error that is allowed in losses. The inputs' gradient gets 10 times as much, and each weight's 20.
TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 1e-2, "bf16": 3e-2}


class ParityError(Exception):
    """Why the packed forward pass can't be trusted with a model."""


@dataclass(frozen=True)
class _Measurement:
    losses: Tensor  # [S]
    inputs: Tensor  # [T]
    input_gradient: Tensor  # [T, D]
    weight_gradients: dict[str, Tensor]  # this worker's rows, each projected by `_project`

    @property
    def token_gradient(self) -> Tensor:
        """The input gradient summed by token id, since a shared prefix gets that of all its examples."""
        tokens, indices = self.inputs.unique(return_inverse=True)
        return torch.zeros(len(tokens), self.input_gradient.shape[1]).index_add_(0, indices, self.input_gradient)


def choose_forward(
    model: LoadedModel, device: Device, longest: int, warn: Callable[[str], object] = print, name: object = None
) -> tuple[Forward, str | None]:
    """Returns the fastest forward pass that passes the check, and why a faster one didn't.

    If kernels are at fault, it goes without those alone, and warns. `longest` is the length of the job's longest
    example. Every worker calls it, and all get the same answer. With a `name` that identifies the model and how it
    is loaded, a clean pass is remembered.
    """
    obstacle, paths = known_obstacle(model.module, longest), [FAST, UNSHARED, UNPACKED]
    reason = obstacle.reason if obstacle else None
    if obstacle and obstacle.path == PLAIN:
        return EagerForward(model.module, device), reason
    paths = paths[paths.index(obstacle.path) if obstacle else 0 :]
    passed = PassedCheck.of(name, device.environment, paths[0], min(longest, LONG[0][0])) if name else None
    if passed and not model.placement.group.any(not passed.exists()):
        return PackedForward(model, device, paths[0]), reason
    own = list(filter(device.kernels.has_own, LAYER_KERNELS))
    with _probing(model):
        check = _Check(model, device, longest)
        for path in paths:
            failure, faults = check.failure(device, path), dict[str, str]()
            if failure and own and not check.failure(device.without(own), path):
                for index, name in enumerate(own):  # each joins those that have passed
                    if fault := check.failure(device.without([*faults, *own[index + 1 :]]), path):
                        faults[name] = fault
                        warn(fallback_warning(name, fault))
                failure = None
            if not failure:
                if passed and path == paths[0] and not faults:
                    passed.record()
                return PackedForward(model, device.without(faults), path), reason
            reason = failure
    return EagerForward(model.module, device), reason


class _Check:
    """The probes, and what the eager model gives for them."""

    def __init__(self, model: LoadedModel, device: Device, longest: int) -> None:
        is_tf32 = (device.torch_device.type, device.precision) == ("cuda", "fp32")
        self._model, self._tolerance = model, TOLERANCES["tf32" if is_tf32 else device.precision]
        # They are judged apart, or the long ones would dilute a fault in the first few tokens.
        self._probes = [_probes(model.module, shapes, longest) for shapes in (SHORT, LONG * -(-LONG[0][0] // longest))]
        self._expected = [_measure(EagerForward(model.module, device), model, examples) for examples in self._probes]

    def failure(self, device: Device, path: str) -> str | None:
        """Returns how the packed forward pass fails with the device's kernels, if it does."""
        try:
            self._run(device, path)
            return None
        except (ParityError, NotImplementedError) as error:
            reason = first_line(error)
        except (torch.OutOfMemoryError, torch.distributed.DistError):  # these say nothing about parity
            raise
        except Exception as error:  # a model can fail in any way when it's called in a way it doesn't expect
            reason = f"its packed forward pass raised {type(error).__name__}: {first_line(error)}"
        self._model.placement.release()
        return reason

    def _run(self, device: Device, path: str) -> None:
        model, short = self._model, self._probes[0]
        _check_head(model.module, Head(model.module, device), self._tolerance, model.placement.group)
        packed = PackedForward(model, device, path, least_shared=2)  # it shares even the probes' short prefixes
        try:
            if path != UNPACKED:
                _check_isolation(packed, model, short)
            for examples, expected in zip(self._probes, self._expected, strict=True):
                _compare(_measure(packed, model, examples), expected, self._tolerance, model.placement.group)
            _check_dropout(packed, model, short, self._tolerance)
        finally:
            packed.remove()


def _probes(module: PreTrainedModel, shapes: tuple[tuple[int, int], ...], longest: int) -> list[Example]:
    """Returns examples of hashed tokens, cut to `longest`."""
    vocabulary, tokens, examples = module.config.get_text_config().vocab_size, list[int](), []
    for i, (length, shared) in enumerate(shapes):
        tokens = tokens[:shared] + [key("parity", i, j) % vocabulary for j in range(shared, length)]
        prompt = max(2, min(length, longest) // 8)
        examples.append(Example("", np.array(tokens[:longest]), np.arange(min(length, longest)) >= prompt))
    return examples


@contextmanager
def _probing(model: LoadedModel) -> Iterator[None]:
    """Turns dropout off, and fills LoRA's zero matrices, which would hide any fault in its matmuls."""
    zeros = [weight for weight in model.trained.values() if model.adapter and not whole(weight).any()]
    generator = torch.Generator().manual_seed(0)
    model.module.eval()
    for weight in zeros:
        fill(weight, torch.randn(weight.shape, generator=generator) * 0.02)
    try:
        yield
    finally:
        model.placement.release()
        for weight in zeros:
            local(weight).data.zero_()
        model.module.zero_grad()


def _measure(forward: Forward, model: LoadedModel, examples: list[Example]) -> _Measurement:
    """Runs the examples forward and backward, from a fixed seed."""
    probes: list[tuple[Tensor, Tensor]] = []

    def add_probe(_module: object, inputs: tuple[Tensor, ...], embedded: Tensor) -> Tensor:
        probes.append((inputs[0], torch.zeros_like(embedded, requires_grad=True)))
        return embedded + probes[-1][1]

    for weight in model.trained.values():
        weight.grad = None
    torch.manual_seed(0)
    with model.module.get_input_embeddings().register_forward_hook(add_probe):
        outputs = (forward(some, grad_scale=1.0) for some in forward.micro_batches(examples))
        losses = torch.cat([output.cross_entropy()[0] for output in outputs])
    found = [(ids.flatten(), probe.grad.flatten(0, -2).float()) for ids, probe in probes if probe.grad is not None]
    found = found or [(torch.empty(0, dtype=torch.int64), torch.empty(0, 0))]  # a model that bypasses its embedding
    inputs, gradient = (torch.cat(parts).cpu() for parts in zip(*found, strict=True))
    return _Measurement(losses, inputs, gradient, {name: _project(w.grad) for name, w in model.trained.items()})


def _project(gradient: Tensor | None) -> Tensor:
    """Multiplies gradient[..., N] by a fixed random [N, 4], which keeps any fault and little of the memory."""
    if gradient is None:
        return torch.zeros(())
    rows = local(gradient).float()
    if rows.ndim > 1:
        width = rows.shape[-1]
        rows = rows @ torch.randn(width, 4, generator=torch.Generator().manual_seed(0)).to(rows.device) / 2
    return rows.cpu()


def _compare(actual: _Measurement, expected: _Measurement, tolerance: float, group: Group, when: str = "") -> None:
    _require_close(f"losses{when}", actual.losses, expected.losses, tolerance, group)
    _require_close(f"input gradients{when}", actual.token_gradient, expected.token_gradient, 10 * tolerance, group)
    if not expected.weight_gradients:  # a teacher
        return
    pairs = zip(actual.weight_gradients.values(), expected.weight_gradients.values(), strict=True)
    squares = torch.tensor([[(ours - theirs).square().sum(), theirs.square().sum()] for ours, theirs in pairs])
    errors, norms = group.all_reduce(squares).sqrt().T
    # Each weight is judged by itself, with a floor: the true gradient of some, such as a key's bias, is zero.
    errors = errors / (norms + 0.1 * norms[norms > 0].median().nan_to_num(1))
    if not errors.max() <= 20 * tolerance:
        name = list(expected.weight_gradients)[int(errors.argmax())]
        raise ParityError(f"its gradient of {name}{when} differs from the eager model's by {errors.max():.1e}")


def _require_close(what: str, actual: Tensor, expected: Tensor, tolerance: float, group: Group) -> None:
    error, norm = float((actual.float() - expected.float()).norm()), float(expected.float().norm())
    if group.any(not error <= tolerance * norm):
        raise ParityError(f"its {what} differ from the eager model's by {error / (norm or 1):.1e}")


def _check_isolation(packed: PackedForward, model: LoadedModel, examples: list[Example]) -> None:
    """Requires that an example with no loss gets no gradient. A leak can be too faint to show in the losses."""
    first = replace(examples[0], supervised=np.zeros_like(examples[0].supervised))
    gradient = _measure(packed, model, [first, *examples[1:]]).input_gradient
    if model.placement.group.any(gradient[: len(first.tokens) - 1].any()):
        raise ParityError("the examples of a pack would see each other")


class _SameMaskDropout(nn.Module):
    """Draws the fused LoRA layer's mask. Since it is no `nn.Dropout`, that layer leaves the work to PEFT."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        keep, keep_prob = dropout_mask(x, self.p)
        return x * keep / keep_prob


def _check_dropout(packed: PackedForward, model: LoadedModel, examples: list[Example], tolerance: float) -> None:
    """Compares the fused LoRA layers with PEFT's own, with dropout on and the same masks."""
    layers: list[Any] = [module for module in model.module.modules() if hasattr(module, "lora_dropout")]
    layers = [layer for layer in layers if isinstance(layer.lora_dropout["default"], nn.Dropout)]
    dropouts = {layer.train(): layer.lora_dropout["default"] for layer in layers}
    try:
        if dropouts:
            actual = _measure(packed, model, examples)
            for layer, dropout in dropouts.items():
                layer.lora_dropout["default"] = _SameMaskDropout(dropout.p)
            _compare(actual, _measure(packed, model, examples), tolerance, model.placement.group, " under dropout")
    finally:
        for layer, dropout in dropouts.items():
            layer.lora_dropout["default"] = dropout
        model.module.eval()


@torch.no_grad()
def _check_head(module: PreTrainedModel, head: Head, tolerance: float, group: Group) -> None:
    """Sends large logits through the model's last lines, where small ones would hide a soft cap."""
    ramp = torch.linspace(-100, 100, head.layer.out_features, device=head.device.torch_device)
    inputs = torch.zeros((1, 2), dtype=torch.int64, device=head.device.torch_device)
    with (
        head.module.register_forward_hook(lambda _, __, logits: ramp.expand_as(logits).clone()),
        head.device.autocast(),
    ):
        expected = module(input_ids=inputs, use_cache=False).logits[0, 0]
    _require_close("scaled logits", head.transform.apply(ramp), expected, tolerance, group)

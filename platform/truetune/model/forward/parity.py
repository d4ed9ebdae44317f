"""The parity check, which chooses a model's forward pass before training.

It runs a few made-up examples, called probes, through both the packed forward pass and the model's own eager one. The
packed pass is used only if the losses and gradients agree.
"""

import math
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
from truetune.job.model_head import LAYER
from truetune.kernels.table import LAYER_KERNELS
from truetune.model.device import Device, fallback_warning
from truetune.model.forward.contract import EagerForward, Forward, ForwardOutput
from truetune.model.forward.fused_linear import dropout_mask
from truetune.model.forward.head import Head
from truetune.model.forward.obstacles import FAST, PLAIN, UNPACKED, UNSHARED, known_obstacle
from truetune.model.forward.packed import PackedForward
from truetune.model.forward.passed_checks import PassedCheck
from truetune.model.forward.prepared_weights import PreparedWeights
from truetune.model.vision.probes import with_images
from truetune.model.vision.sight import Sight
from truetune.model.weights.loading import LoadedModel
from truetune.model.weights.score_head import has_head

# Two sets of probes. Each pair is a probe's length, and how many tokens it shares with the previous probe.
SHORT = ((13, 0), (6, 0), (9, 4), (7, 3))
LONG = ((136, 0), (76, 70))  # longer than the tiles of 64 and 128 tokens that kernels work in
# The relative error allowed in losses. The input gradient is allowed 10 times as much, and each weight's 20 times.
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 3e-2}


class ParityError(Exception):
    """The packed forward pass disagrees with the eager model. The message says how."""


@dataclass(frozen=True)
class _Measurement:
    """The losses and gradients that one forward pass gives for a set of probes."""

    losses: Tensor  # [S]
    inputs: Tensor  # [T], the token ids
    input_gradient: Tensor  # [T, D], with respect to the tokens' embeddings
    weight_gradients: dict[str, Tensor]  # this worker's rows, each projected by `_project`

    @property
    def token_gradient(self) -> Tensor:
        """The input gradient, summed for each token id.

        This makes the passes comparable: the packed pass has a shared prefix once, with all its examples' gradients
        added up, and the eager pass has it once for each example.
        """
        tokens, indices = self.inputs.unique(return_inverse=True)
        return torch.zeros(len(tokens), self.input_gradient.shape[1]).index_add_(0, indices, self.input_gradient)


def choose_forward(
    model: LoadedModel, device: Device, longest: int, warn: Callable[[str], object] = print, name: object = None
) -> tuple[Forward, str | None]:
    """Returns the fastest forward pass that passes the parity check, and the reason if that isn't the fast path.

    If only some kernels are at fault, they are replaced with torch's and `warn` is called for each. `longest` is the
    length of the job's longest example. `name` identifies the model and how it was loaded; if it is given, a check with
    no failure is remembered, and skipped the next time. Every worker must call this, and all get the same answer.
    """
    obstacle = known_obstacle(model.module, longest)
    reason = obstacle.reason if obstacle else None
    if obstacle and obstacle.path == PLAIN:
        return EagerForward(model.module, device, model.sight), reason
    paths = [FAST, UNSHARED, UNPACKED]
    if obstacle:
        paths = paths[paths.index(obstacle.path) :]
    passed = PassedCheck.of(name, device.environment, paths[0], min(longest, LONG[0][0])) if name else None
    if passed and not model.placement.group.any(not passed.exists()):  # it has passed on every worker's machine
        return PackedForward(model, device, paths[0]), reason
    own = [kernel for kernel in LAYER_KERNELS if device.kernels.has_own(kernel)]
    with _probing(model):
        check = _Check(model, device, longest)
        for path in paths:
            failure = check.failure(device, path)
            faults: list[str] = []
            if failure and own and not check.failure(device.without(own), path):
                # The path passes with torch's kernels. Add ours back one at a time, to find those at fault.
                for index, kernel in enumerate(own):
                    untried = own[index + 1 :]
                    if fault := check.failure(device.without(faults + untried), path):
                        faults.append(kernel)
                        warn(fallback_warning(kernel, fault))
                failure = None
            if not failure:
                if passed and path == paths[0] and not faults:
                    passed.record()
                return PackedForward(model, device.without(faults), path), reason
            reason = failure
    return EagerForward(model.module, device, model.sight), reason


class _Check:
    """Measures the eager model on the probes once, and compares packed forward passes with those results."""

    def __init__(self, model: LoadedModel, device: Device, longest: int) -> None:
        if model.sight:  # the probes' images stay out of any cache
            model = replace(model, sight=Sight(model.module, model.sight.processor.with_one_tile))
        self._model = model
        self._tolerance = TOLERANCES[device.matmul_precision]
        # Probes are cut to `longest`. The long ones are then repeated, so that a micro-batch still spans several tiles.
        repeats = math.ceil(LONG[0][0] / longest)
        # The two sets are compared separately, or the long probes would dilute a fault in the first few tokens.
        self._probes = [_probes(model.module, shapes, longest) for shapes in (SHORT, LONG * repeats)]
        if model.sight:
            self._probes.append(with_images(self._probes[0], model.sight.processor))
        self._expected = [
            _measure(EagerForward(model.module, device, model.sight), model, examples) for examples in self._probes
        ]

    def failure(self, device: Device, path: str) -> str | None:
        """Returns why the packed forward pass fails on `path` with the device's kernels, or None if it passes."""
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
        """Runs every part of the check, raising at the first that fails. The model is left unpatched."""
        model = self._model
        short = self._probes[0]
        if not has_head(model.module):
            head = Head(model.module, PreparedWeights(device))
            _check_head(model.module, head, self._tolerance, model.placement.group)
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
    """Returns a probe of pseudo-random tokens for each (length, shared) pair in `shapes`, cut to `longest` tokens."""
    vocabulary = module.config.get_text_config().vocab_size
    tokens: list[int] = []
    examples = []
    for i, (length, shared) in enumerate(shapes):
        tokens = tokens[:shared] + [key("parity", i, j) % vocabulary for j in range(shared, length)]
        prompt = max(2, min(length, longest) // 8)
        examples.append(Example("", np.array(tokens[:longest]), np.arange(min(length, longest)) >= prompt))
    return examples


@contextmanager
def _probing(model: LoadedModel) -> Iterator[None]:
    """Prepares the model for the check during the block, and restores its weights afterwards.

    Dropout is turned off. LoRA's matrices that are all zeros get random values, since zeros would hide any fault in
    LoRA's matmuls.
    """

    def is_added(name: str) -> bool:
        return bool(model.adapter) or name.startswith(f"{LAYER}.")

    zeros = [weight for name, weight in model.trained.items() if is_added(name) and not whole(weight).any()]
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
    """Runs the examples forward and backward from a fixed seed, and returns their losses and gradients."""
    taps: list[tuple[Tensor, Tensor]] = []  # for each call of the embedding: its token ids, and the zeros added

    def add_tap(_module: object, inputs: tuple[Tensor, ...], embedded: Tensor) -> Tensor:
        """Adds zeros to the embeddings, whose `.grad` will be the embeddings' gradient even if those are frozen."""
        zeros = torch.zeros_like(embedded, requires_grad=True)
        taps.append((inputs[0], zeros))
        return embedded + zeros

    for weight in model.trained.values():
        weight.grad = None
    torch.manual_seed(0)
    with model.module.get_input_embeddings().register_forward_hook(add_tap):
        outputs = (forward(some, grad_scale=1.0) for some in forward.micro_batches(examples))
        losses = torch.cat([_wave(each) if has_head(model.module) else each.cross_entropy()[0] for each in outputs])
    found = [(ids.flatten(), zeros.grad.flatten(0, -2).float()) for ids, zeros in taps if zeros.grad is not None]
    found = found or [(torch.empty(0, dtype=torch.int64), torch.empty(0, 0))]  # a model that bypasses its embedding
    inputs, gradient = (torch.cat(parts).cpu() for parts in zip(*found, strict=True))
    if model.sight:  # whose embeddings are replaced, so that the passes may look up either id for them
        inputs = inputs.masked_fill(inputs == model.sight.processor.placeholder, 0)
    return _Measurement(losses, inputs, gradient, {name: _project(w.grad) for name, w in model.trained.items()})


def _wave(output: ForwardOutput) -> Tensor:
    """Returns a loss for each token that suits a head of any size, even of one output, and backpropagates it."""

    def loss(logits: Tensor, rows: slice) -> Tensor:
        # Each output gets a phase of its own. The rows of a new head add up to zero, and so would equal gradients.
        logits.div_(16).add_(torch.arange(logits.shape[-1], device=logits.device))
        losses = (1 + logits.sin()).mean(-1)
        logits.cos_()
        return losses

    return torch.cat(output.apply_loss(loss))


def _project(gradient: Tensor | None) -> Tensor:
    """Shrinks this worker's rows of gradient[..., N] to [..., 4], by multiplying them with a fixed random matrix.

    The result takes little memory, and a wrong gradient almost surely still gives a different one.
    """
    if gradient is None:
        return torch.zeros(())
    rows = local(gradient).float()
    if rows.ndim > 1:
        width = rows.shape[-1]
        rows = rows @ torch.randn(width, 4, generator=torch.Generator().manual_seed(0)).to(rows.device) / 2
    return rows.cpu()


def _compare(actual: _Measurement, expected: _Measurement, tolerance: float, group: Group, when: str = "") -> None:
    """Raises ParityError if two measurements differ in their losses, input gradients or any weight's gradient."""
    _require_close(f"losses{when}", actual.losses, expected.losses, tolerance, group)
    _require_close(f"input gradients{when}", actual.token_gradient, expected.token_gradient, 10 * tolerance, group)
    if not expected.weight_gradients:  # a frozen model, such as a teacher
        return
    pairs = zip(actual.weight_gradients.values(), expected.weight_gradients.values(), strict=True)
    squares = torch.tensor([[(ours - theirs).square().sum(), theirs.square().sum()] for ours, theirs in pairs])
    errors, norms = group.all_reduce(squares).sqrt().T
    # Each weight's error is relative to its own gradient's norm, plus a tenth of the median norm.
    # That floor is needed because the true gradient of some weights, such as a key's bias, is zero.
    errors = errors / (norms + 0.1 * norms[norms > 0].median().nan_to_num(1))
    if not errors.max() <= 20 * tolerance:
        name = list(expected.weight_gradients)[int(errors.argmax())]
        raise ParityError(f"its gradient of {name}{when} differs from the eager model's by {errors.max():.1e}")


def _require_close(what: str, actual: Tensor, expected: Tensor, tolerance: float, group: Group) -> None:
    """Raises ParityError on every worker if, on any of them, the relative error is NaN or over `tolerance`."""
    error, norm = float((actual.float() - expected.float()).norm()), float(expected.float().norm())
    if group.any(not error <= tolerance * norm):
        raise ParityError(f"its {what} differ from the eager model's by {error / (norm or 1):.1e}")


def _check_isolation(packed: PackedForward, model: LoadedModel, examples: list[Example]) -> None:
    """Raises ParityError if the examples of a micro-batch can see each other.

    The first example is given no targets, so any gradient that reaches its tokens has leaked from another example. Such
    a leak can be too small to show in the losses.
    """
    first = replace(examples[0], supervised=np.zeros_like(examples[0].supervised))
    gradient = _measure(packed, model, [first, *examples[1:]]).input_gradient
    if model.placement.group.any(gradient[: len(first.tokens) - 1].any()):
        raise ParityError("the examples of a pack would see each other")


class _SameMaskDropout(nn.Module):
    """Dropout that draws the same masks as the fused LoRA layer does.

    It isn't an `nn.Dropout`, so a layer that has it isn't fused, and runs PEFT's own code.
    """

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
    dropouts = {layer: layer.lora_dropout["default"] for layer in layers}
    for layer in layers:
        layer.train()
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
    """Raises ParityError unless `head.transform` scales and caps logits as the model's own code does.

    The head's output is replaced with values from -100 to 100, because a soft cap barely changes small ones.
    """
    ramp = torch.linspace(-100, 100, head.layer.out_features, device=head.device.torch_device)
    inputs = torch.zeros((1, 2), dtype=torch.int64, device=head.device.torch_device)
    with (
        head.module.register_forward_hook(lambda _, __, logits: ramp.expand_as(logits).clone()),
        head.device.autocast(),
    ):
        expected = module(input_ids=inputs, use_cache=False).logits[0, 0]
    _require_close("scaled logits", head.transform.apply(ramp), expected, tolerance, group)

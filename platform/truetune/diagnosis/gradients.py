"""Computes an example's gradient at one of a run's checkpoints, and projects it to a few thousand numbers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import load

from truetune.data.examples import Example
from truetune.data.randomness import key
from truetune.model.device import choose_device, configure_torch
from truetune.model.forward.parity import choose_forward
from truetune.model.weights.loading import load_model
from truetune.model.weights.lora import stored_name
from truetune.runs.checkpoints.store import Checkpoints
from truetune.runs.folder import RunFolder
from truetune.runs.record import read_record
from truetune.session.node_model import model_on_this_node
from truetune.train.config import TrainerConfig
from truetune.train.state import saved_weights

WIDTH = 2048  # of a projected gradient
ADAPTER = 0  # in place of a step: the run's own adapter, where no checkpoint is left


@dataclass(frozen=True)
class GradientModel:
    """All that a process needs to load a run's model for its gradients."""

    folder: RunFolder
    config: TrainerConfig

    def load(self, on_gpu: bool, warn: Callable[[str], object] = print) -> "Projector":
        return Projector(self, on_gpu, warn)


class Projector:
    """Holds a run's model. It projects by adding up the gradient's elements, with random signs, into WIDTH sums."""

    def __init__(self, of: GradientModel, on_gpu: bool, warn: Callable[[str], object]) -> None:
        config, record = of.config, read_record(of.folder)
        self._folder, self._checkpoints = of.folder, Checkpoints(of.folder, record.run_id)
        precision = "fp32" if config.train.precision == "fp32" else "auto"
        device, _ = choose_device(on_gpu, precision, None, 1)
        if device.precision == "fp16":  # whose small gradients would need a loss scale
            device, _ = choose_device(on_gpu, "fp32", None, 1)
        configure_torch(device, 1, exact=True)  # one example is too small to share among threads
        files = model_on_this_node(config.model, record, "this machine")
        self._model = load_model(files, device, config.lora, config.train.seed)
        pin = ("gradients", record.run_id)  # under which a passed parity check is remembered
        self._forward, _ = choose_forward(self._model, device, config.longest, warn, pin)
        if config.train.activation_checkpointing is True:
            self._model.checkpoint_activations()
        self._weights = list(self._model.trained.values())
        size = sum(weight.numel() for weight in self._weights)
        draws = torch.Generator().manual_seed(key("projection") % 2**63)
        signs = torch.randint(0, 2, (-(-size // WIDTH) * WIDTH,), generator=draws, dtype=torch.int8)
        self._signs = signs.mul_(2).sub_(1).to(device.torch_device, torch.float32)
        self._flat = torch.zeros_like(self._signs)
        self._size, self._step = size, -1

    def __call__(self, work: tuple[int, Sequence[Example]]) -> np.ndarray:
        """Returns the projected gradient[WIDTH] of each example's log-probability, at the checkpoint of a step.

        For a preference pair, that is the chosen answer's less the rejected one's.
        """
        step, examples = work
        if step != self._step:
            self._load(step)
        self._model.set_training(dropout=False)
        return torch.stack([self._projected(example) for example in examples]).cpu().numpy()

    def _projected(self, example: Example) -> torch.Tensor:
        logprobs, _, backward = self._forward(example.sequences, 1.0).sequence_logprobs()
        signs = torch.full_like(logprobs, -1.0)
        signs[: len(example.targets)] = 1
        backward(signs)
        grads = [(torch.zeros_like(each) if each.grad is None else each.grad).flatten() for each in self._weights]
        torch.cat(grads, out=self._flat[: self._size])
        for weight in self._weights:
            weight.grad = None
        return self._flat.mul_(self._signs).view(-1, WIDTH).sum(0)

    @torch.no_grad()
    def _load(self, step: int) -> None:
        trained = self._model.trained
        if step == ADAPTER:
            stored = load((self._folder.adapter / "adapter_model.safetensors").read_bytes())
            for name, weight in trained.items():
                weight.copy_(stored[stored_name(name)])
        else:
            saved = saved_weights(self._checkpoints.path(step))
            for name, weight in trained.items():
                weight.copy_(saved[name]())
        self._step = step

"""The contract of an objective: what a model is trained to minimise.

A new one is a subclass in a file of its own, and a section in `job/schema.py` that names it.
"""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truetune.data.examples import Example, Step
from truetune.losses.sampling import Sampling
from truetune.losses.teacher import Teacher
from truetune.model.forward.contract import Forward, ForwardOutput
from truetune.model.weights.loading import LoadedModel


@dataclass(frozen=True)
class LossOutput:
    """An objective's results for some examples, with an entry for each of the N things that its `divisor` counts."""

    losses: Tensor  # [N]
    correct: Tensor  # [N], booleans whose mean is the accuracy
    metrics: dict[str, Tensor] = field(default_factory=dict)  # each [N]

    @staticmethod
    def join(parts: list["LossOutput"]) -> "LossOutput":
        metrics = {name: torch.cat([part.metrics[name] for part in parts]) for name in parts[0].metrics}
        losses, correct = torch.cat([part.losses for part in parts]), torch.cat([part.correct for part in parts])
        return LossOutput(losses, correct, metrics)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.losses, self.correct, *self.metrics.values()]

    def with_tensors(self, tensors: Iterator[Tensor]) -> "LossOutput":
        """Returns a copy with the next few of these in place of its `tensors`."""
        return LossOutput(next(tensors), next(tensors), {name: next(tensors) for name in self.metrics})


@dataclass
class Objective(ABC):
    """The trainer splits a pack by `micro_batches`, and on each calls `prepare`, `run` and `loss_and_backward`."""

    settings: Any  # its section of the job
    model: LoadedModel  # the one in training, with its forward pass
    forward: Forward
    load_teacher: Callable[[], Teacher] | None = None  # for a job that has one
    sampling: Sampling | None = None  # for a job whose model writes its own answers

    # A subclass may change these.
    metrics = tuple[str, ...]()  # the names in `LossOutput.metrics`; if `ce_loss` is one, perplexity is taken from it
    validation_metric = "loss"  # the one that is reported as `val_loss`
    filler = (Example("", np.array([0, 0]), np.array([False, True])),)  # a dummy micro-batch for an idle sharded worker
    chunk_scale = 1  # for memory: a chunk has so many times CHUNK_LOGITS logits,
    logit_copies = 1.5  # and the loss holds so many fp32 tensors of that size,
    is_one_kernel = False  # unless it is `ForwardOutput.cross_entropy`, which on CUDA needs only the head's outputs

    def rollout(self, step: Step, is_training: bool) -> Step:
        """Returns the step with the examples to run, which may be the model's own answers. Every worker calls it."""
        return step

    def start_step(self, step: Step) -> None:  # noqa: B027
        """Keeps any counts of the step that the loss needs. It runs before each step's packs, in validation too."""

    def micro_batches(self, examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
        """Splits a pack's examples into micro-batches."""
        return self.forward.micro_batches(examples)

    def prepare(self, examples: Sequence[Example]) -> Any:
        """Returns what the loss needs besides the model's output, such as a teacher's. By default, the examples."""
        return examples

    def run(self, examples: Sequence[Example], grad_scale: float | None) -> ForwardOutput:
        """Runs the model on a micro-batch."""
        return self.forward(examples, grad_scale)

    def divisor(self, step: Step) -> int:
        """Returns what the step's summed losses and metrics are divided by. By default, its supervised tokens."""
        return step.supervised

    @abstractmethod
    def loss_and_backward(self, output: ForwardOutput, prepared: Any, /) -> LossOutput:
        """Returns a micro-batch's losses, and sends the gradient of their sum back through `output`."""


def objective_class(settings: Any) -> type[Objective]:
    """Returns the class that a job's section names. With no section, it is cross-entropy."""
    return pkgutil.resolve_name(settings.objective if settings else "truetune.losses.cross_entropy:CrossEntropy")

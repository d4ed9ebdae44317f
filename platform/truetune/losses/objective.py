"""The contract of an objective: what a model is trained to minimise.

A new one is a subclass in a file of its own, and a section in `job/schema.py` whose `Method` names it.
"""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from truetune.data.examples import Example, Step
from truetune.job.method import FINE_TUNING
from truetune.job.user_code import UserFunction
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
        """Concatenates the results of several micro-batches."""
        metrics = {name: torch.cat([part.metrics[name] for part in parts]) for name in parts[0].metrics}
        losses, correct = torch.cat([part.losses for part in parts]), torch.cat([part.correct for part in parts])
        return LossOutput(losses, correct, metrics)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.losses, self.correct, *self.metrics.values()]

    def with_tensors(self, tensors: Iterator[Tensor]) -> "LossOutput":
        """Returns a copy that takes its tensors from the iterator, in the order of the property `tensors`."""
        return LossOutput(next(tensors), next(tensors), {name: next(tensors) for name in self.metrics})


class StopRule(ABC):
    """Ends a run that has nothing left to learn from. The loop counts the idle steps in a row, across resumes too."""

    @abstractmethod
    def is_idle(self, metrics: Mapping[str, float]) -> bool:
        """Returns whether a step with these metrics taught the model nothing."""

    @abstractmethod
    def is_met(self, idle_steps: int, batch_size: int) -> bool:
        """Returns whether the run should end after so many idle steps in a row."""

    @abstractmethod
    def failure(self, steps: int) -> str:
        """Returns the error of a run that has met the rule with no step but idle ones."""

    @abstractmethod
    def warning(self, idle_steps: int, steps: int) -> str:
        """Returns the warning for a run that the rule has ended, or that was idle in all of its `steps`."""


@dataclass
class Objective(ABC):
    """The trainer splits a pack by `micro_batches`, and on each calls `prepare`, `run` and `loss_and_backward`."""

    settings: Any  # its section of the job
    model: LoadedModel  # the one in training, with its forward pass
    forward: Forward
    load_teacher: Callable[[], Teacher] | None = None  # for a job that has one
    sampling: Sampling | None = None  # for a job whose model writes its own answers
    functions: Mapping[str, UserFunction] = field(default_factory=dict)  # those that its `Method` names

    # A subclass may change these.
    metrics = tuple[str, ...]()  # the names in `LossOutput.metrics`; if `ce_loss` is one, perplexity is taken from it
    validation_metric = "loss"  # the one that is reported as `val_loss`
    filler = (Example("", np.array([0, 0]), np.array([False, True])),)  # a dummy micro-batch for an idle sharded worker
    stop_rule: ClassVar[StopRule | None] = None

    # These three go into the memory estimate.
    chunk_scale = 1  # the head runs on chunks of so many times CHUNK_LOGITS logits
    logit_copies = 1.5  # the loss holds so many fp32 tensors of a chunk's size
    is_one_kernel = False  # true if the loss is the cross-entropy kernel alone, which on CUDA needs no fp32 copy

    @classmethod  # noqa: B027
    def check(cls, functions: Mapping[str, UserFunction], example: Example, vocabulary: int) -> None:
        """Raises an InputError, before any weights load, if the loss would fail on a training example."""

    @classmethod
    def whole_logit_copies(cls, functions: Mapping[str, UserFunction]) -> float:
        """Returns how many fp32 copies of a whole example's logits the loss holds. One that works on chunks has 0."""
        return 0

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
        """Runs the model on a micro-batch: each example, followed by its alternatives."""
        return self.forward([each for example in examples for each in example.sequences], grad_scale)

    def summed_logprobs(self, examples: Sequence[Example]) -> list[list[float]]:
        """Returns the log-probability of each example's sequences, rounded just as in a training step."""
        logprobs, _, _ = self.run(examples, None).sequence_logprobs(self.chunk_scale)
        counts = [len(each.targets) for example in examples for each in example.sequences]
        sums = iter(torch.stack([each.sum() for each in logprobs.split(counts)]).tolist())
        return [[next(sums) for _ in example.sequences] for example in examples]

    def divisor(self, step: Step) -> int:
        """Returns what the step's summed losses and metrics are divided by. By default, its supervised tokens."""
        return step.supervised

    @abstractmethod
    def loss_and_backward(self, output: ForwardOutput, prepared: Any, /) -> LossOutput:
        """Returns a micro-batch's losses, and sends the gradient of their sum back through `output`."""


def objective_class(settings: Any) -> type[Objective]:
    """Returns the class that a job's objective section names. With no section, it is cross-entropy."""
    return pkgutil.resolve_name((settings.method if settings else FINE_TUNING).objective)

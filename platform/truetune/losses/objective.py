"""The contract of an objective: what a model is trained to minimise.

A new one is a subclass in a file of its own, and a section in `job/schema.py` whose `Method` names it.
"""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from truetune.data.examples import Example, Step
from truetune.errors import TruetuneError
from truetune.job.method import FINE_TUNING
from truetune.job.user_code import UserFunction
from truetune.losses.sampling import Sampling
from truetune.losses.teacher import Teacher
from truetune.model.forward.contract import Forward, ForwardOutput
from truetune.model.weights.loading import LoadedModel

T = TypeVar("T")


@dataclass(frozen=True)
class LossOutput:
    """An objective's losses and metrics for some examples.

    N counts what the objective's `divisor` counts: supervised tokens by default, or pairs in preference tuning.
    """

    losses: Tensor  # [N]
    correct: Tensor  # [N], booleans whose mean is the accuracy
    metrics: dict[str, Tensor] = field(default_factory=dict)  # each [N]
    # Why some losses are NaN, if the objective knows. It travels as data, so that all workers can raise it together.
    failure: TruetuneError | None = None

    @staticmethod
    def join(parts: list["LossOutput"]) -> "LossOutput":
        """Concatenates the results of several micro-batches."""
        metrics = {name: torch.cat([part.metrics[name] for part in parts]) for name in parts[0].metrics}
        losses = torch.cat([part.losses for part in parts])
        correct = torch.cat([part.correct for part in parts])
        failure = next((part.failure for part in parts if part.failure), None)
        return LossOutput(losses, correct, metrics, failure)

    @property
    def tensors(self) -> list[Tensor]:
        """The losses, the hits and then each metric, so that all can be copied from the device together."""
        return [self.losses, self.correct, *self.metrics.values()]

    def with_tensors(self, tensors: Iterator[Tensor]) -> "LossOutput":
        """Returns a copy that takes its tensors from the iterator, in the order of the property `tensors`."""
        return LossOutput(next(tensors), next(tensors), {name: next(tensors) for name in self.metrics}, self.failure)


class StopRule(ABC):
    """Ends a run that has nothing left to learn from.

    A step is idle if it taught the model nothing. The loop counts consecutive idle steps, across resumes too.
    """

    @abstractmethod
    def is_idle(self, metrics: Mapping[str, float]) -> bool:
        """Returns whether a step with these metrics taught the model nothing."""

    @abstractmethod
    def is_met(self, idle_steps: int, batch_size: int) -> bool:
        """Returns whether the run should end after `idle_steps` idle steps in a row."""

    @abstractmethod
    def failure(self, steps: int) -> str:
        """Returns the error message for a run that the rule ended, and whose `steps` steps were all idle."""

    @abstractmethod
    def warning(self, idle_steps: int, steps: int) -> str:
        """Returns the warning for a run that the rule has ended, or that was idle in all of its `steps`."""


class Passes(Protocol):
    """Runs the model for an objective's `rollout`, outside the step's own pass. Every worker makes the same calls."""

    def apply(self, step: Step, function: Callable[[Sequence[Example]], T]) -> list[tuple[Sequence[Example], T]]:
        """Calls `function` on each of this worker's micro-batches of a step, and returns each with its result."""

    def at_start(self) -> AbstractContextManager[None]:
        """During the block, the model has its weights from before step 1. The `Method` must ask for those."""


@dataclass
class Objective(ABC):
    """What a model is trained to minimise. A subclass has to define only `loss_and_backward`.

    For each step the trainer calls `rollout`, `divisor` and `start_step`. It then splits each pack with
    `micro_batches`, and calls `prepare`, `run` and `loss_and_backward` on each micro-batch.
    """

    settings: Any  # the objective's section of the job
    model: LoadedModel  # the model in training
    forward: Forward  # that model's forward pass
    load_teacher: Callable[[], Teacher] | None = None  # for a job that has one
    sampling: Sampling | None = None  # for a job whose model writes its own answers
    # The user's functions that the objective's `Method` names.
    functions: Mapping[str, UserFunction] = field(default_factory=dict)

    passes: Passes | None = None  # the trainer sets it

    # A subclass may change these.
    metrics = tuple[str, ...]()  # the names in `LossOutput.metrics`; if `ce_loss` is one, perplexity is taken from it
    validation_metric = "loss"  # the metric that is reported as `val_loss`
    # A dummy micro-batch, which a sharded worker runs while the others still have real ones.
    filler = (Example("", np.array([0, 0]), np.array([False, True])),)
    updates = 1  # how often the optimizer steps on the examples that one `rollout` has made
    validates_with_start = False  # whether a validation needs the model at its start, which merging destroys
    stop_rule: ClassVar[StopRule | None] = None

    # These three go into the memory estimate.
    chunk_scale = 1  # the head computes `chunk_scale * CHUNK_LOGITS` logits at a time
    logit_copies = 1.5  # how many fp32 tensors of a chunk's size the loss holds at once
    is_one_kernel = False  # true if the loss is the cross-entropy kernel alone, which on CUDA needs no fp32 copy

    def __post_init__(self) -> None:  # noqa: B027
        """Sets whatever follows from `settings`, such as `metrics`."""

    @classmethod  # noqa: B027
    def check(cls, functions: Mapping[str, UserFunction], example: Example, vocabulary: int) -> None:
        """Raises an InputError, before any weights load, if the loss would fail on a training example."""

    @classmethod
    def whole_logit_copies(cls, functions: Mapping[str, UserFunction]) -> float:
        """Returns how many fp32 copies of a whole example's logits the loss holds: 0 if it works on chunks."""
        return 0

    def rollout(self, step: Step, is_training: bool) -> Step:
        """Returns the step with the examples to run, which may be the model's own answers. Every worker calls it."""
        return step

    def start_step(self, step: Step) -> None:  # noqa: B027
        """Keeps any counts of the step that the loss needs. It runs before each step's packs, in validation too."""

    def check_step(self, metrics: Mapping[str, float]) -> None:  # noqa: B027
        """Raises if a step with these metrics must not reach the weights. Every worker calls it."""

    def micro_batches(self, examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
        """Splits a pack's examples into micro-batches."""
        return self.forward.micro_batches(examples)

    def prepare(self, examples: Sequence[Example]) -> Any:
        """Returns the second argument of `loss_and_backward`, such as a teacher's output. By default, the examples."""
        return examples

    def run(self, examples: Sequence[Example], grad_scale: float | None) -> ForwardOutput:
        """Runs the model on a micro-batch: each example, followed by its alternatives.

        The gradient will be multiplied by `grad_scale`. With None, no gradient is computed.
        """
        return self.forward([each for example in examples for each in example.sequences], grad_scale)

    def summed_logprobs(self, examples: Sequence[Example]) -> list[list[float]]:
        """Returns, for each example, the summed log-probability of its own answer and of each alternative.

        The sums are computed as in a training step, so they are rounded in the same way.
        """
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

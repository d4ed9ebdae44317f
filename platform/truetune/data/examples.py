"""What a worker trains on: examples, in packs, in steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ExampleImage:
    """An image that the model reads. Its features replace the embeddings of `count` placeholders among the tokens."""

    sha256: str
    path: str = field(compare=False)  # absolute, or a URI
    start: int  # the position of its first placeholder
    count: int
    grid: tuple[int, ...] = ()  # its frames, rows and columns of patches, if the model's positions follow those


def with_image_ids(tokens: Sequence[int] | np.ndarray, images: Sequence[ExampleImage]) -> np.ndarray:
    """Returns the tokens with a negative number that names each image, in place of that image's first placeholder.

    All images have the same placeholders, so only these numbers tell whether two prefixes are the same.
    """
    if not images:
        return np.asarray(tokens)
    named = np.array(tokens, np.int64)
    named[[each.start for each in images]] = [-1 - int(each.sha256[:15], 16) for each in images]
    return named


@dataclass(frozen=True)
class Example:
    """What the model reads of one row, and the named inputs of the loss. It is never split over micro-batches.

    `loss_inputs` has the row's `metadata`, its `place` among the step's rows, whether a feedback row is `good`, and
    whatever the job's method has asked for, under that module's own name: a prompt's `question`, a cached
    teacher's `teacher_top_k`, or the `start_logprobs` of the model before step 1.
    """

    id: str
    tokens: np.ndarray  # [L]
    supervised: np.ndarray  # [L], true where the model must predict the token
    # Other answers to the same prompt, which the loss needs at the same time, such as a pair's rejected one.
    alternatives: tuple["Example", ...] = ()
    shares_prompt: bool = False  # whether the sequence before it has the same prompt, which is then computed once
    loss_inputs: Mapping[str, Any] = field(default_factory=dict, repr=False)
    images: tuple[ExampleImage, ...] = ()  # in the order of their tokens

    def with_inputs(self, **more: Any) -> "Example":
        """Returns a copy with more `loss_inputs`."""
        return replace(self, loss_inputs={**self.loss_inputs, **more})

    @property
    def sequences(self) -> list["Example"]:
        """Every sequence that the model runs on: this example, and then its alternatives."""
        return [self, *self.alternatives]

    @property
    def targets(self) -> np.ndarray:
        """The supervised tokens, in order."""
        return self.tokens[1:][self.supervised[1:]]


def read_at_its_end(
    tokens: Sequence[int], shares_prompt: bool = False, images: tuple[ExampleImage, ...] = ()
) -> Example:
    """Returns an example with a placeholder as its only target, so that the head runs on just the last of `tokens`."""
    supervised = np.arange(len(tokens) + 1) == len(tokens)
    return Example("", np.array([*tokens, 0]), supervised, shares_prompt=shares_prompt, images=images)


@dataclass(frozen=True)
class Pack:
    """One of the pieces that a step is cut into. One worker runs it, and any would get the same bytes."""

    index: int  # among all the packs of its step
    examples: Sequence[Example]


@dataclass(frozen=True)
class Step:
    """One optimizer step: its counts over all workers, and this worker's packs, which may be none."""

    number: int
    epoch: int
    ends_epoch: bool
    examples: int
    tokens: int
    supervised: int
    packs: Sequence[Pack]
    in_alternatives: int = 0  # how many of the supervised tokens are in the examples' `alternatives`
    counted: int = 0  # of sampled answers: the tokens that the loss is a mean over, even those that needn't be run
    source: str = ""  # its manifest's name, in a validation over several
    content: str = ""  # a hash of its epoch and its examples, if it is a plan's
    # Of the answers that all workers have sampled for it: each metric's total and count, and a few to show.
    measured: Mapping[str, tuple[float, int]] = field(default_factory=dict)
    shown: Sequence[dict[str, Any]] = ()
    # The loss and the count of each of this worker's prompts, by id, if sampling alone gives them.
    losses: Mapping[str, tuple[float, int]] = field(default_factory=dict)

    def with_examples(self, examples: Sequence[Example]) -> "Step":
        """Returns the step with these examples, in order, in the places of this worker's."""
        rest = iter(examples)
        return replace(self, packs=[Pack(pack.index, [next(rest) for _ in pack.examples]) for pack in self.packs])

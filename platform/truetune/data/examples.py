"""What a worker trains on: examples, in packs, in steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Example:
    """A row's tokens, or a preference pair's chosen and rejected ones. It is never split over micro-batches."""

    id: str
    tokens: np.ndarray  # [L]
    supervised: np.ndarray  # [L], true where the model must predict the token
    teacher_logprobs: bytes = field(default=b"", repr=False)  # as a teacher cache stores them
    rejected: "Example | None" = None
    reference_logprobs: Sequence[float] = (0.0, 0.0)  # of a pair's two answers
    question: str = field(default="", repr=False)  # of a prompt for the model to answer: its `Question`, as JSON
    shares_prompt: bool = False  # whether it answers the same prompt as the example before it

    @property
    def sequences(self) -> list["Example"]:
        return [self, self.rejected] if self.rejected else [self]

    @property
    def targets(self) -> np.ndarray:
        return self.tokens[1:][self.supervised[1:]]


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
    rejected: int = 0  # how many of the supervised tokens are of rejected answers
    source: str = ""  # its manifest's name, in a validation over several
    # Of the answers that all workers have sampled for it: each metric's total and count, and a few to show.
    measured: Mapping[str, tuple[float, int]] = field(default_factory=dict)
    shown: Sequence[dict[str, Any]] = ()
    # The loss and the count of each of this worker's prompts, by id, if sampling alone gives them.
    losses: Mapping[str, tuple[float, int]] = field(default_factory=dict)

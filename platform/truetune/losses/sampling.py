"""What an objective needs to have the model answer prompts. It imports no torch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from truetune.data.examples import Example
from truetune.model.sampling.contract import Sampler


class RolloutTask(Protocol):
    """How prompts are answered and scored. `evaluation/task.py` has the one that jobs use."""

    @property
    def stops(self) -> Collection[int]: ...

    @property
    def vocabulary(self) -> int: ...

    def room(self, prompt: Sequence[int]) -> int: ...

    def scored_examples(
        self, prompts: Sequence[Example], answers: Sequence[Sequence[list[int]]]
    ) -> list[list[dict[str, Any]]]:
        """Returns for each answer to each prompt its `id`, `prompt`, `reference` and `answer`, and `scores` by name."""


@dataclass(frozen=True)
class Sampling:
    task: RolloutTask
    sampler: Sampler
    seed: int
    longest: int  # no prompt with its answer is longer

"""What an objective needs to have the model answer prompts. It imports no torch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from truetune.data.examples import Example
from truetune.model.sampling.contract import Answer, Reply, Sampler


class RolloutTask(Protocol):
    """How prompts are answered and scored. `evaluation/task.py` has the one that jobs use."""

    @property
    def stops(self) -> Collection[int]:
        """The ids of the tokens that end an answer."""

    @property
    def vocabulary(self) -> int:
        """How many token ids the sampler may choose from."""

    @property
    def has_episodes(self) -> bool:
        """Whether tools or an environment reply to the model."""

    @property
    def reply(self) -> Reply | None:
        """What a sampler calls for those replies."""

    def for_training(self) -> "RolloutTask":
        """Returns the task that keeps what comes from outside as a training step's."""

    def question_of(self, prompt: Example) -> Any:
        """Returns what `reply` needs to know of a prompt."""

    def has_stopped(self, answer: Answer) -> bool:
        """Returns whether an answer came to its end, and wasn't cut off."""

    def room(self, prompt: Sequence[int]) -> int:
        """Returns the most tokens that an answer to this prompt may have."""

    def scored_examples(
        self, prompts: Sequence[Example], answers: Sequence[Sequence[Answer]]
    ) -> list[list[dict[str, Any]]]:
        """Scores each prompt's answers, and returns a list of rows for each prompt, with a row for each answer.

        A row has the keys `id`, `prompt`, `reference`, `answer` and `scores`, which is a dict by scorer name.
        """


@dataclass(frozen=True)
class Sampling:
    """All that an on-policy objective needs to sample answers and have them scored."""

    task: RolloutTask
    sampler: Sampler
    seed: int
    longest: int  # an upper bound on the tokens of a prompt plus its answer
    server: Sampler | None = None  # samples for the training steps in place of `sampler`

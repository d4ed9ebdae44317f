"""The contract of a sampler: prompts and their keys go in, and tokens with their log-probabilities come out."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from truetune.distributed.group import ALONE, Group


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    room: int  # the most tokens that may follow
    key: int = 0  # of its random draws: `key("sample", seed, step, example)`
    pack: int = 0  # prompts of two packs never share a group


@dataclass(frozen=True)
class Answer:
    """The tokens, with the stop token if that came. Unless they are greedy, the rest has an entry for each."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # at the temperature, as the next
    entropies: list[float] = field(default_factory=list)
    is_likeliest: list[bool] = field(default_factory=list)


@dataclass(frozen=True)
class Decoding:
    """How answers are drawn, and where they end."""

    stops: Collection[int]  # the tokens that end an answer
    temperature: float = 0  # 0 is greedy
    vocabulary: int | None = None  # ids from this one on are never drawn
    # No prompt with its room is longer. Workers that each bring their own prompts must all pass the same value.
    longest: int | None = None


class Sampler(Protocol):
    """Answers prompts with the model's weights as they are now. `sampler.py` has ours."""

    def __call__(self, prompts: Sequence[Prompt], decoding: Decoding, workers: Group = ALONE) -> dict[int, Answer]:
        """Returns this worker's answers, by the indexes of their prompts.

        All `workers` pass the same prompts, and share them out. Which worker takes a prompt never changes its answer.
        """

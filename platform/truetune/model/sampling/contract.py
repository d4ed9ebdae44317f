"""The interface of a sampler: it takes prompts, and returns answers as tokens with their log-probabilities."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from truetune.data.examples import ExampleImage
from truetune.distributed.group import ALONE, Group
from truetune.model.sampling.constraints import Constraint


@dataclass(frozen=True)
class Prompt:
    """A tokenised prompt for a sampler to answer."""

    tokens: Sequence[int]
    room: int  # the most tokens that the answer may have
    key: int = 0  # seeds the answer's random draws: `key("sample", seed, step, example)`
    pack: int = 0  # prompts of different packs are never sampled in the same batch
    images: tuple[ExampleImage, ...] = ()


@dataclass(frozen=True)
class Answer:
    """The tokens that a sampler generated for one prompt, including the stop token if the answer ended with one.

    The other lists have an entry for each token. With greedy decoding they are empty.
    """

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # at the sampling temperature
    entropies: list[float] = field(default_factory=list)  # of the distribution that the token was drawn from
    is_likeliest: list[bool] = field(default_factory=list)  # whether no other token was more likely
    outputs: list[float] = field(
        default_factory=list
    )  # of a head for labels or scores. The one token is the largest's.


@dataclass(frozen=True)
class Decoding:
    """How answers are drawn, and where they end."""

    stops: Collection[int]  # the tokens that end an answer
    temperature: float = 0  # 0 is greedy
    vocabulary: int | None = None  # ids from this one on are never drawn
    # An upper bound on a prompt's length plus its room. Default: the largest among the prompts.
    # Workers that each bring their own prompts must all pass the same value.
    longest: int | None = None
    constraint: Constraint | None = None


class Sampler(Protocol):
    """Generates answers to prompts, with the model's current weights. `sampler.py` has our implementation."""

    def __call__(self, prompts: Sequence[Prompt], decoding: Decoding, workers: Group = ALONE) -> dict[int, Answer]:
        """Returns the answers that this worker generated, keyed by their prompts' indexes in `prompts`.

        All `workers` pass the same prompts, and each answers a share of them. An answer doesn't depend on which worker
        generates it.
        """

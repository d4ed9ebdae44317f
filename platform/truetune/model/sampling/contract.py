"""The interface of a sampler: it takes prompts, and returns answers as tokens with their log-probabilities."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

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
    about: Any = field(default=None, compare=False)  # for `Decoding.reply`


@dataclass
class Episode:
    """What has happened in an answer of several turns."""

    messages: list[dict[str, Any]] = field(default_factory=list)  # the turns that have ended, with their replies
    read: list[tuple[int, int]] = field(default_factory=list)  # where each reply starts and ends among the tokens
    turns: int = 0
    failed_calls: int = 0
    is_cut_off: bool = False  # whether a reply found no room
    failure: Exception | None = None  # what kept the answer from going on, for whoever asked for it to raise

    @property
    def turn_start(self) -> int:
        """Where the latest turn starts among the answer's tokens."""
        return self.read[-1][1] if self.read else 0

    @property
    def figures(self) -> dict[str, int]:
        calls = sum(len(message.get("tool_calls", ())) for message in self.messages)
        return {"turns": len(self.read) + 1, "tool_calls": calls, "failed_calls": self.failed_calls}


@dataclass(frozen=True)
class Answer:
    """The tokens that a sampler generated for one prompt, including the stop token if the answer ended with one.

    In an episode the tokens also have the replies between its turns. The next three lists have an entry for each
    token that was sampled. With greedy decoding they are empty.
    """

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # at the sampling temperature
    entropies: list[float] = field(default_factory=list)  # of the distribution that the token was drawn from
    is_likeliest: list[bool] = field(default_factory=list)  # whether no other token was more likely
    outputs: list[float] = field(
        default_factory=list
    )  # of a head for labels or scores. The one token is the largest's.
    episode: Episode = field(default_factory=Episode)

    def read(self, reply: Sequence[int]) -> None:
        """Appends tokens that the model is given, and didn't sample."""
        self.episode.read.append((len(self.tokens), len(self.tokens) + len(reply)))
        self.tokens.extend(reply)

    @property
    def is_sampled(self) -> np.ndarray:
        flags = np.ones(len(self.tokens), bool)
        for start, end in self.episode.read:
            flags[start:end] = False
        return flags


# Takes answers that have just ended a turn. Returns, for each, the tokens that it goes on after, or None if it is over.
Reply = Callable[[Sequence[tuple[Prompt, Answer]]], list[list[int] | None]]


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
    reply: Reply | None = None  # with it, an answer is an episode, and a prompt's `room` counts the replies too
    top_p: float = 1  # draws are among the likeliest tokens that have this much probability together
    watch: Callable[[Answer], bool] | None = None  # sees an answer after each token, and ends it by returning True


class Sampler(Protocol):
    """Generates answers to prompts, with the model's current weights. `sampler.py` has our implementation."""

    def __call__(self, prompts: Sequence[Prompt], decoding: Decoding, workers: Group = ALONE) -> dict[int, Answer]:
        """Returns the answers that this worker generated, keyed by their prompts' indexes in `prompts`.

        All `workers` pass the same prompts, and each answers a share of them. An answer doesn't depend on which worker
        generates it.
        """

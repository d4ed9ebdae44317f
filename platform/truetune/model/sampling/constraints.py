"""Holds answers to a set of labels or to a JSON schema, through llguidance. It imports that only when it is used."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from truetune.errors import InputError, first_line

# The answer of a model that trained on pairs may open with a space or a line break, as its targets did.
OPENING = r"start: /[ \n]/? answer"
MOST_SPACE = r"[ \n\t]{1,20}"  # between two parts of a JSON value; with no limit, a weak model writes it for ever


@dataclass(frozen=True)
class Constraint:
    grammar: str  # in llguidance's Lark
    tokenizer_json: str = field(repr=False)
    vocabulary: int
    stops: tuple[int, ...]

    def check(self, flag: str) -> None:
        """Raises if no answer can be held to the grammar. `flag` is the option that gave it."""
        from llguidance import LLMatcher

        try:
            fault = LLMatcher.validate_grammar(self.grammar, self._tokenizer)
        except ValueError as error:
            fault = f"the tokenizer can't be read: {error}"
        if fault:
            raise InputError(f"{flag}: answers can't be held to it ({first_line(ValueError(fault))}). Simplify it.")

    def begin(self) -> "Matcher":
        from llguidance import LLMatcher

        return Matcher(LLMatcher(self._tokenizer, self.grammar, log_level=0), self)

    @property
    def _tokenizer(self) -> Any:
        return _tokenizer(self.tokenizer_json, self.vocabulary, self.stops)


@dataclass
class Matcher:
    """Follows one answer."""

    state: Any
    constraint: Constraint
    read: int = 0  # of the answer's tokens

    def allowed(self, tokens: Sequence[int]) -> np.ndarray:
        """Returns, for each id, whether it may follow the answer's `tokens` so far."""
        self.state.consume_tokens(list(tokens[self.read :]))
        self.read = len(tokens)
        allowed = np.frombuffer(self.state.compute_logit_bias(), np.uint8) > 0
        if self.state.is_error():
            cause = first_line(ValueError(self.state.get_error()))
            raise InputError(f"An answer couldn't be held to its schema ({cause}). Simplify the schema.")
        return allowed[: self.constraint.vocabulary]


def grammar_of_labels(labels: Sequence[str]) -> str:
    return f"{OPENING}\nanswer: {' | '.join(json.dumps(label, ensure_ascii=False) for label in labels)}"


def grammar_of_schema(schema: dict[str, Any]) -> str:
    spaced = {"x-guidance": {"whitespace_pattern": MOST_SPACE}} | schema
    return f"{OPENING}\nanswer: %json {json.dumps(spaced)}"


@functools.lru_cache(maxsize=2)
def _tokenizer(tokenizer_json: str, vocabulary: int, stops: tuple[int, ...]) -> Any:
    from llguidance import LLTokenizer
    from tokenizers import Tokenizer

    size = max(vocabulary, Tokenizer.from_str(tokenizer_json).get_vocab_size())
    return LLTokenizer(tokenizer_json, n_vocab=size, eos_token=list(stops))

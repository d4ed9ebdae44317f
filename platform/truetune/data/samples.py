"""A few validation prompts, for a model to answer before and after training."""

from dataclasses import dataclass

from truetune.data.encoder import Encoder
from truetune.data.index import Examples, Index
from truetune.data.plan import evenly_spaced
from truetune.data.rows import TEXT
from truetune.data.tokens import KINDS, Record, encode_rows

NEW_TOKENS = 48
TEXT_PROMPT = 64  # tokens of a text that stand in for a prompt


@dataclass(frozen=True)
class Sample:
    id: str
    prompt: list[int]
    target: list[int]
    room: int  # how many tokens may follow
    question: str | None  # of a conversation, to show in place of the whole prompt


def record_at(index: Index, place: int, encoder: Encoder) -> Record:
    """An example, tokenised again from its row."""
    row = index.row_of(place)
    return next(encode_rows([index.row_at(row)], encoder))[place - index.line_starts[row]]


def choose_samples(index: Index, examples: Examples, encoder: Encoder, count: int, context: int | None) -> list[Sample]:
    """Of a conversation, the first answer."""
    samples = []
    for place in evenly_spaced(examples, count).rows.tolist():
        record, chat = record_at(index, place, encoder), index.row_at(index.row_of(place)).conversation
        answered = next((turn for turn in chat.turns if chat.messages[turn].get("weight", 1)), 0) if chat else 0
        question = chat.messages[answered - 1]["content"] if chat and answered else None
        tokens, start = record["tokens"], record["supervised"].index(1)
        end = (record["supervised"] + b"\0").index(0, start)
        if KINDS[record["kind"]] == TEXT:
            start = max(start, min(TEXT_PROMPT, end // 2))
            end = min(end, start + NEW_TOKENS)
        room = max(1, min(NEW_TOKENS, (context or 2**31) - start))
        samples.append(Sample(record["id"], tokens[:start], tokens[start:end], room, question))
    return samples

"""A few validation prompts, for a model to answer before and after training."""

from dataclasses import dataclass

from truetune.data.index import ExampleIndex, SplitIndex
from truetune.data.plan import evenly_spaced
from truetune.data.rows import TEXT
from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.data.tokenize.tables import KINDS, TokenRow, encode_rows

NEW_TOKENS = 48
TEXT_PROMPT = 64  # tokens of a text that stand in for a prompt


@dataclass(frozen=True)
class Sample:
    id: str
    prompt: list[int]
    target: list[int]
    room: int  # how many tokens may follow
    question: str | None  # of a conversation, to show in place of the whole prompt


def token_row_at(index: SplitIndex, position: int, tokenizer: RowTokenizer) -> TokenRow:
    """Returns an example, tokenised again from its row."""
    row = index.row_of(position)
    return next(encode_rows([index.row_at(row)], tokenizer))[position - index.line_starts[row]]


def choose_samples(
    index: SplitIndex, examples: ExampleIndex, tokenizer: RowTokenizer, count: int, context: int | None
) -> list[Sample]:
    """Returns evenly spaced examples as prompts and targets. A chat's target is its example's first answer."""
    samples = []
    for position in evenly_spaced(examples, count).rows.tolist():
        token_row, chat = token_row_at(index, position, tokenizer), index.row_at(index.row_of(position)).conversation
        answered = token_row.get("first_turn")
        question = chat.messages[answered - 1]["content"] if chat and answered else None
        tokens, start = token_row["tokens"], token_row["supervised"].index(1)
        end = (token_row["supervised"] + b"\0").index(0, start)
        if KINDS[token_row["kind"]] == TEXT:
            start = max(start, min(TEXT_PROMPT, end // 2))
            end = min(end, start + NEW_TOKENS)
        room = max(1, min(NEW_TOKENS, (context or 2**31) - start))
        samples.append(Sample(token_row["id"], tokens[:start], tokens[start:end], room, question))
    return samples

"""Chooses the rows that a model is asked, and how long its answers may be."""

from collections.abc import Sequence

import numpy as np

from truetune.data.index import ExampleIndex, SplitIndex
from truetune.data.rows import TEXT
from truetune.data.tokenize.question import Question
from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.data.tokenize.tables import encode_rows, example_of
from truetune.job.schema import NEW_TOKENS


def choose_questions(index: SplitIndex, examples: ExampleIndex, tokenizer: RowTokenizer, count: int) -> list[Question]:
    """Returns questions from evenly spaced rows; or from windows, where all rows are plain text."""
    by_window, positions = index.kinds == [TEXT], examples.rows
    rows = np.searchsorted(index.line_starts, positions, side="right") - 1
    candidates = np.arange(len(rows)) if by_window else np.unique(rows, return_index=True)[1]
    count = min(count, len(candidates))
    chosen, questions = candidates[np.arange(count) * len(candidates) // max(count, 1)], []
    for each, row in zip(chosen, index.rows_at(rows[chosen].tolist()), strict=True):
        window = positions[each] - index.line_starts[rows[each]] if by_window else -1
        questions.append(Question.of(row, example_of(next(encode_rows([row], tokenizer))[window]), tokenizer))
    return questions


def usual_room(target_lengths: Sequence[int]) -> int:
    """Returns the default of max_new_tokens: enough for an answer that is half as long again as any reference."""
    return max(target_lengths) * 3 // 2 + 8 if any(target_lengths) else NEW_TOKENS

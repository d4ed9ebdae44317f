"""Checks that a distillation teacher tokenises text as its student does."""

import json
from dataclasses import replace

from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.errors import InputError, quote

PROBES = ["The cat sat.", " 12345 + 6.7 = x_1", "a  b\n\n\tc\r\n", "Déjà vu, 你好, 🙂", "don't STOP"]
RULES = ("model", "normalizer", "pre_tokenizer", "added_tokens")


def match_teacher(student: RowTokenizer, teacher: RowTokenizer) -> RowTokenizer:
    """Returns the student's tokenizer, limited to the token ids that both models have. Raises if the two disagree.

    Tokenizers whose files differ may still agree, as when one has more special tokens. The result
    then checks every row against the teacher's.
    """
    shared = replace(student, vocab_size=min(student.vocab_size, teacher.vocab_size))
    shared = replace(shared, processors=student.processors + teacher.processors)
    if _rules(student) != _rules(teacher):
        shared = replace(shared, teacher=teacher)
        if difference := _difference(shared, teacher):
            raise InputError(
                f"distill.teacher.name: the tokenizers differ. {difference}. "
                "Name a teacher that has the student's tokenizer."
            )
    if max(shared.eos_id, shared.bos_id or 0) >= shared.vocab_size:
        raise InputError(
            f"distill.teacher.name: the teacher has {teacher.vocab_size} embeddings, which leave out the student's "
            "EOS or BOS token. Name a teacher that has the student's tokenizer."
        )
    return shared


def _rules(tokenizer: RowTokenizer) -> list[object]:
    return [tokenizer.split_special_tokens, *map(json.loads(tokenizer.tokenizer_json).get, RULES)]


def _difference(student: RowTokenizer, teacher: RowTokenizer) -> str | None:
    """Describes the first disagreement, if any, on the probes, EOS, BOS and each ordinary token of either."""
    both = student.backend, teacher.backend
    ours, theirs = ({number: token for token, number in each.get_vocab().items()} for each in both)
    added = {number for each in both for number in each.get_added_tokens_decoder()}
    texts = [*PROBES, *(ours[number] for number in (student.eos_id, student.bos_id) if number is not None)]
    for tokenizer, tokens in zip(both, (ours, theirs), strict=True):
        texts += tokenizer.decode_batch([[number] for number in sorted(tokens.keys() - added)])
    for text, one, other in zip(texts, student.encode(texts), teacher.encode(texts), strict=True):
        if one != other:
            return f"In {quote(text)}, {student.difference(one, other)}"
    for number in sorted(ours.keys() & theirs.keys()):
        if ours[number] != theirs[number]:
            return f"The id {number} is {quote(ours[number])} to the student and {quote(theirs[number])} to the teacher"
    return None

"""Turns a teacher's answers into manifest rows, and leaves out those that shouldn't be learned."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from truetune.data.conversation import Message, as_context
from truetune.data.images.parts import as_written, moved
from truetune.data.rows import CHAT, PAIR, Row, parse_row
from truetune.data.strict_json import RowError
from truetune.data.tokenize.question import THINK_END, Question
from truetune.data.tokenize.thinking import THINK
from truetune.evaluation.evaluator import encode
from truetune.evaluation.task import ScoredRow, Task
from truetune.model.sampling.contract import Answer
from truetune.storage.location import Location

CUT_OFF, LOW, REPEATED, UNUSABLE = "cut off", "below --min-score", "repeated", "empty or with special tokens"
FAILED = "with a call that failed or had no reply"


def asked_again(row: Row, samples: int) -> list[Row]:
    """Returns a row for each answer that is wanted. Their ids differ, and so do their random draws."""
    return [replace(row, id=f"{row.id}/{n}") for n in range(1, samples + 1)] if samples > 1 else [row]


@dataclass
class RowWriter:
    task: Task  # whose tokenizer is for prompts
    teacher: dict[str, str]  # its name and its pin, for each row's metadata
    min_score: float
    folder: Location  # of the new manifest
    kept: int = 0
    left_out: Counter[str] = field(default_factory=Counter)  # answers, by cause

    def lines(self, prompts: list[list[Row]], answers: list[list[Answer]]) -> Iterator[bytes]:
        """Yields the manifest's lines for some prompts' answers. Each prompt's rows are `asked_again`'s."""
        questions = [encode(rows[0], self.task)[1] for rows in prompts]
        whole = [self._worth_scoring(rows, some) for rows, some in zip(prompts, answers, strict=True)]
        judged = self.task.judged(questions, [[answer for _, answer in some] for some in whole])
        for question, some, scored in zip(questions, whole, judged, strict=True):
            for (row, answer), found in zip(some, scored, strict=True):
                outcome = self._line(row, question, answer, found)
                if isinstance(outcome, str):
                    self.left_out[outcome] += 1
                else:
                    self.kept += 1
                    yield outcome

    def _worth_scoring(self, rows: list[Row], answers: list[Answer]) -> list[tuple[Row, Answer]]:
        """Returns the distinct answers that stopped, each with its row, and counts the others."""
        distinct: dict[tuple[int, ...], tuple[Row, Answer]] = {}
        for row, answer in zip(rows, answers, strict=True):
            if distinct.setdefault(tuple(answer.tokens), (row, answer))[0] is not row:
                self.left_out[REPEATED] += 1
            elif not self.task.has_stopped(answer):
                self.left_out[CUT_OFF] += 1
        return [(row, answer) for row, answer in distinct.values() if self.task.has_stopped(answer)]

    def _line(self, row: Row, question: Question, answer: Answer, scored: ScoredRow) -> bytes | str:
        """Returns an answer's line, or why it has none."""
        scores = scored["scores"]
        if scores and sum(filter(None, scores.values())) < self.min_score:
            return LOW
        decode = self.task.tokenizer.decode
        # Decoded alone, an answer may lose the space that it opens with.
        asked, whole = decode(question.prompt), decode(question.prompt + answer.tokens[:-1])
        text = whole[len(asked) :] if whole.startswith(asked) else ""
        turns = answer.episode.messages
        if self.task.world:
            if turns[-1].get("tool_calls") or answer.episode.failed_calls:
                return FAILED
        elif self.task.tokenizer.head:
            text = self.task.written(answer)
        elif not text.strip() or self._holds_special(answer.tokens, _message(question, text)["content"]):
            return UNUSABLE
        metadata = (
            row.metadata
            | {"teacher": self.teacher}
            | {key: scored[key] for key in ("scores", "reasons") if scored.get(key)}
        )
        fields = moved(_answered(row, question, text, turns), None, self.folder) | {"metadata": metadata}
        try:
            parse_row(line := json.dumps(fields, ensure_ascii=False).encode(), None)
        except RowError:
            return UNUSABLE
        return line + b"\n"

    def _holds_special(self, tokens: list[int], content: str) -> bool:
        """Returns whether the answer has, after any reasoning, a token that means something to the teacher alone."""
        added = self.task.tokenizer.backend.get_added_tokens_decoder()
        return any(added[each].special and added[each].content in content for each in added.keys() & set(tokens))


def _answered(row: Row, question: Question, text: str, turns: list[Message]) -> dict[str, Any]:
    if not row.conversation:
        return {"schema_version": PAIR, "id": row.id, "prompt": row.prompt, "target": text}
    prompt = row.conversation if row.is_prompt else row.conversation.last_prompt
    said = turns or [{"role": "assistant"} | _message(question, text)]
    messages = [as_written(each, row.image_paths) for each in [*as_context(prompt.messages), *said]]
    return {"schema_version": CHAT, "id": row.id, "messages": messages} | (
        {"tools": question.tools} if turns and question.tools else {}
    )


def _message(question: Question, text: str) -> dict[str, str]:
    """Parts the reasoning from the answer, so that any student's template can write both in its own way."""
    tag = question.reasoning_end
    reasoning, _, content = text.rpartition(tag) if tag else ("", "", text)
    reasoning = reasoning.strip().removeprefix(THINK.opening).strip() if tag == THINK_END else ""
    return {"content": content.strip()} | ({"reasoning_content": reasoning} if reasoning else {})

"""A manifest row as a prompt for a model to answer, with its reference."""

import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from truetune.data.examples import Example, ExampleImage
from truetune.data.randomness import key
from truetune.data.rows import Row
from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.data.tokenize.thinking import THINK

TEXT_PROMPT = 64  # tokens of a plain text that stand in for a prompt
THINK_END = "</think>"
_CLOSING_TAG = re.compile(r"(<[^<>\s]+>|\[/[A-Z_]+\])\s*$")


@dataclass(frozen=True)
class Question:
    id: str
    prompt: list[int]
    target: list[int]  # what it was trained to write, with the stop token; nothing for a prompt alone
    asked: str  # the prompt's text, or a conversation's last message
    reference: str | None  # None for plain text, and for a prompt alone
    metadata: dict[str, Any]
    reasoning_end: str = ""  # a tag such as </think>, if the template writes one before the reference
    context: list[dict[str, Any]] | None = None  # a conversation's messages before the answer
    tools: list[dict[str, Any]] | None = None
    calls: list[dict[str, Any]] | None = None  # the reference's tool calls, each with its name and arguments
    images: tuple[ExampleImage, ...] = ()  # of the prompt

    @staticmethod
    def of(row: Row, example: Example, tokenizer: RowTokenizer) -> "Question":
        """Asks for the example's last supervised stretch. A conversation must pass its last example."""
        tokens, mask = example.tokens.tolist(), example.supervised.astype(np.uint8).tobytes()
        if stored := example.loss_inputs.get("question"):
            return Question.from_json(stored, tokens[:-1], example.images)
        end = mask.rindex(1) + 1
        start = mask.rindex(0, 0, end) + 1
        if row.is_text:
            start = max(start, min(TEXT_PROMPT, end // 2))
            asked = tokenizer.decode(tokens[:start])
            return Question(example.id, tokens[:start], tokens[start:end], asked, None, row.metadata)
        asked, reference, tag, context, calls = row.prompt or "", row.target, "", None, None
        if row.conversation:
            messages = row.conversation.messages
            turn = len(row.conversation.last_prompt.messages)
            written = tokenizer.decode(tokens[start : end - 1])
            asked, tag = messages[turn - 1]["content"] if turn else "", _reasoning_end(messages[turn], written)
            reference = written if "tool_calls" in messages[turn] else messages[turn]["content"]
            reference = reference.rpartition(tag)[2].lstrip() if tag and tag in reference else reference
            context = [{name: each[name] for name in each if name != "weight"} for each in messages[:turn]]
            calls = [call["function"] for call in messages[turn].get("tool_calls", ())] or None
        tools = row.conversation.tools if row.conversation else None
        prompt, target = tokens[:start], tokens[start:end]
        images = tuple(each for each in example.images if each.start < start)
        return Question(row.id, prompt, target, asked, reference, row.metadata, tag, context, tools, calls, images)

    @staticmethod
    def from_json(stored: str, prompt: list[int], images: tuple[ExampleImage, ...] = ()) -> "Question":
        return Question(prompt=prompt, images=images, **json.loads(stored))

    def to_json(self) -> str:
        """Returns all but the prompt's tokens and images, as a token table holds it."""
        return json.dumps({name: value for name, value in vars(self).items() if name not in ("prompt", "images")})

    @property
    def has_images(self) -> bool:
        return any("images" in message for message in self.context or ())

    @property
    def group(self) -> str:
        """A hash of the prompt, letter case and outer space aside. Rows that share one aren't independent.

        Nor are rows that share an image, so for a prompt with images it is a hash of the first.
        """
        if images := [image for each in self.context or () for image in each.get("images", ())]:
            return str(images[0]["sha256"][:16])
        texts = [each["content"] for each in self.context] if self.context else [self.asked]
        return f"{key([text.strip().casefold() for text in texts], self.tools):016x}"

    def reasoning_in(self, answer: str) -> str | None:
        """Returns an answer's reasoning without its tags, or None unless the answer closes some."""
        reasoning, tag, _ = answer.rpartition(self.reasoning_end or THINK_END)
        return reasoning.strip().removeprefix(THINK.opening).strip() if tag else None

    def without_reasoning(self, answer: str, has_stopped: bool) -> str:
        """Returns what follows the reasoning, which is nothing if the answer was cut off within it."""
        if self.reasoning_end and self.reasoning_end in answer:
            return answer.rpartition(self.reasoning_end)[2]
        return answer if has_stopped or not self.reasoning_end else ""


def _reasoning_end(message: dict[str, Any], written: str) -> str:
    """Returns the tag that parts reasoning from the answer, in a turn as its template wrote it."""
    if THINK_END in written:
        return THINK_END
    content = message["content"].strip()
    found = _CLOSING_TAG.search(written.rpartition(content)[0]) if content else None
    return found[1] if found else ""

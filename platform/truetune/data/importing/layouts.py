"""Layouts, which map a file's columns to a manifest row: by the user's flags, or by a known format such as Alpaca."""

import re
from dataclasses import dataclass
from typing import Any

from truetune.data.conversation import Message, as_context
from truetune.data.importing.cells import Cells, Said
from truetune.data.importing.chats.templated import untemplated
from truetune.data.importing.fields import Template
from truetune.data.rows import CHAT, PAIR, PROMPT, TEXT
from truetune.data.strict_json import RowError
from truetune.errors import quote

Fields = dict[str, Any]  # a manifest row's fields, before its id and metadata are added

ALPACA = "### Instruction:\n{instruction}\n\n### Response:\n"
ALPACA_WITH_INPUT = "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
_ANSWER = re.compile("completions?|response|output|answer|target")


@dataclass(frozen=True)
class NamedColumns:
    """The layout that --prompt and --target, or --text, describe. With no prompt, the target is plain text."""

    prompt: Template | None
    target: Template
    as_chat: bool = False
    name: str = "the columns that you named"

    @property
    def fields(self) -> list[str]:
        return [*self.target.fields, *(self.prompt.fields if self.prompt else ())]

    def row(self, cells: Cells) -> Fields:
        if self.prompt is None:
            return {"schema_version": TEXT, "text": cells.render(self.target, objects=False)}
        prompt = cells.asked(self.prompt)
        target = cells.answer(self.target, prompt)
        return _pair(cells, prompt, target, self.as_chat, earlier(cells, is_known=False))


@dataclass(frozen=True)
class Pairs:
    """A column of prompts and one of answers, as text or as messages, with any system prompt and history."""

    name: str
    prompt: str
    target: str
    as_chat: bool

    def row(self, cells: Cells) -> Fields:
        prompt = self.prompt_of(cells)
        return _pair(cells, prompt, cells.answer(Template.of(self.target), prompt), self.as_chat, earlier(cells))

    def prompt_of(self, cells: Cells) -> Said:
        prompt = cells.asked(Template.of(self.prompt))
        if self.prompt != "instruction" or not isinstance(prompt, str):
            return prompt
        more = cells.optional("input")
        if self.as_chat:
            return f"{prompt}\n\n{more}" if more else prompt
        return (ALPACA_WITH_INPUT if more else ALPACA).format(instruction=prompt, input=more)


@dataclass(frozen=True)
class Chats:
    name: str
    column: str

    @property
    def fields(self) -> list[str]:
        return [self.column]

    def row(self, cells: Cells) -> Fields:
        messages = cells.messages(self.column)
        lacks_answer = messages and messages[-1]["role"] != "assistant"
        if lacks_answer and (key := next(filter(_ANSWER.fullmatch, cells.unread()), None)):
            raise RowError(
                f"the conversation's last answer may be in {quote(key)}. "
                f"Pass --prompt {self.column} --target {key}, or else --ignore {key}."
            )
        system, turns = cells.system(), cells.history(is_known=False)
        return chat(cells, system, with_history(turns, messages))


@dataclass(frozen=True)
class Prompts:
    """A column or a template of prompts, as text or as messages, with no answers."""

    prompt: Template
    as_chat: bool
    name: str = "prompts alone"

    @property
    def fields(self) -> list[str]:
        return list(self.prompt.fields)

    def row(self, cells: Cells) -> Fields:
        prompt = cells.asked(self.prompt)
        if isinstance(prompt, str) and not self.as_chat:
            refuse_context(cells, earlier(cells, is_known=False))
            return {"schema_version": PROMPT, "prompt": prompt}
        has_tools = not isinstance(prompt, str) or cells.has_tools()
        fields = chat(cells, cells.system(), with_history(cells.history(), as_messages("user", prompt)), has_tools)
        tools = {"tools": fields["tools"]} if "tools" in fields else {}
        return {"schema_version": PROMPT, "prompt": fields["messages"]} | tools


class AlreadyManifest:
    name = "a manifest"

    def row(self, cells: Cells) -> Fields:
        cells.read.update(cells.values)
        return {key: value for key, value in cells.values.items() if key != "metadata"}


def _pair(cells: Cells, prompt: Said, target: Said, as_chat: bool, before: list[Message]) -> Fields:
    """Returns a pair; or a conversation, if asked or if a side is messages. Of those, only the target is learned."""
    if isinstance(prompt, str) and isinstance(target, str):
        if not as_chat:
            refuse_context(cells, before)
            return {"schema_version": PAIR, "prompt": prompt, "target": target}
        if cells.is_literal or not (rendered := untemplated(prompt + target)):
            return chat(cells, [], [*before, *_exchange(prompt, target)], has_tools=cells.has_tools())
        prompt, target = rendered[:-1], rendered[-1:]
    asked, answer = as_messages("user", prompt), as_messages("assistant", target)
    answer = answer[len(asked) :] if answer[: len(asked)] == asked else answer  # some targets repeat their prompt
    system = [each for each in before if each["role"] == "system"]
    return chat(cells, system, [*with_history(before[len(system) :], as_context(asked)), *answer])


def chat(cells: Cells, system: list[Message], messages: list[Message], has_tools: bool = True) -> Fields:
    messages = cells.with_system(messages if messages[:1] == system else system + messages)
    messages, tools = cells.with_tools(messages) if has_tools else (messages, [])
    return {"schema_version": CHAT, "messages": messages} | ({"tools": tools} if tools else {})


def as_messages(role: str, said: Said) -> list[Message]:
    return [{"role": role, "content": said}] if isinstance(said, str) else said


def _exchange(prompt: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def earlier(cells: Cells, is_known: bool = True) -> list[Message]:
    """Returns the system prompt and the history. Beside columns that the user named, only the target is learned."""
    system, turns = cells.system(is_known), cells.history(is_known)
    return system + (turns if is_known else as_context(turns))


def with_history(turns: list[Message], messages: list[Message]) -> list[Message]:
    """Returns the messages with earlier turns after their system prompt, unless they have those turns already."""
    start = int(bool(messages) and messages[0]["role"] == "system")
    own = [each.get("content") for each in messages[start : start + len(turns)]]
    return messages if own == [each.get("content") for each in turns] else messages[:start] + turns + messages[start:]


def refuse_context(cells: Cells, before: list[Message]) -> None:
    """Raises if a row of plain strings would lose a system prompt, a history or tools."""
    if before or cells.has_tools():
        what = "a system prompt or a history" if before else "tools"
        raise RowError(
            f"the row has {what}, which a pair has no place for. Pass --chat; or leave that column out with --ignore."
        )

"""Layouts, which map a file's columns to a manifest row: by the user's flags, or by a known format such as Alpaca."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from truetune.data.conversation import Message
from truetune.data.importing.chats import messages_of, tools_of
from truetune.data.importing.fields import Template, as_text, key_in, look_up, steps_of
from truetune.data.rows import CHAT, PAIR, TEXT
from truetune.data.strict_json import RowError

Fields = dict[str, Any]  # a manifest row's fields, before its id and metadata are added

ALPACA = "### Instruction:\n{instruction}\n\n### Response:\n"
ALPACA_WITH_INPUT = "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
NEUTRAL_COLUMNS = ("id", "metadata", "schema_version", "split")  # they say nothing about a file's layout


class Cells:
    """A source row's values, with a note of which columns have been read."""

    def __init__(self, values: dict[str, Any], unused: set[str]) -> None:
        self.values, self.unused, self.read = values, unused, set[str | None]()

    def get(self, name: str) -> Any:
        key = key_in(self.values, name)
        self.read.add(key)
        return None if key is None else self.values[key]

    def render(self, template: Template) -> str:
        self.read.update(key_in(self.values, steps_of(self.values, name)[0]) for name in template.fields)
        return template.render(self.values)

    def text(self, name: str) -> str:
        return self.render(Template("{}", (name,)))

    def optional(self, name: str) -> str:
        text = as_text(name, self.get(name))
        return text if text.strip() else ""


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
            return {"schema_version": TEXT, "text": cells.render(self.target)}
        return _pair(cells.render(self.prompt), cells.render(self.target), self.as_chat)


@dataclass(frozen=True)
class Pairs:
    """The layout of Alpaca files and of prompt/completion files."""

    name: str
    prompt: str
    target: str
    as_chat: bool

    def row(self, cells: Cells) -> Fields:
        before = [*_system(cells), *_history(cells.get("history"))]
        if before and not self.as_chat:
            raise RowError("the row has a system prompt or a history, which a pair has no place for. Pass --chat.")
        prompt = cells.text(self.prompt)
        if self.prompt == "instruction":
            more = cells.optional("input")
            if self.as_chat:
                prompt += f"\n\n{more}" * bool(more)
            else:
                prompt = (ALPACA_WITH_INPUT if more else ALPACA).format(instruction=prompt, input=more)
        return _pair(prompt, cells.text(self.target), self.as_chat, before)


@dataclass(frozen=True)
class Chats:
    name: str
    column: str
    context: str | None = None  # a column of messages that come first, and aren't to be learnt

    def row(self, cells: Cells) -> Fields:
        def messages(name: str) -> list[Message]:
            cells.get(name)
            return messages_of(name, look_up(cells.values, name), cells.unused)

        before = messages(self.context) if self.context else []
        own = [each | {"weight": 0} if each["role"] == "assistant" else each for each in before] + messages(self.column)
        system = _system(cells)
        row: Fields = {"schema_version": CHAT, "messages": own if own[:1] == system else system + own}
        tools = tools_of(cells.get("tools") or cells.get("functions") or [])
        return row | {"tools": tools} if tools else row


class AlreadyManifest:
    name = "a manifest"

    def row(self, cells: Cells) -> Fields:
        cells.read.update(cells.values)
        return {key: value for key, value in cells.values.items() if key != "metadata"}


Layout = NamedColumns | Pairs | Chats | AlreadyManifest


def recognise(sample: Sequence[dict[str, Any]], as_chat: bool) -> Layout | None:
    """Detects the layout from the columns of a file's first rows. Returns None if it is no known one."""
    columns = {str(key).strip().casefold(): value for values in sample[::-1] for key, value in values.items()}
    if columns.get("schema_version") in (PAIR, CHAT, TEXT) and not as_chat:
        return AlreadyManifest()
    if "messages" in columns:
        return Chats("OpenAI chat", "messages")
    if column := next((name for name in ("conversations", "conversation") if name in columns), None):
        return Chats("ShareGPT", column)
    if isinstance(columns.get("prompt"), list) and isinstance(columns.get("completion"), list):
        return Chats("prompt/completion messages", "completion", context="prompt")
    as_chat = as_chat or any(
        values.get(key_in(values, name) or "") for values in sample for name in ("system", "history")
    )
    if {"instruction", "output"} <= columns.keys():
        return Pairs("Alpaca", "instruction", "output", as_chat)
    for target in ("completion", "target"):
        if {"prompt", target} <= columns.keys():
            return Pairs(f"prompt/{target}", "prompt", target, as_chat)
    # Beside another column, such as a label, "text" is more likely a prompt than a document.
    if columns.keys() - NEUTRAL_COLUMNS == {"text"} and not as_chat:
        return NamedColumns(None, Template("{}", ("text",)), name="plain text")
    return None


def prompt_template(layout: object) -> str | None:
    """Returns the text that a layout puts around each prompt, with the columns' names in braces, if it puts any."""
    if isinstance(layout, NamedColumns) and layout.prompt and layout.prompt.pattern != "{}":
        return layout.prompt.pattern.format(*(f"{{{name}}}" for name in layout.prompt.fields))
    return ALPACA if isinstance(layout, Pairs) and layout.prompt == "instruction" and not layout.as_chat else None


def _pair(prompt: str, target: str, as_chat: bool, before: Sequence[Message] = ()) -> Fields:
    if not as_chat:
        return {"schema_version": PAIR, "prompt": prompt, "target": target}
    return {"schema_version": CHAT, "messages": [*before, *_exchange(prompt, target)]}


def _exchange(prompt: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def _system(cells: Cells) -> list[Message]:
    text = cells.optional("system")
    return [{"role": "system", "content": text}] if text else []


def _history(pairs: Any) -> list[Message]:
    if pairs and not (isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)):
        raise RowError("history isn't an array of [question, answer] pairs. Make it one or leave it out.")
    return [message for pair in pairs or () for message in _exchange(*pair)]

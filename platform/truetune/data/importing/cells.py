"""Reads a row's cells as text or as messages, and remembers which of them were read."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from truetune.data.conversation import Message
from truetune.data.importing.chats.marks import is_empty
from truetune.data.importing.chats.messages import MessageReader, messages_in
from truetune.data.importing.chats.parts import is_part
from truetune.data.importing.chats.tools import Tool, drop_padding, is_padded, stray_nulls, tools_of
from truetune.data.importing.fields import (
    MissingField,
    Template,
    as_json,
    as_text,
    decoded,
    key_in,
    look_up,
    steps_of,
    without_nulls,
)
from truetune.data.importing.source_row import Notes, Nulls, Struct
from truetune.data.strict_json import RowError, kind
from truetune.errors import quote

Said = str | list[Message]
SYSTEM_COLUMNS = ("system", "systemInstruction", "system_instruction")
TOOL_COLUMNS = ("tools", "functions", "toolConfig", "tool_config", "available_tools")


@dataclass(frozen=True)
class CellOptions:
    ignored: frozenset[str] = frozenset()  # columns, keys of messages and kinds of part, in lower case
    literal: bool = False  # whether a string is text even if it holds messages
    nulls: Nulls | None = None
    system: str | None = None  # a system prompt, or a column's name
    system_is_column: bool = False  # by the file's first rows


class Cells:
    def __init__(self, values: dict[str, Any], options: CellOptions, notes: Notes) -> None:
        self.values, self.read = values, set[str | None]()
        self._options, self._notes = options, notes
        self._reader, self._padded = MessageReader(notes.unused, options.ignored, options.literal), False

    def get(self, name: str) -> Any:
        key = key_in(self.values, name)
        self.read.add(key)
        return None if key is None else self.values[key]

    def unread(self) -> dict[str, Any]:
        """Returns the filled cells that nothing has read, by their names in lower case."""
        left = ((key, value) for key, value in self.values.items() if key not in self.read and not is_empty(value))
        return {str(key).strip().casefold(): value for key, value in left}

    def optional(self, name: str) -> str:
        text = self._text(name, self.get(name), objects=True)
        return text if text.strip() else ""

    def said(self, template: Template) -> Said:
        """Returns the messages that a field holds, or else the template's text."""
        name = template.fields[0]
        if template.is_one_field and (messages := self._messages_in(name, self.field(name))):
            return self._converted(name, messages)
        return self.render(template)

    def render(self, template: Template, objects: bool = True) -> str:
        """Returns the template's text. With `objects`, a field that is an object or an array gives its JSON."""
        if template.otherwise and not all(map(self._is_filled, template.fields)):
            return self.render(template.otherwise, objects)
        texts = [self._text(name, self.field(name), objects) for name in template.fields]
        if not any(text.strip() for text in texts):
            raise RowError(f"{' and '.join(map(quote, template.fields))} is empty. Fill it in or delete the row.")
        return template.pattern.format(*texts)

    def messages(self, name: str) -> list[Message]:
        return self._converted(name, decoded(name, self.field(name)))

    def system(self) -> list[Message]:
        """Returns the message that a column such as `system` holds, if there is one."""
        return [message for name in SYSTEM_COLUMNS for message in self._reader.system(name, self.get(name))]

    def with_system(self, messages: list[Message]) -> list[Message]:
        """Returns the messages with the one that --system gives before them, unless they have their own."""
        if not (text := self._options.system):
            return messages
        name = text.removeprefix("{").removesuffix("}")
        if self._options.system_is_column:
            given = self.get(name)
        else:
            given = self.field(name) if text == f"{{{name}}}" and name.replace(".", "").isidentifier() else text
        system = self._reader.system(name, given)
        if not messages or messages[0]["role"] != "system":
            return system + messages
        if messages[:1] != system:
            self._notes.warn("system", "Some rows have a system prompt of their own, which --system doesn't replace.")
        return messages

    def has_tools(self) -> bool:
        """Returns whether a column such as `tools` defines functions, and isn't just named so."""
        for name in TOOL_COLUMNS:
            with suppress(RowError):
                if not is_empty(given := self.values.get(key_in(self.values, name) or "")):
                    return all(isinstance(tool, dict) and "function" in tool for tool in tools_of(given))
        return False

    def with_tools(self, messages: list[Message]) -> tuple[list[Message], list[Tool]]:
        """Returns the messages and the row's tools, without the nulls that Arrow has padded them with."""
        given: Any = next((value for name in TOOL_COLUMNS if not is_empty(value := self.get(name))), [])
        tools = tools_of(given)
        if self._options.nulls == "keep":
            return messages, tools
        cleaned = drop_padding(messages, tools, self._padded or self._options.nulls == "drop")
        if cleaned != (messages, tools) and not self._options.nulls:
            self._notes.warn(
                "nulls", "Nulls in tools and their calls were dropped, as Arrow's padding. Or pass --nulls keep."
            )
        if not self._options.nulls and (names := stray_nulls(*cleaned)):
            self._notes.warn(
                "stray nulls",
                f"A tool call is trained on with null for {quote(names[0])}, which Arrow also writes for keys that "
                "a row lacks. Pass --nulls drop, or --nulls keep.",
            )
        return cleaned

    def field(self, name: str) -> Any:
        """Returns a column's or a nested field's value, and raises if the row has none."""
        self.read.add(key_in(self.values, steps_of(self.values, name)[0]))
        return look_up(self.values, name)

    def _is_filled(self, name: str) -> bool:
        with suppress(MissingField):
            return bool(self._text(name, self.field(name), objects=True))
        return False

    def _messages_in(self, name: str, value: Any) -> list[Any] | None:
        return None if self._options.literal else messages_in(name, value)

    def _converted(self, name: str, messages: Any) -> list[Message]:
        self._padded |= is_padded(messages)
        return self._reader.messages(name, messages)

    def _text(self, name: str, value: Any, objects: bool) -> str:
        is_parts = isinstance(value, list) and any(is_part(each) and "type" in each for each in value)
        if self._messages_in(name, value) or (is_parts and not self._options.literal):
            raise RowError(
                f"{quote(name)} holds messages or their parts, not text. Name a column of messages alone, with "
                "--messages, --prompt or --target; or pass --literal to train on its JSON."
            )
        if not (objects and isinstance(value, dict | list)):
            return as_text(name, value)
        first = value[0] if isinstance(value, list) and value else value
        if self._options.nulls == "drop":
            value = without_nulls(value)
        elif (
            isinstance(first, Struct)
            and not self._options.nulls
            and as_json(name, without_nulls(value)) != as_json(name, value)
        ):
            raise RowError(
                f"{quote(name)} has nulls, which Arrow also writes for keys that a row lacks. "
                "Pass --nulls drop, or --nulls keep."
            )
        text = as_json(name, value)
        self._notes.warn(
            f"object {name}",
            f"{quote(name)} is {kind(value)}, so it is trained on as JSON, such as {quote(value)}. "
            "For a part of it, name a field inside it, as in a.b or a.0.",
        )
        return text

"""Reads a row's cells as text or as messages, and remembers which of them were read."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from truetune.data.conversation import Message
from truetune.data.importing.chats.marks import is_empty
from truetune.data.importing.chats.messages import ROLES, MessageReader, is_conversation, messages_in
from truetune.data.importing.chats.parts import is_part
from truetune.data.importing.chats.tools import Tool, drop_padding, is_padded, stray_nulls, tools_of
from truetune.data.importing.context import (
    HISTORY_COLUMNS,
    SYSTEM_COLUMNS,
    TOOL_COLUMNS,
    are_turns,
    defines_tools,
    fields_named,
    is_a_definition,
    is_a_prompt,
    prompt_key,
)
from truetune.data.importing.fields import (
    MissingField,
    Route,
    Template,
    as_json,
    as_text,
    decoded,
    holders_along,
    key_in,
    look_up,
    names_in,
    opened,
    without_nulls,
)
from truetune.data.importing.source_row import Notes, Nulls, Struct
from truetune.data.strict_json import RowError, kind
from truetune.errors import quote

Said = str | list[Message]
RESPONSES = re.compile(r"\.(choices\.message|candidates\.content)\.role$")  # OpenAI's and Gemini's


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
        self.routes = set[Route]()  # of all that was read, where `read` has only the columns
        self._around: dict[Route, dict[str, Any]] = {}  # the objects that hold the prompt, from the innermost
        self._defined: list[Any] = []  # the row's tools, once they are read
        self._options, self._notes = options, notes
        self._reader, self._padded = MessageReader(notes.unused, options.ignored, options.literal), False

    def get(self, name: str) -> Any:
        key = key_in(self.values, name)
        if key is None:
            return None
        self._mark((key,))
        return self.values[key]

    @property
    def is_literal(self) -> bool:
        return self._options.literal

    @property
    def inline_images(self) -> list[Any]:
        """The sources of the images among the parts of the messages that have been read."""
        return self._reader.images

    @property
    def has_image_parts(self) -> bool:
        return self._reader.has_marks

    def _context(self, names: Sequence[str], fits: Callable[[Any], bool] = lambda _: True) -> tuple[str, Any] | None:
        """Reads the filled field of one of these names that is nearest to the prompt. Returns its name and value."""
        found = [(route, value) for route, value in self._near(names) if is_empty(value) or fits(value)]
        filled = [(route, value) for route, value in found if not is_empty(value)]
        for route, value in found:
            if is_empty(value) or value == filled[0][1]:
                self._mark(route)
        return (str(filled[0][0][-1]), filled[0][1]) if filled else None

    def _near(self, names: Sequence[str]) -> Iterator[tuple[Route, Any]]:
        """Yields the unread fields of these names: those around the prompt, and then the row's."""
        found = fields_named(names, [*self._around.items(), ((), self.values)], self._options.ignored)
        return (each for each in found if each[0] not in self.routes)

    def _mark(self, route: Route) -> None:
        self.read.add(str(route[0]))
        self.routes.add(route)

    def unread(self) -> dict[str, Any]:
        """Returns the filled cells that nothing has read, by their names in lower case."""
        left = ((key, value) for key, value in self.values.items() if key not in self.read and not is_empty(value))
        return {str(key).strip().casefold(): value for key, value in left}

    def optional(self, name: str) -> str:
        text = self._text(name, self.get(name), objects=True)
        return text if text.strip() else ""

    def said(self, template: Template) -> Said:
        """Returns the messages that a field holds, or else the template's text."""
        if template.is_one_field and (messages := self._messages_in(name := template.fields[0], self.field(name))):
            return self._converted(name, messages)
        return self.render(template)

    def asked(self, template: Template) -> Said:
        """Returns a prompt, which may be a request's body. It notes where to look for tools and the like."""
        for name in template.fields:
            with suppress(MissingField):  # the template may have an alternative
                self._look_around(look_up(self.values, name)[0])
        if template.is_one_field and not self.is_literal:
            route, value = look_up(self.values, name := template.fields[0])
            if key := prompt_key(body := opened(value)):
                self._look_around((*route, key))
                self._mark((*route, key))
                return as_text(name, body[key]) if isinstance(body[key], str) else self._converted(name, body[key])
        return self.said(template)

    def answer(self, template: Template, prompt: Said | None) -> Said:
        """Returns an answer, and refuses a service's whole response. After messages, one with a role is a message."""
        name = template.fields[0]
        if self.is_literal or not template.is_one_field:
            return self.said(template)
        value, follows_messages = opened(self.field(name)), isinstance(prompt, list)
        if not isinstance(value, dict | list) or messages_in(name, value):
            return self.said(template)
        if follows_messages and isinstance(value, dict) and str(value.get("role")) in ROLES:
            return self._converted(name, [value])
        for inner in names_in({name: value}):
            if RESPONSES.search(inner) or (follows_messages and inner.endswith(".role")):
                raise RowError(
                    f"{quote(name)} is a service's whole response, and not just its message. Name that, as in "
                    f"{quote(inner.removesuffix('.role'), 200)}; or pass --literal to train on its JSON."
                )
            if inner == f"{name}.toolCallId":  # the Vercel AI SDK's
                raise RowError(
                    f"{quote(name)} holds tool calls outside a message. Make them the tool_calls of an assistant's "
                    "message; or pass --literal to train on their JSON."
                )
        return self.said(template)

    def _look_around(self, route: Route) -> None:
        self._around = dict(reversed(list(holders_along(self.values, route)))) | self._around

    def render(self, template: Template, objects: bool = True) -> str:
        """Returns the template's text. With `objects`, a field that is an object or an array gives its JSON."""
        if template.otherwise and not all(map(self._is_filled, template.fields)):
            return self.render(template.otherwise, objects)
        texts = [self._text(name, self.field(name), objects) for name in template.fields]
        if texts and not any(text.strip() for text in texts):
            raise RowError(f"{' and '.join(map(quote, template.fields))} is empty. Fill it in or delete the row.")
        return template.pattern.format(*texts)

    def messages(self, name: str) -> list[Message]:
        self._look_around(look_up(self.values, name)[0])
        return self._converted(name, decoded(name, self.field(name)))

    def system(self, is_known: bool = True) -> list[Message]:
        """Returns the message that a field such as `system` holds, if there is one.

        In a table that isn't of a known kind, one word there, such as "linux", is a name and not a prompt.
        """
        if not is_known and self._options.system_is_column:
            return []
        is_responses_api = any(route[-1] == "input" for route in self.routes if len(route) > 1)
        names = (*SYSTEM_COLUMNS, "instructions") if is_responses_api else SYSTEM_COLUMNS
        found = self._context(names, lambda value: is_known or is_a_prompt(value))
        return self._reader.system(*found) if found else []

    def history(self, is_known: bool = True) -> list[Message]:
        """Returns the earlier turns that a field such as `history` holds, as messages or as pairs of texts."""
        if not (found := self._context(HISTORY_COLUMNS, lambda value: is_known or are_turns(opened(value)))):
            return []
        name, turns = found[0], decoded(*found)
        if is_conversation(turns):
            return self._converted(name, turns)
        if turns and not are_turns(turns):
            raise RowError(f"{name} isn't an array of [question, answer] pairs. Make it one or leave it out.")
        roles = ("user", "assistant")
        return [{"role": role, "content": text} for pair in turns or () for role, text in zip(roles, pair, strict=True)]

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
        return any(defines_tools(value) for _, value in self._near(TOOL_COLUMNS))

    def with_tools(self, messages: list[Message]) -> tuple[list[Message], list[Tool]]:
        """Returns the messages and the row's tools, without the nulls that Arrow has padded them with."""
        if found := self._context(TOOL_COLUMNS):
            self._defined = tools_of(found[1])
        tools = self._defined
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
        route, value = look_up(self.values, name)
        self._mark(route)
        return value

    def _is_filled(self, name: str) -> bool:
        with suppress(MissingField):
            return bool(self._text(name, self.field(name), objects=True))
        return False

    def _messages_in(self, name: str, value: Any) -> list[Any] | None:
        return None if self._options.literal else messages_in(name, value)

    def _converted(self, name: str, messages: Any) -> list[Message]:
        self._padded |= is_padded(messages)
        if isinstance(messages, list) and (defined := list(filter(is_a_definition, messages))):
            self._defined = tools_of([each["content"] for each in defined])
            messages = [each for each in messages if each not in defined]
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

"""Converts other tools' messages to a manifest's."""

import re
from collections.abc import Collection, Mapping
from itertools import groupby
from typing import Any

from truetune.data.conversation import KEYS, Message
from truetune.data.conversation import ROLES as OUR_ROLES
from truetune.data.importing.chats.marks import (
    LEARN_WHEN,
    is_empty,
    is_learned,
    is_mark,
    refuse_media,
    refuse_media_file,
    refuse_rejected,
)
from truetune.data.importing.chats.parts import MARK, MessagePart, is_data, is_part, is_result_in_parts, parts_of
from truetune.data.importing.chats.tools import call_of
from truetune.data.importing.fields import as_json, as_text, decoded, number_in
from truetune.data.importing.unused import unused_in
from truetune.data.strict_json import RowError, kind
from truetune.errors import quote

CALLERS = ("function_call", "tool_call")  # roles whose content is a tool call
ROLES = {
    **{role: role for role in OUR_ROLES},
    "developer": "system",
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "bot", "chatbot", "ai", *CALLERS], "assistant"),
    **dict.fromkeys(["observation", "observations", "function", "function_response", "ipython"], "tool"),
    "tool_response": "tool",
}
SYNONYMS = {"from": "role", "thinking": "reasoning_content", "reasoning": "reasoning_content"}
SYNONYMS |= dict.fromkeys(["value", "parts"], "content")
_MESSAGE_KEYS = {*KEYS, *SYNONYMS, *LEARN_WHEN, "text", "function_call"}
_SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.IGNORECASE)


def is_message(value: Any) -> bool:
    """Returns whether a value has a known speaker and something said. {"role": "CEO", "name": "Ann"} hasn't."""
    if not isinstance(value, dict):
        return False
    keys = {SYNONYMS.get(str(key).casefold(), str(key).casefold()): item for key, item in value.items() if item}
    is_said = bool(keys.keys() & {"content", "text", "tool_calls"}) and not {"from", "value", "to"} <= value.keys()
    return is_said and str(keys.get("role")).strip().casefold() in ROLES


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_message, value))


def messages_in(name: str, cell: Any) -> list[Any] | None:
    """Returns the messages that a cell holds, as they are or as text, or None if it holds none."""
    if isinstance(cell, str):
        if not (re.match(r"""\s*\[?\s*\{\s*["']""", cell) and cell.rstrip()[-1] in "]}" and _SPEAKER.search(cell)):
            return None
        try:
            cell = decoded(name, cell)
        except RowError as error:
            raise RowError(f"{error} It seems to hold messages; if it is only text, pass --literal.") from None
    if isinstance(cell, dict):  # one with other keys, such as a request's body, is data
        keys = {str(key).casefold() for key, value in cell.items() if not is_empty(value)}
        cell = cell.get("messages") if keys == {"messages"} else [cell] if keys <= _MESSAGE_KEYS else None
    return cell if is_conversation(cell) else None


class MessageReader:
    """Converts messages, leaving out the keys and parts that are `ignored`. It adds other dropped keys to `unused`."""

    def __init__(self, unused: set[str], ignored: Collection[str], literal: bool) -> None:
        self._unused, self._ignored, self._literal = unused, ignored, literal
        self.images: list[Any] = []  # the sources that the marks in the messages' texts number
        self.has_marks = False

    def messages(self, name: str, given: Any) -> list[Message]:
        given = decoded(name, given)
        if not isinstance(given, list) or not all(isinstance(each, dict) for each in given):
            raise RowError(f"{quote(name)} isn't an array of objects. Give each message a role and a content.")
        messages: list[Message] = []
        goes_on = False
        for each in given:
            # ms-swift and OpenAI's Responses write one turn as several items.
            is_item = not (each.get("role") or each.get("from")) and "type" in each and is_part(each)
            joins, goes_on = goes_on or is_item or each.get("role") == "tool_call", is_item
            for message in self._converted(name, {"role": "assistant", "content": [each]} if is_item else each):
                if joins and messages and _continues(messages[-1], message):
                    calls = messages[-1].get("tool_calls", []) + message.get("tool_calls", [])
                    message = messages.pop() | message | ({"tool_calls": calls} if calls else {})
                messages.append({key: message[key] for key in KEYS if key in message})
        return messages

    def system(self, name: str, given: Any) -> list[Message]:
        """Returns a system message, if a column holds text, parts or Gemini's object of parts."""
        content = given.get("parts", given) if isinstance(given, dict) else given
        if is_empty(content):
            return []
        messages = self._converted(name, {"role": "system", "content": content})
        if any(message.keys() != {"role", "content"} or message["role"] != "system" for message in messages):
            raise RowError(f"{quote(name)} has a part that isn't text. Make the system prompt one string.")
        return [message for message in messages if message["content"].strip()]

    def _converted(self, name: str, given: Mapping[str, Any]) -> list[Message]:
        """Returns one message, after a tool's message for each result that is among its parts."""
        keys: Message = {}
        for key, value in given.items():
            word = str(key).casefold()
            known = SYNONYMS.get(word, word)
            if value is not None and word not in self._ignored and keys.setdefault(known, value) != value:
                raise RowError(f"a message has two values for its {known}. Keep one of them.")
        if isinstance(more := keys.get("additional_kwargs"), dict):  # where LangChain keeps the service's own keys
            for key in {"tool_calls", "function_call", "reasoning_content"}.difference(self._ignored):
                if more.get(key) and not keys.get(key) and not (key == "function_call" and keys.get("tool_calls")):
                    keys[key] = more[key]
        speaker = as_text("role", keys.pop("role", None)).strip().casefold()
        if speaker not in ROLES and "tool_call_id" in keys:  # Langfuse gives the tool's name as the role
            keys, speaker = {"name": given.get("role")} | keys, "tool"
        message: Message = {"role": ROLES.get(speaker, speaker)}
        calls = self._calls(keys, "content" if speaker in CALLERS else "function_call")
        content = keys.pop("content" if "content" in keys else "text", None)
        message |= {key: keys.pop(key) for key in ("name", "tool_call_id", "reasoning_content") if key in keys}
        parts = self._parts(message["role"], content, are_parts=bool(given.get("parts"))) + calls
        parts = [self._marked(part, message["role"]) if part.kind == "image" else part for part in parts]
        said = [part for part in parts if part.kind != "result"]
        results = [{"role": "tool", **part.value} for part in parts if part.kind == "result"]
        self._read_marks(name, message, keys, said)
        _add_parts(message, said)
        return results if results and not said else [*results, message]

    def _marked(self, image: MessagePart, role: str) -> MessagePart:
        """Returns an image as a mark in the text, so that layouts can go on treating a content as a string."""
        if role != "user":
            raise RowError("an image is in a message that isn't the user's. Move it there, or pass --ignore image.")
        if image.value is not None and image.value not in self.images:
            self.images.append(image.value)
        self.has_marks = True
        number = "" if image.value is None else self.images.index(image.value)
        return MessagePart("text", f"{MARK}{number}{MARK}", image.extra)

    def _calls(self, keys: Message, older: str) -> list[MessagePart]:
        """Takes a message's calls from its keys: from `tool_calls`, or from the `older` key that held them."""
        given = [decoded("tool_calls", keys.pop(key, None) or []) for key in (older, "tool_calls")]
        old, new = ([self._call(call) for call in (each if isinstance(each, list) else [each])] for each in given)
        if old and new and _functions(old) != _functions(new):
            raise RowError(
                f"a message has different calls in {older} and tool_calls. Put them all in one; or pass "
                f"--ignore {older if older != 'content' else 'tool_calls'}."
            )
        return old or new

    def _call(self, call: Any) -> MessagePart:
        if not isinstance(call, dict):
            return MessagePart("call", call, {})
        marks = {key.casefold(): value for key, value in call.items() if is_mark(key.casefold())}
        rest = {key: value for key, value in call.items() if key.casefold() not in marks}
        return MessagePart(
            "call", call_of(rest), {key: value for key, value in marks.items() if key not in self._ignored}
        )

    def _parts(self, role: str, content: Any, are_parts: bool) -> list[MessagePart]:
        if content is None:
            return []
        if not isinstance(content, list | dict):
            return [MessagePart("text", as_text("content", content), {})]
        if role == "tool" and not is_result_in_parts(content):
            return [MessagePart("text", as_json("content", content), {})]
        if role in ("user", "assistant") and not are_parts and is_data(content, self._ignored):
            if self._literal:
                return [MessagePart("text", as_json("content", content), {})]
            raise RowError(
                f"a message's content is {kind(content)}, {quote(content)}, and not text or its parts. "
                "Make it a string; or pass --literal to train on its JSON."
            )
        return parts_of(content, self._ignored) or [MessagePart("text", "", {})]

    def _read_marks(self, name: str, message: Message, extra: Message, parts: list[MessagePart]) -> None:
        """Sets an assistant's weight from its marks and those of its parts, and notes the keys that are dropped."""
        holders = [
            {key: value for key, value in each.items() if not is_empty(value)}
            for each in (extra, *(part.extra for part in parts))
        ]
        for holder in holders:
            refuse_media(holder, "a message")
            if holder and message["role"] == "user":
                for found in unused_in(holder, (), self._ignored):
                    refuse_media_file(found, "a message")
            # A mark that asks to learn a user's words is not followed.
            followed = [
                key
                for key in holder.keys() & LEARN_WHEN
                if message["role"] == "assistant" or number_in(holder[key]) != LEARN_WHEN[key]
            ]
            self._unused.update(f"{name}.{key}" for key in holder.keys() - followed)
        if message["role"] != "assistant":
            return
        whole = is_learned(holders[0], "an assistant's message")
        if holders[0] and whole is not False:
            refuse_rejected(holders[0], self._ignored)
        own = [is_learned(holder, "a part of an assistant's message") for holder in holders[1:]]
        if not parts or "reasoning_content" in message:
            own.append(None)  # text that is in no part has no mark of its own
        learned = {whole is not False if each is None else each for each in own}
        if len(learned) > 1 or (whole is False and True in learned):
            key = next(key for holder in holders[1:] for key in holder if key in LEARN_WHEN)
            raise RowError(
                f"by {quote(key)}, only some parts of an assistant's message are to be learned, but a message is "
                f"learned whole or not at all. Make them separate messages; or, to learn all, pass --ignore {key}."
            )
        if learned == {False}:
            message["weight"] = 0


def _functions(calls: list[MessagePart]) -> list[Any]:
    return [call.value.get("function") if isinstance(call.value, dict) else call.value for call in calls]


def _add_parts(message: Message, parts: list[MessagePart]) -> None:
    order = [each for each, _ in groupby(part.kind for part in parts if part.kind == "call" or part.value.strip())]
    if order != [each for each in ("reasoning", "text", "call") if each in order]:
        raise RowError(
            f"a message has its parts in the order {', '.join(order)}, but a chat template writes reasoning, then "
            "text, then calls. Make them separate messages."
        )
    for part in parts:
        if part.kind == "call":
            message.setdefault("tool_calls", []).append(part.value)
        else:
            key = "content" if part.kind == "text" else "reasoning_content"
            message[key] = as_text(key, message.get(key)) + part.value


def _continues(earlier: Message, later: Message) -> bool:
    """Returns whether two messages can be one turn of the assistant's, with nothing lost or reordered."""
    said = [key for key in ("reasoning_content", "content", "tool_calls") if earlier.get(key)]
    adds = {key for key in ("reasoning_content", "content") if later.get(key)}
    return (
        earlier["role"] == later["role"] == "assistant"
        and earlier.get("weight") == later.get("weight")
        and (not adds or (said == ["reasoning_content"] and adds == {"content"}))
    )

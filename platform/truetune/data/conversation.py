"""Validates a chat row's messages and tools."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from truetune.data.images.parts import MAX_IMAGES, parse_parts
from truetune.data.strict_json import RowError, canonical, kind, parse_object
from truetune.errors import nearest, quote

Message = dict[str, Any]

ROLES = ("system", "user", "assistant", "tool")
KEYS = ("role", "content", "name", "tool_call_id", "tool_calls", "reasoning_content", "weight")
ASSISTANT_KEYS = ("tool_calls", "reasoning_content", "weight")
MAX_MESSAGES = 1000  # masking takes time in the square of their number


@dataclass(frozen=True)
class Conversation:
    """Messages and tools in the form that chat templates expect: no nulls, and tool-call arguments as an object.

    A message's `content` is always a string. `images/parts.py` says how a message holds its images.
    """

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None

    @property
    def turns(self) -> list[int]:
        """The indexes of the assistant's messages."""
        return [position for position, message in enumerate(self.messages) if message["role"] == "assistant"]

    @property
    def opening(self) -> list[Message]:
        """The prompt: all messages before the assistant's first answer to the user. A greeting is no answer."""
        asked = next((position for position, message in enumerate(self.messages) if message["role"] == "user"), None)
        answered = None if asked is None else next((turn for turn in self.turns if turn > asked), None)
        return self.messages[:answered]

    @property
    def images(self) -> list[str]:
        """The hash of each image, in order."""
        return [image["sha256"] for message in self.messages for image in message.get("images", ())]

    def answered(self, answer: Message) -> "Conversation":
        """Returns a prompt followed by an answer, which alone is learned."""
        return Conversation([*as_context(self.messages), {"role": "assistant"} | answer], self.tools)

    @property
    def last_prompt(self) -> "Conversation":
        """The messages before the last turn that is learned."""
        last = max(turn for turn in self.turns if self.messages[turn].get("weight", 1))
        return Conversation(self.messages[:last], self.tools)


def transcript(messages: Sequence[Message]) -> str:
    """Returns messages for a person to read, with a line for each text and each tool call."""
    lines = []
    for message in messages:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        said = [message["content"], *(f"{x['name']}({json.dumps(x['arguments'], ensure_ascii=False)})" for x in calls)]
        lines += [f"{message['role']}: {each}" for each in filter(None, said)] or [f"{message['role']}:"]
    return "\n".join(lines)


def as_context(messages: list[Any]) -> list[Any]:
    """Returns the messages with none of the assistant's to be learned. They needn't be validated yet."""
    return [x | {"weight": 0} if isinstance(x, dict) and x.get("role") == "assistant" else x for x in messages]


def parse_conversation(messages: Any, tools: Any, is_prompt: bool = False) -> Conversation:
    """Validates a conversation, which has an answer to learn from or else, as a prompt, awaits one."""
    if not isinstance(messages, list):
        raise RowError(f"messages is {kind(messages)}. Make it an array of objects with a role and a content.")
    if len(messages) > MAX_MESSAGES:
        raise RowError(f"there are over {MAX_MESSAGES:,} messages, the limit. Cut the conversation into several rows.")
    parsed = [_message(message, f"message {number}") for number, message in enumerate(messages, 1)]
    if is_prompt and not (parsed and parsed[-1]["role"] in ("user", "tool")):
        raise RowError("a prompt must end with the user's message, or with a tool's. Add one, or delete the last.")
    if not is_prompt and not any(message["role"] == "assistant" and message.get("weight", 1) for message in parsed):
        raise RowError("there is no assistant message to learn from. Add one or delete the row.")
    if sum(len(message.get("images", ())) for message in parsed) > MAX_IMAGES:
        raise RowError(f"there are over {MAX_IMAGES} images, the limit. Cut the conversation into several rows.")
    if not isinstance(tools, list | None):
        raise RowError(f"tools is {kind(tools)}. Make it an array or leave it out.")
    for number, tool in enumerate(tools or (), 1):
        _function(tool, f"tool {number}")
    return Conversation(parsed, tools or None)


def _message(given: Any, where: str) -> Message:
    if not isinstance(given, dict):
        raise RowError(f"{where} is {kind(given)}. Make it an object with a role and a content.")
    message = {key: value for key, value in given.items() if value is not None and value != []}
    role = message.get("role")
    if role not in ROLES:
        raise RowError(f"the role of {where} is {quote(role)}. Make it one of {', '.join(ROLES)}.")
    parts = parse_parts(message.pop("content"), role, where) if isinstance(message.get("content"), list) else {}
    for key, value in message.items():
        if key not in KEYS:
            fix = f'Did you mean "{match}"?' if (match := nearest(key, KEYS)) else "Delete it."
            raise RowError(f"{where} has the unknown field {quote(key)}. {fix}")
        if key in ASSISTANT_KEYS and role != "assistant":
            raise RowError(f"{where} has {key}, which only an assistant's can have. Delete it or correct the role.")
        if key not in ("tool_calls", "weight") and not isinstance(value, str):
            raise RowError(f"the {key} of {where} is {kind(value)}. Make it a string.")
    message |= parts
    if message.get("weight", 1) not in (0, 1):
        raise RowError(f"the weight of {where} is {quote(message['weight'])}. Make it 0 or 1.")
    if (calls := message.get("tool_calls")) is not None:
        if not isinstance(calls, list):
            raise RowError(f"the tool_calls of {where} is {kind(calls)}. Make it an array.")
        message["tool_calls"] = [_call(call, f"tool call {n} of {where}") for n, call in enumerate(calls, 1)]
    elif role in ("user", "assistant") and not (message.get("content", "").strip() or "images" in message):
        raise RowError(f"the content of {where} is empty. Fill it in or delete the message.")
    message.setdefault("content", "")
    return message


def _call(call: Any, where: str) -> dict[str, Any]:
    function = _function(call, where)
    if unknown := function.keys() - {"name", "arguments", "id", "type"}:
        raise RowError(f'{where} has the unknown field {quote(min(unknown))}. A function has a "name" and "arguments".')
    if misplaced := call.keys() & {"arguments", "parameters", "args"}:
        raise RowError(f"{where} has {min(misplaced)} beside its function. Move it into function.arguments.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):  # as OpenAI's files have them; a template would quote them a second time
        try:
            arguments = parse_object(arguments.encode())
            canonical(arguments)  # refuses a lone surrogate
        except RowError:
            raise RowError(f"the arguments of {where} aren't a valid JSON object. Correct them.") from None
    if not isinstance(arguments, dict):
        raise RowError(f"the arguments of {where} are {kind(arguments)}. Make them an object.")
    return call | {"function": function | {"arguments": arguments}}


def _function(holder: Any, where: str) -> dict[str, Any]:
    function = holder.get("function") if isinstance(holder, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]):
        raise RowError(f'{where} has no function.name. Write it like {{"function": {{"name": ...}}}}.')
    return function

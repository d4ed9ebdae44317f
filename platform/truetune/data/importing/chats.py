"""Converts OpenAI and ShareGPT conversations to a manifest's messages and tools."""

from collections.abc import Mapping
from typing import Any

from truetune.data.conversation import KEYS, Message
from truetune.data.importing.fields import as_text
from truetune.data.strict_json import RowError, kind, parse_object
from truetune.errors import quote

ROLES = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "ipython"], "tool"),
}
SYNONYMS = {"from": "role", "value": "content", "thinking": "reasoning_content", "reasoning": "reasoning_content"}
SYNONYMS |= {"loss": "weight", "train": "weight"}


def messages_of(name: str, given: Any, unused: set[str]) -> list[Message]:
    """Converts the column `name` to messages, and adds the message keys that it drops to `unused`."""
    messages = _decoded(name, given)
    if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
        raise RowError(f"{quote(name)} isn't an array of objects. Give each message a role and a content.")
    return [_message(name, message, unused) for message in messages]


def tools_of(given: Any) -> list[dict[str, Any]]:
    tools = _decoded("tools", given)
    if not isinstance(tools, list):
        raise RowError(f"tools is {kind(tools)}. Make it an array.")
    return list(map(_wrapped, tools))


def _message(name: str, given: Mapping[str, Any], unused: set[str]) -> Message:
    message: Message = {}
    for key, value in given.items():
        word = str(key).casefold()
        known = SYNONYMS.get(word, word)
        if value is not None and message.setdefault(known, value) != value:
            raise RowError(f"a message has two values for its {known}. Keep one of them.")
    speaker = as_text("role", message.get("role")).strip().casefold()
    message["role"] = ROLES.get(speaker, speaker)
    calls = message.pop("content", None) if speaker == "function_call" else message.pop("function_call", None)
    if calls := _decoded("tool_calls", calls or message.pop("tool_calls", None) or []):
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    if "content" in message:
        message["content"] = _text(message["content"])
    weight = message.pop("weight", 1)
    if message["role"] == "assistant" and weight != 1:
        message["weight"] = 0 if weight == 0 else weight
    unused.update(f"{name}.{key}" for key in message.keys() - KEYS)
    return {key: message[key] for key in KEYS if key in message}


def _text(content: Any) -> str:
    if not isinstance(content, list):
        return as_text("content", content)
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise RowError("a message has a part that isn't text, such as an image. Delete the part or the row.")
    return "".join(part["text"] for part in content)


def _call(call: Any) -> Any:
    """Converts a bare tool call to OpenAI's form. It may have its id beside its name, or another key for arguments."""
    if not (isinstance(call, dict) and "name" in call):
        return call
    function = {
        "arguments" if key in ("parameters", "args") else key: value for key, value in call.items() if key != "type"
    }
    return ({"id": function.pop("id")} if "id" in function else {}) | _wrapped(function)


def _wrapped(function: Any) -> Any:
    """Wraps a bare function, which is how older files give a tool or a call, in OpenAI's form."""
    return {"type": "function", "function": function} if isinstance(function, dict) and "name" in function else function


def _decoded(name: str, value: Any) -> Any:
    """Parses the value if it is a string: CSV cells and some ShareGPT fields hold JSON as text."""
    if not isinstance(value, str):
        return value
    try:
        return parse_object(b'{"":%b}' % value.encode(errors="surrogatepass"))[""]
    except RowError:
        raise RowError(f"{quote(name)} is text that isn't valid JSON: {quote(value)}. Correct it.") from None

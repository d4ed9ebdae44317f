"""Finds what belongs to a prompt and lies beside it: a system prompt, a history and tools."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

from truetune.data.importing.chats.marks import is_empty
from truetune.data.importing.chats.messages import is_conversation
from truetune.data.importing.chats.tools import tools_of
from truetune.data.importing.fields import Route, opened
from truetune.data.strict_json import RowError

SYSTEM_COLUMNS = (
    "system",
    "systemInstruction",
    "system_instruction",
    "system_prompt",
    "systemPrompt",
    "system_message",
)
HISTORY_COLUMNS = ("history", "chat_history", "conversation_history")
REQUEST_KEYS = ("messages", "contents", "input")  # which hold the messages in a request's body
# Objects in which tracing tools keep a request's settings, as in LangSmith's extra.invocation_params.tools.
SETTINGS = ("config", "extra", "invocation_params", "modelparameters", "model_parameters", "params")
TOOL_COLUMNS = ("tools", "functions", "toolConfig", "tool_config", "available_tools")


def fields_named(
    names: Sequence[str], holders: Sequence[tuple[Route, dict[str, Any]]], ignored: Collection[str]
) -> Iterator[tuple[Route, Any]]:
    """Yields the fields of these names in each holder, and then those in the holders' settings."""
    wanted, queue = {name.casefold() for name in names}, list(holders)
    for route, holder in queue:
        for key, value in holder.items():
            if (word := str(key).strip().casefold()) in ignored:
                continue
            if word in wanted:
                yield (*route, key), value
            elif word in SETTINGS and isinstance(settings := opened(value), dict):
                queue.append(((*route, key), settings))


def prompt_key(body: Any) -> str | None:
    """Returns the key of the prompt, if a value is a request's body: it has messages, or a model and a text."""
    if not isinstance(body, dict):
        return None
    for key in REQUEST_KEYS:
        if is_conversation(body.get(key)) or ("model" in body and key != "messages" and isinstance(body.get(key), str)):
            return key
    return None


def defines_tools(value: Any) -> bool:
    """Returns whether a value is a list of functions, and not, say, a recipe's tools."""
    with suppress(RowError):
        tools = [] if is_empty(value) else tools_of(value)
        return bool(tools) and all(isinstance(tool, dict) and "function" in tool for tool in tools)
    return False


def is_a_definition(message: Any) -> bool:
    """Returns whether a message is a tool's definition, which is how Langfuse records LangChain's tools."""
    if not (isinstance(message, dict) and message.get("role") == "tool" and not message.get("tool_call_id")):
        return False
    content = message.get("content")
    return isinstance(content, dict) and content.get("type") == "function" and defines_tools([content])


def is_a_prompt(value: Any) -> bool:
    """Returns whether a value could be a system prompt. One word, such as "linux", is a name."""
    if isinstance(value, str):
        return not re.fullmatch(r"[\w./:+-]*(?<!\.)", value.strip(), re.ASCII)
    return isinstance(value, list) or (isinstance(value, dict) and "parts" in value)


def are_turns(value: Any) -> bool:
    """Returns whether a value is messages, or pairs of a question and an answer."""
    are_pairs = isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value)
    return are_pairs or is_conversation(value)

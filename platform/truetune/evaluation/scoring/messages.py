"""Turns what a model has written into an assistant's message, with its reasoning and its tool calls apart."""

import json
import re
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from truetune.evaluation.scoring.call_syntax import CallSyntax, Untyped
from truetune.evaluation.scoring.literals import read_literal

THINKING = ("<think>", "</think>")


def as_message(
    written: str,
    syntax: CallSyntax | None,
    schemas: Mapping[str, Any],
    number: int = 0,
    tags: tuple[str, str] = THINKING,
) -> dict[str, Any]:
    """Returns the message. `schemas` has each tool's parameters by its name, and `number` makes the calls' ids differ.

    A call that can't be read has no arguments, and is marked `is_malformed`.
    """
    opening, closing = syntax.reasoning_tags if syntax else tags
    reasoning, _, text = written.partition(closing) if closing in written else ("", "", written)
    message: dict[str, Any] = {"role": "assistant", "content": text.strip()}
    if reasoning := reasoning.strip().removeprefix(opening).strip():
        message["reasoning_content"] = reasoning
    if not (syntax and (sign := re.search(syntax.sign, text))):
        return message
    calls: list[dict[str, Any]] = []
    for place, call in enumerate(syntax.calls(text)):
        types = (schemas.get(str(call.name)) or {}).get("properties") or {}
        arguments = {name: _typed(value, types.get(name)) for name, value in (call.arguments or {}).items()}
        function = {"name": call.name or "unknown", "arguments": arguments}
        id_ = f"c{number:04d}{place:04d}"  # Mistral's template wants 9 characters
        calls.append({"id": id_, "type": "function", "function": function})
        calls[-1] |= {"is_malformed": True} if call.arguments is None else {}
    return message | {"content": text[: sign.start()].strip(), "tool_calls": calls}


def in_openai_form(message: dict[str, Any], text: str) -> dict[str, Any]:
    """Returns the message with its calls' arguments as JSON. If a call can't be read, it has the answer's `text`."""
    calls = message.get("tool_calls", [])
    if not calls or any(call.get("is_malformed") for call in calls):
        return {name: message[name] for name in message if name != "tool_calls"} | {"content": text.strip()}
    functions = [
        x["function"] | {"arguments": json.dumps(x["function"]["arguments"], ensure_ascii=False)} for x in calls
    ]
    written = [{"id": uuid.uuid4().hex[:9], "type": "function", "function": each} for each in functions]
    return message | {"content": message["content"] or None, "tool_calls": written}


def _typed(value: Any, schema: Any) -> Any:
    """An argument that was written with nothing to show its type is a string, unless its schema wants another."""
    if not isinstance(value, Untyped):
        return value
    if isinstance(schema, dict) and schema.get("type") != "string":
        with suppress(ValueError, RecursionError):
            literal, end = read_literal(value, 0)
            if not value[end:].strip():
                return literal
    return str(value)

"""`truetune generate` with no prompt: a conversation in the terminal."""

import importlib
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from truetune.cli.serving.responder import Manner, Responder
from truetune.data.strict_json import RowError
from truetune.errors import Stopped

HELP = "Type a message. /new forgets the conversation, Ctrl-C stops an answer, and Ctrl-D ends the chat."
HELP_WITHOUT_HISTORY = "Type a prompt. Each stands alone, as in training. Ctrl-D ends the chat."
TOOL = "result of {name}> "


def chat(responder: Responder, opening: list[dict[str, Any]], tools: Any, manner: Callable[[], Manner]) -> None:
    """`opening` is what each conversation starts with. A model that wasn't trained on any takes each line by itself."""
    remembers = responder.model.prompting.chat and not responder.model.files.head
    print(manual := HELP if remembers else HELP_WITHOUT_HISTORY, file=sys.stderr)
    signal.signal(signal.SIGTERM, _end)  # the caller makes it a Ctrl-C, which here stops only an answer
    messages, calls = opening, list[dict[str, Any]]()
    with suppress(ImportError):
        importlib.import_module("readline")  # with it, a line can be edited and an earlier one called up
    while line := _next_line(TOOL.format_map(calls[0]["function"]) if calls else "> "):
        if line.strip() == "/new":
            messages, calls = opening, []
            continue
        if line.strip() == "/help":
            print(manual, file=sys.stderr)
            continue
        said = {"role": "tool", "tool_call_id": calls[0]["id"]} if calls else {"role": "user"}
        asking = [*messages, said | {"content": line}]
        if calls := calls[1:]:
            messages = asking
            continue
        try:
            response = responder.respond(responder.chat(asking, tools), manner(), _show)
        except RowError as error:
            print(f"Error: {error}", file=sys.stderr)
            continue
        except KeyboardInterrupt:
            print("\nStopped. That message is forgotten.", file=sys.stderr)
            messages = _without_open_calls(messages)
            continue
        calls = response.message.get("tool_calls", [])
        print("".join("\n{name}({arguments})".format_map(call["function"]) for call in calls), flush=True)
        if response.finish_reason == "length":
            print("Warning: it was cut off. Raise --max-new-tokens.", file=sys.stderr)
        if remembers and (calls or response.message["content"]):
            messages = [*asking, response.message]


def _without_open_calls(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the conversation up to its last full answer, since a tool call can't stay without all of its results."""
    kept = list(messages)
    while kept and (kept[-1]["role"] in ("user", "tool") or kept[-1].get("tool_calls")):
        kept.pop()
    return kept


def _end(*_: object) -> None:
    raise Stopped("Interrupted.")


def _show(delta: dict[str, Any]) -> None:
    for name, text in delta.items():
        print(text, end="", flush=True, file=sys.stdout if name == "content" else sys.stderr)


def _next_line(cue: str) -> str:
    """Returns the next line that isn't blank, or nothing at the end of the input."""
    with suppress(EOFError):
        while not (line := input(cue if sys.stdin.isatty() else "")).strip():
            pass
        return line
    return ""

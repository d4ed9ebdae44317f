"""A conversation of markers, which shows where a template writes each part of a real one, and which it drops."""

from collections.abc import Iterator
from typing import Any

from truetune.data.conversation import Conversation, Message


class MarkedConversation:
    """A copy of a conversation in which each text, tool and argument is replaced by a unique marker."""

    def __init__(self, conversation: Conversation, marker: str) -> None:
        self._marker = marker
        self.parts: dict[str, str] = {}  # what each marker stands for
        self.owners: dict[str, int] = {}  # the position of each one's message; -1 for the tools
        self.tools = conversation.tools and [
            tool | {"function": tool["function"] | {"name": self._mark(-1, "the tools")}} for tool in conversation.tools
        ]
        self.messages = [
            message | dict(self._marked(message, position)) for position, message in enumerate(conversation.messages)
        ]

    def _marked(self, message: Message, position: int) -> Iterator[tuple[str, Any]]:
        name = f"message {position + 1} ({message['role']})"
        if message["content"].strip():
            yield "content", self._mark(position, f"the text of {name}")
        if images := message.get("images"):  # they go before the marker, so that none cuts it
            yield "images", [{"sha256": "", "at": 0}] * len(images)
        if message.get("reasoning_content"):
            yield "reasoning_content", self._mark(position, f"the reasoning of {name}")
        if calls := message.get("tool_calls"):
            yield "tool_calls", [self._call(call, position, f"a tool call of {name}") for call in calls]

    def _call(self, call: dict[str, Any], position: int, what: str) -> dict[str, Any]:
        return call | {"function": {"name": self._mark(position, what), "arguments": {"a": self._mark(position, what)}}}

    def _mark(self, position: int, what: str) -> str:
        mark = f"{self._marker}{len(self.parts):06d}"
        self.parts[mark], self.owners[mark] = what, position
        return mark

"""Renders a chat template, and finds the assistant's turns in the rendered text.

Stock templates don't mark those turns, and rendering a conversation's first messages needn't give a prefix of
the whole rendering. So we render it again with markers in it, and see where they land.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from truetune.data.conversation import Conversation, Message
from truetune.data.strict_json import RowError
from truetune.errors import first_line, quote

TEMPLATE_FIX = "Set model.chat_template to chatml, plain or a .jinja file."
TODAY = datetime(2024, 7, 26)  # for templates that write the date; Llama 3's own default
MARKER = "7301958246"  # digits survive any escaping or change of case
QUESTION = {"role": "user", "content": "a"}
ANSWER = {"role": "assistant", "content": MARKER}

Span = tuple[int, int]


@dataclass(frozen=True)
class ChatTemplate:
    sources: dict[str, str]  # by name: "default", and for a few models "tool_use"
    variables: dict[str, str]  # such as bos_token
    added_tokens: dict[str, bool]  # whether each is special

    @staticmethod
    def of(tokenizer: Any) -> "ChatTemplate | None":
        """Returns the template of a transformers tokenizer, or None if it has none."""
        sources = tokenizer.chat_template
        sources = sources if isinstance(sources, dict) else {"default": sources}
        if not sources.get("default"):
            return None
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
        tokens = {token.content: token.special for _, token in sorted(added.items())}
        return ChatTemplate(sources, tokenizer.special_tokens_map, tokens)

    def render(self, messages: list[Message], tools: Any = None, prompting: bool = False) -> str:
        # Private, but the public functions let no one replace the clock, and the bytes mustn't depend on the day.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        source = self.sources.get("tool_use" if tools else "default", self.sources["default"])
        given = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": prompting}
        try:
            return _compile_jinja_template(source).render(self.variables | given, strftime_now=TODAY.strftime)
        except Exception as error:  # a template is a program, and can fail in any way
            raise RowError(
                f"the chat template fails on it: {quote(first_line(error), 200)}. Change the row, or the template. "
                + TEMPLATE_FIX
            ) from None

    @cached_property
    def turn_ends(self) -> tuple[str, ...]:
        """The end-of-turn tokens: the one after the last answer, then the one after any turn if that differs."""
        after = self.render([QUESTION, ANSWER]).partition(MARKER)[2].lstrip()
        tokens = sorted(filter(str.strip, self.added_tokens), key=len, reverse=True)
        last = next((token for token in tokens if after.startswith(token)), None)
        if not last:
            raise RowError(
                f"the chat template ends an answer with {quote(after)}, which isn't a special token of this "
                "tokenizer, so the model couldn't learn when to stop. Set model.chat_template to plain."
            )
        asked = self.render([QUESTION]).rstrip()
        after = self.render([QUESTION, ANSWER, QUESTION]).partition(MARKER)[2].lstrip()
        others = [token for token in tokens if token != last and asked.endswith(token) and after.startswith(token)]
        return (last, *others)

    def spans(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """Returns the rendered text and the character range of each supervised turn, with its end-of-turn token."""
        messages, tools = conversation.messages, conversation.tools
        if found := self._special_tokens.search(json.dumps([messages, tools], ensure_ascii=False)):
            raise RowError(
                f"the conversation holds the special token {quote(found[0])}, which would be read as the "
                "template's own. Delete it or spell it otherwise."
            )
        text, marker = self.render(messages, tools), MARKER
        while marker in text:
            marker += marker[::-1]
        self._check_parts(conversation, marker)
        spans, end = [], 0
        for position in conversation.turns:
            start = self._turn_start(conversation, position, text, marker)
            previous_end, end = end, self._turn_end(text, start)
            if start < max(previous_end, 1) or not end:
                raise _uncertain(position, "it has no start and end of its own")
            spans += [(start, end)] if messages[position].get("weight", 1) else []
        return text, spans

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        tokens = [*self.turn_ends, *(token for token, special in self.added_tokens.items() if special)]
        return re.compile("|".join(re.escape(json.dumps(token, ensure_ascii=False)[1:-1]) for token in tokens))

    @cached_property
    def _headers(self) -> list[str]:
        """The assistant's role headers: the generation prompt and that of an earlier answer. Either may be absent."""
        asked, headers = self.render([QUESTION]), []
        before_earlier_answer = self.render([QUESTION, ANSWER, QUESTION]).split(MARKER)[0]
        for text in (self.render([QUESTION], prompting=True), before_earlier_answer):
            differing = (at for at, (one, other) in enumerate(zip(asked, text, strict=False)) if one != other)
            headers.append(text[next(differing, len(asked)) :])
        return list(filter(str.strip, headers))

    def _turn_end(self, text: str, start: int) -> int:
        """Returns the offset just past the first end-of-turn token from `start`, or 0 if there is none."""
        return min((at + len(token) for token in self.turn_ends if (at := text.find(token, start)) >= 0), default=0)

    def _turn_start(self, conversation: Conversation, position: int, text: str, marker: str) -> int:
        """Returns the offset in `text` where a turn starts, found by rendering a marker in its stead.

        Later questions stay, since how a template writes a turn can depend on what follows it.
        """
        messages = conversation.messages
        question = next((n for n in range(position, len(messages)) if messages[n]["role"] == "user"), len(messages))
        probe = [*messages[:position], {"role": "assistant", "content": marker}, *messages[question:]]
        before, *after = self.render(probe, conversation.tools).split(marker)
        if len(after) != 1 or not after[0].lstrip().startswith(self.turn_ends):
            raise _uncertain(
                position, f"it doesn't write an answer there once and end it with {quote(self.turn_ends[0])}"
            )
        if text.startswith(before):
            return len(before)
        # A turn with reasoning or a tool call can open otherwise than an answer does.
        openings = ["".join(before.rpartition(header)[:2]) for header in self._headers] or [before.rstrip()]
        for opening in filter(None, openings):
            if text.startswith(opening) and not self._turn_end(before, len(opening)):
                return len(opening)
        raise _uncertain(position, "what it writes before the turn depends on the turn")

    def _check_parts(self, conversation: Conversation, marker: str) -> None:
        """Raises if the template drops a part of the conversation, or if a turn doesn't hold exactly its own parts."""
        marks = _MarkedConversation(conversation, marker + "0")
        text = self.render(marks.messages, marks.tools)
        found = {mark: text.find(mark) for mark in marks.parts}
        for mark, what in marks.parts.items():
            if found[mark] < 0:
                raise RowError(f"the chat template would drop {what}. {TEMPLATE_FIX}")
        for position, own in marks.turns.items():
            start = min(map(found.__getitem__, own))
            if "tool_calls" in marks.messages[position]:
                start = self._turn_start(Conversation(marks.messages, marks.tools), position, text, marker + "1")
            end = self._turn_end(text, start)
            if [mark for mark, at in found.items() if start <= at < end] != own:
                raise _uncertain(position, "it isn't one stretch of text up to an end-of-turn token")


class _MarkedConversation:
    """A copy of a conversation in which each text, tool and argument is replaced by a unique marker."""

    def __init__(self, conversation: Conversation, marker: str) -> None:
        self._marker = marker
        self.parts: dict[str, str] = {}  # what each marker stands for
        self.turns: dict[int, list[str]] = {position: [] for position in conversation.turns}
        self.tools = conversation.tools and [
            tool | {"function": tool["function"] | {"name": self._mark(None, "the tools")}}
            for tool in conversation.tools
        ]
        self.messages = [
            message | dict(self._marked(message, position, is_last=position == len(conversation.messages) - 1))
            for position, message in enumerate(conversation.messages)
        ]

    def _marked(self, message: Message, position: int, is_last: bool) -> Iterator[tuple[str, Any]]:
        name = f"message {position + 1} ({message['role']})"
        if message["content"].strip():
            yield "content", self._mark(position, f"the text of {name}")
        if is_last and message.get("reasoning_content"):  # that of earlier turns is often left out by design
            yield "reasoning_content", self._mark(position, f"the reasoning of {name}")
        if calls := message.get("tool_calls"):
            yield "tool_calls", [self._call(call, position, f"a tool call of {name}") for call in calls]

    def _call(self, call: dict[str, Any], position: int, what: str) -> dict[str, Any]:
        return call | {"function": {"name": self._mark(position, what), "arguments": {"a": self._mark(position, what)}}}

    def _mark(self, position: int | None, what: str) -> str:
        mark = f"{self._marker}{len(self.parts):06d}"
        self.parts[mark] = what
        if position is not None and position in self.turns:
            self.turns[position].append(mark)
        return mark


def _uncertain(position: int, why: str) -> RowError:
    return RowError(
        f"under this chat template, message {position + 1} can't be masked with certainty: {why}. {TEMPLATE_FIX}"
    )

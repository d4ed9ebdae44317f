"""Renders a chat template, and finds out by trial how it wants its messages and how it ends a turn."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import takewhile
from typing import Any

from truetune.data.conversation import Conversation, Message
from truetune.data.images.parts import as_parts
from truetune.data.strict_json import RowError
from truetune.errors import first_line, private_part, quote

TEMPLATE_FIX = "Set {setting} to chatml, plain or a .jinja file."
TODAY = datetime(2024, 7, 26)  # for templates that write the date; Llama 3's own default
MARKER = "7301958246"  # digits survive any escaping or change of case
QUESTION = {"role": "user", "content": "a"}
ANSWER = {"role": "assistant", "content": MARKER}
CALL = {"role": "assistant", "content": ""}
CALL_ID = "abcdefghi"  # of the length that Mistral's templates demand
RESULT = {"role": "tool", "content": "c", "name": "b", "tool_call_id": CALL_ID}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class ChatTemplateError(RowError):
    """A row can't be used under this chat template, and another template may do.

    `advice` is the fix, with `{setting}` in place of the job's key or the command's flag that names a template.
    """

    def __init__(self, problem: str, advice: str = TEMPLATE_FIX) -> None:
        super().__init__(problem, advice.format(setting="model.chat_template"))
        self.advice = advice

    def __reduce__(self) -> tuple[type["ChatTemplateError"], tuple[str, str]]:
        return ChatTemplateError, (self.problem, self.advice)

    def fix_with(self, setting: str) -> str:
        """Returns the fix for a user who names a template with `setting`, such as `--chat-template`."""
        return self.advice.format(setting=setting)


@dataclass(frozen=True)
class Dialect:
    """How a template wants a message, where templates differ."""

    has_parts: bool = False  # content is a list of parts, as for a model that also sees
    reasoning_key: str | None = None  # with "content", reasoning is a part of that; with None, it takes none
    arguments_as_text: bool = False
    no_content: str | None = ""  # of a message that only calls tools

    def of(self, message: Message) -> Message:
        """Returns the message in this dialect."""
        message, text = dict(message), message["content"]
        message["content"] = [{"type": "text", "text": text}] if self.has_parts else text
        if "images" in message:
            message["content"] = as_parts(message | {"content": text}, lambda _: {"type": "image"})
            del message["images"]
        if (reasoning := message.get("reasoning_content")) and self.reasoning_key == "content":
            message["content"] = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]
        elif reasoning and self.reasoning_key:
            message[self.reasoning_key] = reasoning
        if calls := message.get("tool_calls"):
            message["content"] = message["content"] or self.no_content
            message["tool_calls"] = [{"type": "function"} | call | {"function": self._function(call)} for call in calls]
        return message

    def _function(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        text = {"arguments": json.dumps(arguments, ensure_ascii=False)}
        return call["function"] | text if self.arguments_as_text else call["function"]


@dataclass(frozen=True)
class Stop:
    """The token that ends a turn."""

    token: str
    unwritten: str = ""  # what the template leaves out after a last turn: GLM's stops at the next speaker's token


@dataclass(frozen=True)
class ChatTemplate:
    sources: dict[str, str]  # by name: "default", and for a few models "tool_use"
    variables: dict[str, str]  # such as bos_token
    added_tokens: dict[str, bool]  # whether each is special

    @staticmethod
    def of(tokenizer: Any, new_tokens: Sequence[str] = ()) -> "ChatTemplate | None":
        """Returns a tokenizer's template, if it has one. Messages may hold the `new_tokens` that it doesn't use."""
        sources = tokenizer.chat_template
        sources = sources if isinstance(sources, dict) else {"default": sources}
        if not sources.get("default"):
            return None
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
        tokens = {token.content: token.special for _, token in sorted(added.items())}
        tokens |= {token: False for token in new_tokens if not any(token in each for each in sources.values())}
        return ChatTemplate(sources, tokenizer.special_tokens_map, tokens)

    def render(self, messages: list[Message], tools: Any = None, prompting: bool = False) -> str:
        """With `prompting`, it returns what a server sends to have these messages answered."""
        return self.render_as_given(list(map(self.dialect.of, messages)), tools, prompting)

    def render_as_given(self, messages: list[Message], tools: Any = None, prompting: bool = False) -> str:
        # Private, but the public functions let no one replace the clock, and the bytes mustn't depend on the day.
        compiled = private_part("transformers.utils.chat_template_utils:_compile_jinja_template")
        source = self.sources.get("tool_use" if tools else "default", self.sources["default"])
        given = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": prompting}
        try:
            return compiled(source).render(self.variables | given, strftime_now=TODAY.strftime)
        except Exception as error:  # a template is a program, and can fail in any way
            raise ChatTemplateError(
                f"the chat template fails on it: {quote(first_line(error), 200)}",
                f"Change the row, or the template. {TEMPLATE_FIX}",
            ) from None

    @cached_property
    def dialect(self) -> Dialect:
        def writes(dialect: Dialect, message: Message) -> bool:
            with suppress(RowError):
                text = self.render_as_given([dialect.of(QUESTION), dialect.of(message)])
                # What a template doesn't know, it prints as Python does, or as JSON.
                return MARKER in text and not re.search(rf"""': '{MARKER}|"(text|thinking)": ?"{MARKER}""", text)
            return False

        has_parts = not writes(Dialect(), ANSWER) and writes(Dialect(True), ANSWER)
        reasons = {"role": "assistant", "content": "b", "reasoning_content": MARKER}
        key = next((key for key in (*REASONING_KEYS, "content") if writes(Dialect(has_parts, key), reasons)), None)
        ways = [Dialect(has_parts, key, as_text, nothing) for nothing in ("", None) for as_text in (False, True)]
        return next((way for way in ways if writes(way, _call(MARKER))), ways[0])

    @cached_property
    def answer_stop(self) -> Stop:
        last, earlier = self._tails(ANSWER, QUESTION)
        if token := self._last_shared_token(last, earlier) or next(iter(self._leading_tokens(last)), None):
            return Stop(token)
        if last.strip() or not (tokens := self._leading_tokens(earlier)):
            raise ChatTemplateError(
                f"the chat template ends an answer with {quote(last)}, which isn't a special token of this tokenizer, "
                "so the model couldn't learn when to stop",
                "Add it to model.new_tokens, or set {setting} to plain.",
            )
        return Stop(tokens[0], tokens[0])

    @cached_property
    def call_stop(self) -> Stop:
        usual = self.answer_stop
        with suppress(RowError):
            last, earlier = self._tails(_call(MARKER), RESULT)
            if usual.unwritten:
                token = [*self._leading_tokens(earlier.removeprefix(last.rstrip())), usual.token][0]
                return Stop(token, token)
            if usual.token in last or not (tokens := self._added.findall(last)):
                return usual
            with suppress(RowError):  # DeepSeek R1's ends the turn only after a second call
                after_two = self._tails(_call(MARKER, 2), RESULT)[0]
                if after_two.startswith(last) and usual.token in after_two:
                    return Stop(usual.token, after_two.removeprefix(last))
            return Stop(tokens[-1])
        return usual

    @property
    def stop_tokens(self) -> list[str]:
        return list(dict.fromkeys([self.answer_stop.token, self.call_stop.token]))

    def refuse_special_tokens(self, conversation: Conversation) -> None:
        text = json.dumps([conversation.messages, conversation.tools], ensure_ascii=False)
        if found := next(filter(text.__contains__, self.stop_tokens), None) or next(
            iter(self._special.findall(text)), None
        ):
            raise RowError(
                f"the conversation holds the special token {quote(found)}, which would be read as the template's own",
                "Delete it or spell it otherwise.",
            )

    def defused(self, text: str) -> str:
        """Returns a tool's or a user's text with a space inside any special token, so that it stays text."""
        for token in (token for token, special in self.added_tokens.items() if special or token in self.stop_tokens):
            text = text.replace(token, f"{token[0]} {token[1:]}") if len(token) > 1 else text.replace(token, "")
        return text

    @cached_property
    def _special(self) -> re.Pattern[str]:
        tokens = [
            json.dumps(token, ensure_ascii=False)[1:-1] for token, special in self.added_tokens.items() if special
        ]
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    @cached_property
    def _added(self) -> re.Pattern[str]:
        tokens = sorted(filter(str.strip, self.added_tokens), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    def _tails(self, turn: Message, reply: Message) -> tuple[str, str]:
        """Returns what follows a turn's marker: when the turn is the last, and when it has a reply."""
        last, earlier = (self.render([QUESTION, turn, *more]).rpartition(MARKER)[2] for more in ([], [reply]))
        return last, earlier

    def _leading_tokens(self, text: str) -> list[str]:
        """Returns the added tokens that the text opens with, white space aside."""
        pieces = filter(str.strip, re.split(f"({self._added.pattern})", text))
        return list(takewhile(self.added_tokens.__contains__, pieces))

    def _last_shared_token(self, last: str, earlier: str) -> str | None:
        """Returns the last token that closes an answer wherever it stands, and doesn't open the next turn."""
        pairs = zip(self._leading_tokens(last), self._leading_tokens(earlier), strict=False)
        shared = [one for one, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        opens_turns = self._leading_tokens(self.render([QUESTION, ANSWER]).partition(MARKER)[0])
        return next((token for token in reversed(shared) if token not in opens_turns or token == shared[0]), None)


def uncertain(position: int, why: str) -> ChatTemplateError:
    """Returns the error for a message whose supervised tokens can't be told from the rest."""
    return ChatTemplateError(f"under this chat template, message {position + 1} can't be masked with certainty: {why}")


def _call(value: str, count: int = 1) -> Message:
    return CALL | {"tool_calls": [{"id": CALL_ID, "function": {"name": "b", "arguments": {"a": value}}}] * count}

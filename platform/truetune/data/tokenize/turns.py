"""Cuts a conversation into turns: the prompt that a server would send, and the answer that is supervised after it."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from truetune.data.conversation import Conversation, Message
from truetune.data.strict_json import RowError
from truetune.data.tokenize.chat_template import ANSWER, MARKER, QUESTION, ChatTemplate, ChatTemplateError, uncertain
from truetune.data.tokenize.marked import MarkedConversation
from truetune.data.tokenize.thinking import THINK, Tags, with_reasoning_apart
from truetune.errors import quote

MOST_REMEMBERED = 1000


@dataclass(frozen=True)
class Turn:
    position: int  # of its message
    prompt: str
    answer: str  # through its stop token


@dataclass(frozen=True)
class Turns:
    template: ChatTemplate
    _passed: set[int] = field(default_factory=set)  # the marked conversations that needn't be checked again, hashed

    def of(self, conversation: Conversation) -> tuple[list[Turn], str]:
        """Returns the supervised turns, and the whole conversation as the template writes it."""
        if not self._takes_reasoning_in_text:
            is_opened = THINK.tail_of(self._header).strip() == THINK.opening
            messages = [with_reasoning_apart(message, is_opened) for message in conversation.messages]
            conversation = replace(conversation, messages=messages)
        self.template.refuse_special_tokens(conversation)
        whole = self._render(conversation.messages, conversation)
        self._check_parts(conversation)
        if not (turns := list(self._turns(conversation))):
            raise RowError(
                "no assistant message answers a user, so the template can't prompt for any", "Add a question."
            )
        return turns, whole

    @cached_property
    def _tags(self) -> Tags | None:
        return Tags.of(self.template)

    @cached_property
    def _header(self) -> str:
        """What the template adds to have a question answered."""
        asked, prompt = (self.template.render([QUESTION], prompting=prompting) for prompting in (False, True))
        return prompt.removeprefix(os.path.commonprefix([asked, prompt]))  # noqa: RUF071 - of texts, not of paths

    @cached_property
    def _takes_reasoning_in_text(self) -> bool:
        """Whether an answer that opens with a `<think>` block can stay just as it is."""
        if self._tags != THINK:
            return not (self._tags or self.template.dialect.reasoning_key)
        text = THINK.around(MARKER) + MARKER
        prompt = self.template.render([QUESTION], prompting=True)
        whole = self.template.render([QUESTION, {"role": "assistant", "content": text}])
        is_plain = THINK.opening not in self.template.render([QUESTION, ANSWER]) + prompt
        return is_plain and whole.startswith(prompt + text) and not THINK.tail_of(prompt)

    def _render(self, messages: list[Message], conversation: Conversation, prompting: bool = False) -> str:
        if self._tags and not self.template.dialect.reasoning_key:  # it looks for reasoning in the text
            around = self._tags.around
            messages = [
                each | {"content": around(said) + each["content"]} if (said := each.get("reasoning_content")) else each
                for each in messages
            ]
        return self.template.render(messages, conversation.tools, prompting)

    def _turns(self, conversation: Conversation) -> Iterator[Turn]:
        for position in (turn for turn in conversation.turns if conversation.messages[turn].get("weight", 1)):
            try:
                yield self._turn(conversation, position)
            except RowError:
                if position >= len(conversation.opening):  # else it is a greeting, which no server could prompt for
                    raise

    def _turn(self, conversation: Conversation, position: int) -> Turn:
        messages, message = conversation.messages, conversation.messages[position]
        prompt = self._render(messages[:position], conversation, prompting=True)
        answer = self._after_prompt(prompt, self._render(messages[: position + 1], conversation), message, position)
        stop = self.template.call_stop if "tool_calls" in message else self.template.answer_stop
        if stop.unwritten and stop.token not in answer:
            answer = answer.rstrip() + stop.unwritten
        if stop.token not in answer or not prompt:
            raise uncertain(position, f"it doesn't put it between a prompt and {quote(stop.token)}")
        # A template may cut a text at these, which no marker would show.
        telling = [*(self._tags.names if self._tags else ()), *filter(None, [self._role_header])]
        for text in (message["content"].strip(), message.get("reasoning_content", "").strip()):
            if (found := next(filter(text.__contains__, telling), None)) and text not in answer:
                raise RowError(
                    f"the chat template would cut message {position + 1} at the {quote(found)} in it",
                    "Put reasoning only at the start of an answer, and spell any other mention otherwise.",
                )
        return Turn(position, prompt, answer[: answer.index(stop.token) + len(stop.token)])

    @cached_property
    def _role_header(self) -> str:
        return self._header.removesuffix(self._tags.tail_of(self._header) if self._tags else "").strip()

    def _after_prompt(self, prompt: str, text: str, message: Message, position: int) -> str:
        """Returns what a model should write after the prompt, given the `text` that ends with its message.

        Many templates open or close the reasoning in a prompt, and write it otherwise in an answer, or not at all.
        """
        tags, reasoning = self._tags, message.get("reasoning_content", "").strip()
        tail = tags.tail_of(prompt) if tags else ""
        is_closed = bool(tags and tags.closing in tail)
        if reasoning and is_closed:
            raise RowError(
                f"message {position + 1} has reasoning, but the chat template's prompt turns reasoning off",
                "Turn it on in model.chat_template_kwargs, as with {enable_thinking: true} or {thinking: true}, "
                "or delete it.",
            )
        if text.startswith(prompt):
            answer = text[len(prompt) :]
            if not tags or tags.closing in answer or not (reasoning or (tail and not is_closed)):
                return answer
        before, header = prompt.removesuffix(tail).rstrip(), self._role_header
        if text.startswith(before):
            answer = text[len(before) :].lstrip()
        elif header and before.endswith(header) and header in text and position:  # it writes an earlier turn otherwise
            answer = text.rpartition(header)[2].lstrip()
        else:
            raise uncertain(position, "what it writes before the turn isn't the prompt that it makes for the turn")
        if tags and tail and not is_closed and not reasoning and tags.closing in answer:
            return answer[answer.index(tags.closing) :]
        if tags:
            answer = tags.split(answer)[1]
            answer = tags.around(reasoning, bool(tail)) + answer if reasoning or (tail and not is_closed) else answer
        return answer

    def _check_parts(self, conversation: Conversation) -> None:
        """Raises if the template drops a part of the conversation, or if an answer doesn't hold exactly its own."""
        marked = MarkedConversation(conversation, MARKER)
        if (key := hash(json.dumps([marked.messages, marked.tools]))) in self._passed:
            return
        for turn in self._turns(Conversation(marked.messages, marked.tools)):
            for mark, what in marked.parts.items():
                owner = marked.owners[mark]
                if owner == turn.position and mark not in turn.answer and mark in turn.prompt:
                    raise uncertain(owner, "a part of it stands before its prompt's end")
                if owner != turn.position and mark in turn.answer:
                    raise uncertain(turn.position, "it isn't one stretch of text up to a stop token")
                if owner <= turn.position and mark not in turn.prompt + turn.answer:
                    # Templates leave out earlier reasoning by design, and some count the text beside a call as that.
                    is_past = 0 <= owner < turn.position
                    is_aside = "reasoning" in what or ("text" in what and "tool_calls" in marked.messages[owner])
                    if not (is_past and is_aside):
                        raise ChatTemplateError(f"the chat template would drop {what}")
        if len(self._passed) < MOST_REMEMBERED:
            self._passed.add(key)

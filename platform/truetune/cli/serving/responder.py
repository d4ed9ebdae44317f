"""Answers one conversation or text at a time, prompted as in training, and tells of the answer as it grows."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import regex

from truetune.cli.serving.opened import OpenedModel
from truetune.data.conversation import Conversation, Message, parse_conversation
from truetune.data.examples import ExampleImage
from truetune.data.strict_json import RowError
from truetune.data.tokenize.asking import answer_to_score, in_form, text_tokens, with_pinned_images
from truetune.evaluation.call_probes import call_syntax
from truetune.evaluation.scoring.call_syntax import CallSyntax
from truetune.evaluation.scoring.messages import THINKING, as_message, in_openai_form
from truetune.evaluation.task import probability_of
from truetune.job.model_head import ModelHead
from truetune.model.sampling.constraints import Constraint
from truetune.model.sampling.contract import Answer, Decoding, Prompt, Sampler

TEXTS = ("reasoning_content", "content")  # the parts of a message that are told as they grow


@dataclass(frozen=True)
class Asked:
    tokens: list[int]
    images: tuple[ExampleImage, ...] = ()
    is_chat: bool = False  # if so, reasoning and tool calls are taken out of the answer's text
    tools: Sequence[dict[str, Any]] = ()


@dataclass(frozen=True)
class Manner:
    """How an answer is drawn."""

    max_tokens: int
    temperature: float = 0
    top_p: float = 1
    key: int = 0
    stop_texts: Sequence[str] = ()
    constraint: Constraint | None = None
    is_one_call: bool = False  # if so, any tool calls after the first are dropped


@dataclass(frozen=True)
class Utterance:
    message: dict[str, Any]  # in OpenAI's form
    finish_reason: str
    tokens: int
    probability: float | None = None  # of a classifier's label


@dataclass
class _Telling:
    """Passes on what each new state of a message adds to the last."""

    tell: Callable[[dict[str, Any]], None]
    told: dict[str, str] = field(default_factory=lambda: dict.fromkeys(TEXTS, ""))

    def __call__(self, message: dict[str, Any]) -> None:
        for name, before in self.told.items():
            if (text := message.get(name) or "").startswith(before) and text != before:
                self.tell({name: text[len(before) :]})
                self.told[name] = text


@dataclass(frozen=True)
class Responder:
    model: OpenedModel
    sampler: Sampler

    def text(self, prompt: str) -> Asked:
        """Returns a text as it is, after a BOS if training had one."""
        return self._fitting(Asked(text_tokens(prompt, self.model.task.tokenizer, self.model.prompting)))

    def chat(self, messages: Sequence[Any], tools: Any = None) -> Asked:
        """Adds training's prompt template, system prompt and tools, where the messages have none. Raises RowError.

        An empty system message, or `tools` of [], leaves training's out.
        """
        tokenizer, prompting = self.model.task.tokenizer, self.model.prompting
        given, paths = with_pinned_images(list(map(_tidied, messages)), reads_files=False)
        if prompting.chat and prompting.system and given[0].get("role") != "system":
            given.insert(0, {"role": "system", "content": prompting.system})
        given = [each for each in given if each.get("content") or each.get("role") != "system"]
        is_scored = self.model.files.head == ModelHead()
        parsed = parse_conversation(
            given, (prompting.tools if tools is None else tools) or None, is_prompt=not is_scored
        )
        if is_scored:
            *prompt, answer = self._in_form(parsed.messages)
            return self._fitting(Asked(answer_to_score(prompt, answer["content"], tokenizer, prompting, parsed.tools)))
        if not prompting.chat and not (prompting.plain_text and tokenizer.template):
            if paths or parsed.tools or len(parsed.messages) > 1:
                raise RowError(
                    "the model was trained on single prompts, with no earlier turns, system prompt, tools or images",
                    "Send one user's message.",
                )
            return self.text(in_form(parsed.messages[0]["content"], prompting))
        tokens, images = tokenizer.encode_prompt(Conversation(self._in_form(parsed.messages), parsed.tools), paths)
        if parsed.tools and not self._syntax:
            raise RowError("the model's chat template has no tool calls that can be read back", "Leave out the tools.")
        return self._fitting(Asked(tokens, images, True, parsed.tools or ()))

    def respond(
        self,
        asked: Asked,
        manner: Manner,
        tell: Callable[[dict[str, Any]], None] | None = None,
        is_unwanted: Callable[[], bool] = bool,
    ) -> Utterance:
        """Returns the answer. `tell` gets each piece of its texts, and `is_unwanted` may end it after any token."""
        task, telling = self.model.task, _Telling(tell or (lambda _: None))

        def watch(answer: Answer) -> bool:
            if not (tell or manner.stop_texts):
                return is_unwanted()
            written, has_stop_text = _before_any(manner.stop_texts, task.written(answer))
            if tell:
                telling(self._message(asked, self._settled(asked, written, manner), is_whole=False))
            return has_stop_text or is_unwanted()

        prompt = Prompt(asked.tokens, min(manner.max_tokens, task.room(asked.tokens)), manner.key, images=asked.images)
        decoding = Decoding(
            task.stops, manner.temperature, constraint=manner.constraint, top_p=manner.top_p, watch=watch
        )
        answer = self.sampler([prompt], decoding)[0]
        written, has_stop_text = _before_any(manner.stop_texts, task.written(answer))
        has_stopped = has_stop_text or task.has_stopped(answer)
        telling(message := self._message(asked, written, is_whole=True))
        if "tool_calls" in message and manner.is_one_call:
            del message["tool_calls"][1:]
        reason = "tool_calls" if "tool_calls" in message else "stop"
        head = task.tokenizer.head
        probability = probability_of(answer) if head and head.labels else None
        return Utterance(message, reason if has_stopped else "length", len(answer.tokens), probability)

    @cached_property
    def _syntax(self) -> CallSyntax | None:
        template = self.model.task.tokenizer.template
        return call_syntax(template) if template else None

    def _in_form(self, messages: list[Message]) -> list[Message]:
        """Returns the messages with the user's last in the form of training's prompt template."""
        last = max(n for n, each in enumerate(messages) if each["role"] == "user")
        if not isinstance(text := messages[last]["content"], str):
            return messages
        asking = messages[last] | {"content": in_form(text, self.model.prompting)}
        return [*messages[:last], asking, *messages[last + 1 :]]

    def _fitting(self, asked: Asked) -> Asked:
        if (context := self.model.task.context) and len(asked.tokens) >= context:
            raise RowError(
                f"the prompt is {len(asked.tokens):,} tokens, and the model takes {context:,}", "Shorten it."
            )
        return asked

    def _settled(self, asked: Asked, written: str, manner: Manner) -> str:
        """Returns an unfinished text without any end that may yet become a character, a stop text, a tag or a call."""
        syntax = self._syntax if asked.is_chat else None
        tags = (syntax.reasoning_tags if syntax else THINKING) if asked.is_chat else ()
        marks = [*map(regex.escape, (*manner.stop_texts, *tags)), *([syntax.sign] if syntax and asked.tools else [])]
        written = written.rstrip("\N{REPLACEMENT CHARACTER}")
        begun = [found.start() for x in marks for found in regex.finditer(x, written, partial=True) if found.partial]
        return written[: min(begun, default=len(written))]

    def _message(self, asked: Asked, written: str, is_whole: bool) -> dict[str, Any]:
        if not asked.is_chat or self.model.files.head:
            return {"role": "assistant", "content": written}
        schemas = {each["function"]["name"]: each["function"].get("parameters") for each in asked.tools}
        opening, closing = self._syntax.reasoning_tags if self._syntax else THINKING
        ending = self.model.task.tokenizer.decode(asked.tokens[-8:]).rstrip()
        if closing not in written and (written.lstrip().startswith(opening) or ending.endswith(opening)):
            written += closing  # it is still reasoning
        message = as_message(written, self._syntax if asked.tools else None, schemas, tags=(opening, closing))
        return in_openai_form(message, written.rpartition(closing)[2]) if is_whole else message


def _before_any(stop_texts: Sequence[str], written: str) -> tuple[str, bool]:
    ends = [written.index(each) for each in stop_texts if each in written]
    return written[: min(ends, default=len(written))], bool(ends)


def _tidied(message: dict[str, Any]) -> dict[str, Any]:
    """Returns a message without the empty fields that OpenAI's client sends back, and with `developer` as `system`."""
    kept = {name: value for name, value in message.items() if value not in (None, [])}
    with suppress(TypeError, LookupError):
        if all(part["type"] == "text" for part in kept["content"]) and kept["content"]:
            kept["content"] = "".join(part["text"] for part in kept["content"])
    return {"content": ""} | kept | ({"role": "system"} if kept.get("role") == "developer" else {})

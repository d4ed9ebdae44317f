"""Tokenises and checks a row's text, in a form that a Ray task can use without importing transformers or torch."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tokenizers import Tokenizer

from truetune.data.conversation import Conversation
from truetune.data.examples import ExampleImage
from truetune.data.images.processor import Processor
from truetune.data.strict_json import RowError
from truetune.data.tokenize.chat_template import ChatTemplate, ChatTemplateError
from truetune.data.tokenize.image_tokens import ImageTokens
from truetune.data.tokenize.turns import Turn, Turns
from truetune.errors import quote
from truetune.job.model_files import ModelFiles
from truetune.job.model_head import ModelHead

SEPARATOR = "\0"


@dataclass
class ChatExample:
    tokens: list[int]
    mask: bytearray  # a 1 for each supervised token
    images: tuple[ExampleImage, ...] = ()


@dataclass(frozen=True)
class RowTokenizer:
    tokenizer_json: str
    split_special_tokens: bool
    eos_id: int
    vocab_size: int  # the model's, which may be smaller than the tokenizer's
    max_seq_len: int
    bos_id: int | None = None  # if the tokenizer puts it before a text
    template: ChatTemplate | None = None
    teacher: "RowTokenizer | None" = None  # set when distilling from a teacher whose tokenizer isn't identical
    whole_pairs: bool = True  # data.pair_tokens
    prompts_only: bool = False  # for a model that writes its own answers: a row is then its prompt and its `Question`
    processors: tuple[Processor | None, ...] = (None,)  # for images: the model's, and then any teacher's
    head: ModelHead | None = None  # with one, an example's only target is what the head gives at its end
    episode_tools: tuple[dict[str, Any], ...] | None = None  # if rows begin episodes: the tools that each prompt lists

    @staticmethod
    def of(tokenizer: Any, vocab_size: int, max_seq_len: int, base: ModelFiles | None = None) -> "RowTokenizer":
        """Builds one from a transformers tokenizer."""
        backend, bos = tokenizer.backend_tokenizer, added_bos(tokenizer)
        settings = backend.to_str(), backend.encode_special_tokens, tokenizer.eos_token_id
        template = ChatTemplate.of(tokenizer, base.new_tokens if base else ())
        processor = Processor.of(base.folder, base.processor_kwargs) if base else None
        return RowTokenizer(
            *settings, vocab_size, max_seq_len, bos, template, processors=(processor,), head=base.head if base else None
        )

    @property
    def backend(self) -> Tokenizer:
        return _tokenizer(self.tokenizer_json, self.split_special_tokens)

    @property
    def appends_eos(self) -> bool:
        """Whether the tokenizer, left to its defaults, ends every text with EOS. No prompt has that in training."""
        processor = Tokenizer.from_str(self.tokenizer_json).post_processor
        return processor is not None and processor.process(self.backend.encode("a")).ids[-1:] == [self.eos_id]

    @functools.cached_property
    def _outgrows_model(self) -> bool:
        return max(self.backend.get_vocab().values()) >= self.vocab_size

    def with_limit(self, max_seq_len: int) -> "RowTokenizer":
        """Returns a copy with another `max_seq_len`. It is made once, since a copy has to probe its template anew."""
        return self._limited.setdefault(max_seq_len, replace(self, max_seq_len=max_seq_len))

    @functools.cached_property
    def for_prompts(self) -> "RowTokenizer":
        return replace(self, prompts_only=True)

    @functools.cached_property
    def _limited(self) -> dict[int, "RowTokenizer"]:
        return {}

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_as_text(self, text: str) -> list[int]:
        """Returns a text's tokens, in which the spelling of a special token is ordinary text."""
        return _tokenizer(self.tokenizer_json, True).encode(text, add_special_tokens=False).ids

    def decode(self, tokens: list[int]) -> str:
        return self.backend.decode(tokens, skip_special_tokens=False)

    def encode_conversation(
        self, conversation: Conversation, paths: Mapping[str, str] | None = None
    ) -> list[ChatExample]:
        """Returns one example, or more where the template writes a turn otherwise once another follows it.

        Each turn's prompt has the tokens that a server would give it, and all after those is supervised. `paths` has
        each image's path by its hash.
        """
        if self.template is None:
            raise ChatTemplateError("the row is a conversation, but the model has no chat template")
        images = ImageTokens(conversation.messages, paths or {}, self.processors)
        turns, text = self._turns.of(conversation)
        [whole], examples = self._encode_checked([images.expanded(text)]), list[ChatExample]()
        for turn in reversed(turns):
            prompt, tokens = self._encode_turn(replace(turn, prompt=images.expanded(turn.prompt, turn.position)))
            example = next((each for each in examples if each.tokens[: len(tokens)] == tokens), None)
            if example is None:
                own = whole if whole[: len(tokens)] == tokens and not examples else tokens
                examples.append(example := ChatExample(own, bytearray(len(own)), images.among(own, self.encode)))
            example.mask[len(prompt) : len(tokens)] = b"\1" * (len(tokens) - len(prompt))
        return examples[::-1]

    def encode_prompt(
        self, prompt: Conversation, paths: Mapping[str, str] | None = None
    ) -> tuple[list[int], tuple[ExampleImage, ...]]:
        """Returns the tokens that a server would give a conversation that awaits its answer, and its images."""
        if self.template is None:
            raise RowError("is a list of messages, and the model has no chat template", "Make it a string.")
        images = ImageTokens(prompt.messages, paths or {}, self.processors)
        [tokens] = self.encode([images.expanded(self.template.render(prompt.messages, prompt.tools, prompting=True))])
        return tokens, images.among(tokens, self.encode)

    @functools.cached_property
    def _turns(self) -> Turns:
        assert self.template
        return Turns(self.template)

    def continuation(self, prompt: str, answer: str, field: str) -> tuple[list[int], list[int]]:
        """Returns the prompt's own tokens, and those of the answer when it follows them."""
        first, both = self._encode_checked([prompt, prompt + answer], field)
        if both[: len(first)] == first:
            return first, both[len(first) :]
        # A token spans the two. Behind a separator that merges with nothing, the answer gets no space of its own.
        separator, alone = self.encode([SEPARATOR, SEPARATOR + answer])
        second = alone[len(separator) :]
        self.check(field, second, self.teacher.continuation(prompt, answer, field)[1] if self.teacher else second)
        if self.backend.decode(first + second, False) != self.backend.decode(both, False):
            raise RowError(f"the tokenizer can't keep the prompt and the {field} apart", "End the prompt otherwise.")
        return first, second

    def _encode_turn(self, turn: Turn) -> tuple[list[int], list[int]]:
        """Returns the prompt's tokens, and those of the prompt and the answer."""
        assert self.template
        prompt, answer = self.continuation(turn.prompt, turn.answer, "conversation")
        if not answer or self.backend.id_to_token(answer[-1]) not in self.template.stop_tokens:
            raise ChatTemplateError("the tokenizer doesn't keep the template's role headers and turn ends apart")
        return prompt, prompt + answer

    def _encode_checked(self, texts: list[str], field: str = "conversation") -> list[list[int]]:
        ours = self.encode(texts)
        for tokens, teachers in zip(ours, self.teacher.encode(texts) if self.teacher else ours, strict=True):
            self.check(field, tokens, teachers)
        return ours

    def check(self, field: str, tokens: list[int], teachers: list[int]) -> None:
        """Raises if `tokens` can't be trained on, or differ from `teachers`, the teacher's tokens for the same text."""
        if not tokens:
            raise RowError(f"the {field} encodes to no token", "Fill it in or delete the row.")
        if field != "conversation" and self.eos_id in tokens:
            fix = "Give each document its own row" if field == "text" else "Delete it"
            eos = self.backend.id_to_token(self.eos_id)
            fix += ": one is appended for you."
            fix += " If the prompt is in a chat's markup, import the rows with --chat." if field == "prompt" else ""
            raise RowError(f"the {field} holds the EOS token {quote(eos)}", fix)
        if self._outgrows_model and max(tokens) >= self.vocab_size:
            raise RowError(
                f"the {field} holds the token {quote(self.backend.id_to_token(max(tokens)))} (id {max(tokens)}), "
                f"but a model of this job has only {self.vocab_size} embeddings",
                "Delete the token, or use a model that fits its tokenizer.",
            )
        if teachers is not tokens and teachers != tokens:
            raise RowError(
                f"in the {field}, {self.difference(tokens, teachers)}",
                "Change the text, or use a teacher with the student's tokenizer.",
            )

    def difference(self, ours: list[int], teachers: list[int]) -> str:
        """Describes where the student's and the teacher's tokens for a text first differ."""
        assert self.teacher
        first = next(n for n, pair in enumerate(zip([*ours, -1], [*teachers, -2], strict=False)) if pair[0] != pair[1])

        def shown(tokenizer: RowTokenizer, tokens: list[int]) -> str:
            some = tokens[first : first + 3]
            return f"{quote([tokenizer.backend.id_to_token(token) for token in some])} (ids {some})"

        one, other = shown(self, ours), shown(self.teacher, teachers)
        return f"the student's tokenizer gives {one} where the teacher's gives {other}"


@functools.lru_cache(maxsize=4)
def _tokenizer(tokenizer_json: str, split_special_tokens: bool) -> Tokenizer:
    tokenizer = Tokenizer.from_str(tokenizer_json)
    # A saved tokenizer can carry settings that would cut, pad or randomise examples.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.post_processor = None  # it adds nothing that we ask for, and may trim the offsets that masks rely on
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    tokenizer.encode_special_tokens = split_special_tokens
    return tokenizer


def added_bos(tokenizer: Any) -> int | None:
    """Returns the id of the BOS, if a transformers tokenizer puts one before a text."""
    return tokenizer.bos_token_id if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] else None

"""Tokenises and checks a row's text, in a form that a Ray task can use without importing transformers or torch."""

import functools
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from truetune.data.conversation import Conversation
from truetune.data.strict_json import RowError
from truetune.data.tokenize.chat_template import TEMPLATE_FIX, ChatTemplate
from truetune.errors import quote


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

    @staticmethod
    def of(tokenizer: Any, vocab_size: int, max_seq_len: int) -> "RowTokenizer":
        """Builds one from a transformers tokenizer."""
        backend, bos = tokenizer.backend_tokenizer, tokenizer.bos_token_id
        settings = backend.to_str(), backend.encode_special_tokens, tokenizer.eos_token_id
        bos = bos if tokenizer.encode("a")[:1] == [bos] else None
        return RowTokenizer(*settings, vocab_size, max_seq_len, bos, ChatTemplate.of(tokenizer))

    @property
    def backend(self) -> Tokenizer:
        return _tokenizer(self.tokenizer_json, self.split_special_tokens)

    @functools.cached_property
    def _outgrows_model(self) -> bool:
        return max(self.backend.get_vocab().values()) >= self.vocab_size

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_conversation(self, conversation: Conversation) -> tuple[list[int], bytes]:
        """Returns the tokens, encoded as one text as at inference, and a mask with a 1 byte for each supervised one."""
        if self.template is None:
            raise RowError(f"the row is a conversation, but the model has no chat template. {TEMPLATE_FIX}")
        text, spans = self.template.spans(conversation)
        [encoding] = self.backend.encode_batch([text], add_special_tokens=False)
        tokens, (starts, ends) = encoding.ids, zip(*encoding.offsets, strict=True)
        self.check("conversation", tokens, self.teacher.encode([text])[0] if self.teacher else tokens)
        mask = bytearray(len(tokens))
        for start, end in spans:
            first, last = bisect_right(ends, start), bisect_left(starts, end)
            # A token may take a space from before the turn's start. One that takes more is the header's.
            if text[starts[first] : start].strip(" "):
                if text[start : ends[first]].strip():
                    raise RowError(
                        f"the token {quote(text[starts[first] : ends[first]])} is part role header and part answer, "
                        f"so it can't be masked with certainty. {TEMPLATE_FIX}"
                    )
                first += 1
            if not first or self.backend.id_to_token(tokens[last - 1]) not in self.template.turn_ends:
                raise RowError(
                    f"the tokenizer doesn't keep the template's role headers and turn ends apart. {TEMPLATE_FIX}"
                )
            mask[first:last] = b"\1" * (last - first)
        return tokens, bytes(mask)

    def check(self, field: str, tokens: list[int], teachers: list[int]) -> None:
        """Raises if `tokens` can't be trained on, or differ from `teachers`, the teacher's tokens for the same text."""
        if not tokens:
            raise RowError(f"the {field} encodes to no token. Fill it in or delete the row.")
        if field != "conversation" and self.eos_id in tokens:
            fix = "Give each document its own row" if field == "text" else "Delete it"
            eos = self.backend.id_to_token(self.eos_id)
            raise RowError(f"the {field} holds the EOS token {quote(eos)}. {fix}: one is appended for you.")
        if self._outgrows_model and max(tokens) >= self.vocab_size:
            raise RowError(
                f"the {field} holds the token {quote(self.backend.id_to_token(max(tokens)))} (id {max(tokens)}), "
                f"but a model of this job has only {self.vocab_size} embeddings. "
                "Delete the token, or use a model that fits its tokenizer."
            )
        if teachers is not tokens and teachers != tokens:
            raise RowError(
                f"in the {field}, {self.difference(tokens, teachers)}. "
                "Change the text, or use a teacher with the student's tokenizer."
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


@functools.lru_cache(maxsize=2)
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

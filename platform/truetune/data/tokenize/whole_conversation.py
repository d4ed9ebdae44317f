"""The masks of rules 1, kept so that a run that began with them can resume. `turns.py` has today's.

A conversation is rendered whole. Then again with a marker in place of each turn, to see where that lands.
Every row of such a run has passed its checks.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import cached_property

from tokenizers import Tokenizer

from truetune.data.conversation import Conversation
from truetune.data.strict_json import RowError
from truetune.data.tokenize.chat_template import ANSWER, MARKER, QUESTION, ChatTemplate, uncertain
from truetune.errors import quote

Span = tuple[int, int]


@dataclass(frozen=True)
class WholeConversation:
    template: ChatTemplate

    def encode(self, conversation: Conversation, tokenizer: Tokenizer) -> tuple[list[int], bytes]:
        """Returns the tokens and their mask."""
        text, spans = self._spans(conversation)
        [encoding] = tokenizer.encode_batch([text], add_special_tokens=False)
        tokens, (starts, ends) = encoding.ids, zip(*encoding.offsets, strict=True)
        mask = bytearray(len(tokens))
        for start, end in spans:
            first, last = bisect_right(ends, start), bisect_left(starts, end)
            # A token may take a space from before the turn's start. One that takes more is the header's.
            first += bool(text[starts[first] : start].strip(" "))
            mask[first:last] = b"\1" * (last - first)
        return tokens, bytes(mask)

    @cached_property
    def turn_ends(self) -> tuple[str, ...]:
        """The end-of-turn tokens: the one after the last answer, then the one after any turn if that differs."""
        after = self.template.render_as_given([QUESTION, ANSWER]).partition(MARKER)[2].lstrip()
        tokens = sorted(filter(str.strip, self.template.added_tokens), key=len, reverse=True)
        last = next((token for token in tokens if after.startswith(token)), None)
        if not last:
            raise RowError(
                f"the chat template ends an answer with {quote(after)}, which isn't a special token of this "
                "tokenizer, so the model couldn't learn when to stop. Set model.chat_template to plain."
            )
        asked = self.template.render_as_given([QUESTION]).rstrip()
        after = self.template.render_as_given([QUESTION, ANSWER, QUESTION]).partition(MARKER)[2].lstrip()
        others = [token for token in tokens if token != last and asked.endswith(token) and after.startswith(token)]
        return (last, *others)

    def _spans(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """Returns the rendered text and the character range of each supervised turn, with its end-of-turn token."""
        messages, tools = conversation.messages, conversation.tools
        text, marker = self.template.render_as_given(messages, tools), MARKER
        while marker in text:
            marker += marker[::-1]
        spans, end = [], 0
        for position in conversation.turns:
            start = self._turn_start(conversation, position, text, marker)
            previous_end, end = end, self._turn_end(text, start)
            if start < max(previous_end, 1) or not end:
                raise uncertain(position, "it has no start and end of its own")
            spans += [(start, end)] if messages[position].get("weight", 1) else []
        return text, spans

    @cached_property
    def _headers(self) -> list[str]:
        """The assistant's role headers: the generation prompt and that of an earlier answer. Either may be absent."""
        asked, headers = self.template.render_as_given([QUESTION]), []
        before_earlier_answer = self.template.render_as_given([QUESTION, ANSWER, QUESTION]).split(MARKER)[0]
        for text in (self.template.render_as_given([QUESTION], prompting=True), before_earlier_answer):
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
        before, *after = self.template.render_as_given(probe, conversation.tools).split(marker)
        if len(after) != 1 or not after[0].lstrip().startswith(self.turn_ends):
            raise uncertain(
                position, f"it doesn't write an answer there once and end it with {quote(self.turn_ends[0])}"
            )
        if text.startswith(before):
            return len(before)
        # A turn with reasoning or a tool call can open otherwise than an answer does.
        openings = ["".join(before.rpartition(header)[:2]) for header in self._headers] or [before.rstrip()]
        for opening in filter(None, openings):
            if text.startswith(opening) and not self._turn_end(before, len(opening)):
                return len(opening)
        raise uncertain(position, "what it writes before the turn depends on the turn")

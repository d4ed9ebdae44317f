"""A conversation's tokens, and which of them are the assistant's."""

from bisect import bisect_left, bisect_right

from truetune.data.conversation import Conversation
from truetune.data.strict_json import RowError
from truetune.data.tokenize.chat_template import ANOTHER
from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.errors import quote


def mask_conversation(conversation: Conversation, tokenizer: RowTokenizer) -> tuple[list[int], bytes]:
    """The text is tokenised whole, as it will be when the model is used. The mask has a byte for each token."""
    if (template := tokenizer.template) is None:
        raise RowError(f"the row is a conversation, but the model has no chat template. {ANOTHER}")
    text, spans = template.spans(conversation)
    [encoding] = tokenizer.backend.encode_batch([text], add_special_tokens=False)
    tokens, (starts, ends) = encoding.ids, zip(*encoding.offsets, strict=True)
    tokenizer.check("conversation", tokens, tokenizer.teacher.encode([text])[0] if tokenizer.teacher else tokens)
    mask = bytearray(len(tokens))
    for start, end in spans:
        first, last = bisect_right(ends, start), bisect_left(starts, end)
        # A token may take a space from before the turn's start. One that takes more is the header's.
        if text[starts[first] : start].strip(" "):
            if text[start : ends[first]].strip():
                raise RowError(
                    f"the token {quote(text[starts[first] : ends[first]])} is part role header and part answer, so it "
                    f"can't be masked with certainty. {ANOTHER}"
                )
            first += 1
        if not first or tokenizer.backend.id_to_token(tokens[last - 1]) not in template.turn_ends:
            raise RowError(f"the tokenizer doesn't keep the template's role headers and turn ends apart. {ANOTHER}")
        mask[first:last] = b"\1" * (last - first)
    return tokens, bytes(mask)

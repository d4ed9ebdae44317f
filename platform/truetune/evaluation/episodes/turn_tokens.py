"""The tokens that a chat template puts between one of the model's answers and its next."""

from collections.abc import Sequence

from truetune.data.conversation import Message
from truetune.data.tokenize.chat_template import MARKER, QUESTION, ChatTemplateError
from truetune.data.tokenize.row_tokenizer import RowTokenizer


def tokens_between(answer: Message, replies: Sequence[Message], tokenizer: RowTokenizer) -> list[int]:
    """Returns what follows the answer's stop token: the replies, and the opening of the next answer.

    Only this text is tokenised. All before it keeps the tokens that the model has read or written.
    """
    template = tokenizer.template
    assert template
    calls = [
        call | {"function": call["function"] | {"arguments": {"a": MARKER}}} for call in answer.get("tool_calls", ())
    ]
    stand_in = {"role": "assistant"} | ({"content": "", "tool_calls": calls} if calls else {"content": MARKER})
    before = template.render([QUESTION, stand_in])
    safe = [reply | {"content": template.defused(reply["content"])} for reply in replies]
    whole = template.render([QUESTION, stand_in, *safe], prompting=True)
    after = whole.split(MARKER, before.count(MARKER))[-1]
    stop = (template.call_stop if calls else template.answer_stop).token
    if MARKER not in before or stop not in after:
        raise ChatTemplateError("the chat template has no certain place between an answer and what replies to it")
    return tokenizer.encode([after.partition(stop)[2]])[0]

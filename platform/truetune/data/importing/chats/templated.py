"""Reads text that a chat template has already rendered back into its messages."""

import re
from typing import NamedTuple

from truetune.data.conversation import Message
from truetune.data.strict_json import RowError
from truetune.errors import quote


class Markup(NamedTuple):
    header: str  # a pattern that opens a message, whose one group is the role
    end: str  # a pattern that closes it


MARKUPS = {
    "ChatML": Markup(r"<\|im_start\|>(\w+)(?:\n|<\|im_sep\|>|$)", r"<\|im_end\|>"),
    "Llama 3": Markup(r"<\|start_header_id\|>(\w+)<\|end_header_id\|>\n{0,2}", r"<\|eot_id\|>"),
    "Gemma": Markup(r"<start_of_turn>(\w+)\n", "<end_of_turn>"),
    "Zephyr and Phi": Markup(r"<\|(system|user|assistant)\|>\n?", r"</s>|<\|end\|>|<\|endoftext\|>"),
    "Llama 2 and Mistral": Markup(r"(?:<s> ?)?\[(/?INST)\] ?", " ?</s>| $"),
}
ROLES = {role: role for role in ("system", "user", "assistant")} | {"model": "assistant"}
ROLES |= {"INST": "user", "/INST": "assistant"}
_BOS = r"\s*(?:<s>|<bos>|<\|begin_of_text\|>)?\s*"
_EOS = r"(?:</s>|<eos>|<\|endoftext\|>|<\|end_of_text\|>)"
_LLAMA_2_SYSTEM = re.compile(r"<<SYS>>\n(.*?)\n<</SYS>>\n*(.*)", re.DOTALL)


def untemplated(text: str) -> list[Message] | None:
    """Returns the messages of a text that opens with a known template's header, or else None."""
    markup = next((each for each in MARKUPS.values() if re.match(_BOS + each.header, text)), None)
    if markup is None:
        return None
    _, *pieces = re.split(markup.header, text)
    messages: list[Message] = []
    for role, body in zip(pieces[::2], pieces[1::2], strict=True):
        content, *after = re.split(f"{markup.end}|{_EOS}", body)
        if role not in ROLES or "".join(after).strip():
            cause = f"a message of {quote(role)}" if role not in ROLES else "text between its messages"
            raise RowError(
                f"the text is already in a chat template, with {cause}, so it can't be read back. "
                "Import the messages that it was made from."
            )
        if role == "INST" and (found := _LLAMA_2_SYSTEM.fullmatch(content)):
            messages.append({"role": "system", "content": found[1]})
            content = found[2]
        if content.strip() or role != "system":
            messages.append({"role": ROLES[role], "content": content})
    return messages

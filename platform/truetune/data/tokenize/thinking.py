"""Reasoning between tags, such as `<think>` and `</think>`: in a row's answer, and in what a template writes."""

import re
from dataclasses import dataclass

from truetune.data.conversation import Message
from truetune.data.tokenize.chat_template import ChatTemplate


@dataclass(frozen=True)
class Tags:
    opening: str
    closing: str
    gap: str = ""  # before the answer

    @staticmethod
    def of(template: ChatTemplate) -> "Tags | None":
        """Returns those that the template knows, if any."""
        return next((tags for tags in KNOWN if any(map(template.sources["default"].__contains__, tags.names))), None)

    @property
    def names(self) -> tuple[str, str]:
        return self.opening, self.closing

    def split(self, text: str) -> tuple[str, str]:
        """Returns the reasoning that the text opens with, if any, and the rest. The opening tag may be left out."""
        reasoning, found, rest = text.partition(self.closing)
        before, opens, inside = reasoning.partition(self.opening)
        if not found or (opens and before.strip()):
            return "", text
        return (inside if opens else reasoning).strip(), rest.lstrip()

    def tail_of(self, prompt: str) -> str:
        """Returns the prompt's end, where it opens the reasoning for the model, or closes it."""
        opening, closing = map(re.escape, self.names)
        found = re.search(rf"({opening}\s*)?({closing}\s*)?$", prompt[-200:])
        return found[0] if found else ""

    def around(self, reasoning: str, is_open: bool = False) -> str:
        """Returns the reasoning in its tags. If the prompt has opened it, only the rest."""
        opening = "" if is_open else f"{self.opening}\n"
        inside = f"{reasoning}\n" if reasoning else ""
        return opening + inside + self.closing + self.gap


THINK = Tags("<think>", "</think>", "\n\n")
KNOWN = (THINK, Tags("<|channel>thought", "<channel|>"), Tags("[THINK]", "[/THINK]"))


def with_reasoning_apart(message: Message, is_opened: bool) -> Message:
    """Moves a `<think>` block from the start of an assistant's text into its `reasoning_content`.

    If the prompt `is_opened` with that tag, a model's answer has only the closing one, and so may the text.
    """
    has_block = THINK.closing in message["content"] and (
        is_opened or message["content"].lstrip().startswith(THINK.opening)
    )
    if message["role"] != "assistant" or message.get("reasoning_content") or not has_block:
        return message
    reasoning, answer = THINK.split(message["content"])
    return message | {"content": answer} | ({"reasoning_content": reasoning} if reasoning else {})

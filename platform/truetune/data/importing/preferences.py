"""The layout of preference pairs: a prompt with two answers, or two whole texts or conversations that open alike."""

import os
import unicodedata
from dataclasses import dataclass

from truetune.data.conversation import Message
from truetune.data.importing.cells import Cells, Said
from truetune.data.importing.chats.templated import untemplated
from truetune.data.importing.fields import Template, key_in
from truetune.data.importing.layouts import Fields, Pairs, as_messages, chat, refuse_context, with_history
from truetune.data.rows import PREFERENCE
from truetune.data.strict_json import RowError
from truetune.errors import quote

TURN = "\n\nAssistant:"  # which opens an answer in transcripts such as HH-RLHF's
UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")  # scripts, by Unicode's names
NEUTRAL = ("id", "split")
NAME_IT = "Name its column with --prompt, beside --chosen and --rejected; or pass just those two."
NO_OPENING = "chosen and rejected differ before the answer, so they have no prompt in common."


@dataclass(frozen=True)
class Preferences:
    prompt: Template | None
    chosen: Template
    rejected: Template
    as_chat: bool
    is_known: bool = False  # by its columns, so that Alpaca's `input` counts too
    name = "preference pairs"

    @property
    def fields(self) -> list[str]:
        return [name for each in (self.prompt, self.chosen, self.rejected) if each for name in each.fields]

    def row(self, cells: Cells) -> Fields:
        prompt = self._prompt(cells)
        chosen, rejected = cells.answer(self.chosen, prompt), cells.answer(self.rejected, prompt)
        if self.is_known and all(isinstance(x, str) and key_in(cells.values, x) for x in (chosen, rejected)):
            raise RowError("chosen and rejected name other columns. Put the answers themselves into two columns.")
        system, earlier = cells.system(self.is_known), cells.history(self.is_known)
        if not cells.is_literal and (rendered := _untemplated(prompt, chosen, rejected)):
            prompt, (chosen, rejected) = None, rendered
        has_context = self.is_known and bool(system or earlier)
        is_text = not (self.as_chat or has_context or isinstance(prompt, list))
        if is_text and isinstance(chosen, str) and isinstance(rejected, str):
            # Two answers may open alike by chance, while their prompt is in a column that we don't know.
            others = [key for key, value in cells.unread().items() if isinstance(value, str) and key not in NEUTRAL]
            if prompt is None and self.is_known and others and TURN not in chosen:
                raise RowError(f"the prompt may be in {quote(others[0])}. {NAME_IT}")
            refuse_context(cells, system + earlier)
            return _of_texts(prompt, chosen, rejected)
        sides = [_whole(prompt, answer) for answer in (chosen, rejected)]
        if sides[1][0]["role"] == "assistant" and sides[0][0]["role"] != "assistant":  # ms-swift's: only an answer
            sides[1] = sides[0][:-1] + sides[1]
        first, second = (chat(cells, system, with_history(earlier, side)) for side in sides)
        return _of_conversations(first.pop("messages"), second["messages"]) | first | {"schema_version": PREFERENCE}

    def _prompt(self, cells: Cells) -> Said | None:
        if self.prompt is None:
            return None
        return (
            Pairs("", self.prompt.fields[0], "", self.as_chat).prompt_of(cells)
            if self.is_known
            else cells.asked(self.prompt)
        )


def _untemplated(prompt: Said | None, chosen: Said, rejected: Said) -> list[list[Message]] | None:
    """Returns both whole conversations, if the row is text that a chat template has rendered."""
    if isinstance(prompt, list) or isinstance(chosen, list) or isinstance(rejected, list):
        return None
    opening = prompt or ""
    sides = [untemplated(opening + answer.removeprefix(opening)) for answer in (chosen, rejected)]
    return [side for side in sides if side] if all(sides) else None


def _prompt_end(chosen: str, rejected: str) -> int:
    """Returns where the common opening of two texts ends, between words; or 0 if they have none."""
    common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 - by characters, as meant
    if TURN in common:
        return common.rfind(TURN) + len(TURN)
    end = max(0, *map(common.rfind, " \n"))
    if not any(unicodedata.name(letter, "").startswith(UNSPACED) for letter in common[end:]):
        return end
    cuts = range(min(len(common), len(chosen) - 1, len(rejected) - 1), end, -1)
    after_punctuation = (cut for cut in cuts if unicodedata.category(common[cut - 1]) in ("Po", "Pe", "Pf"))
    before_a_letter = (cut for cut in cuts if all(unicodedata.category(x[cut])[0] != "M" for x in (chosen, rejected)))
    return next(after_punctuation, 0) or next(before_a_letter, end)


def _of_texts(prompt: Said | None, chosen: str, rejected: str) -> Fields:
    if prompt is None:
        if not (end := _prompt_end(chosen, rejected)):
            raise RowError(f"{NO_OPENING} {NAME_IT}")
        prompt = chosen[:end]
    if isinstance(prompt, str) and chosen.startswith(prompt) and rejected.startswith(prompt):
        chosen, rejected = chosen.removeprefix(prompt), rejected.removeprefix(prompt)
    return {"schema_version": PREFERENCE, "prompt": prompt, "chosen": chosen, "rejected": rejected}


def _whole(prompt: Said | None, answer: Said) -> list[Message]:
    """Returns the prompt's messages and the answer's, unless the answer is a whole conversation that has the prompt."""
    asked, said = as_messages("user", prompt or []), as_messages("assistant", answer)
    is_whole = said[0]["role"] != "assistant" or said[: len(asked)] == asked
    has_prompt = isinstance(prompt, str) or all(message in said for message in asked)
    return said if is_whole and has_prompt else asked + said


def _of_conversations(chosen: list[Message], rejected: list[Message]) -> Fields:
    pairs = zip(chosen[:-1], rejected[:-1], strict=False)
    shared = next((n for n, (one, other) in enumerate(pairs) if one != other), min(len(chosen), len(rejected)) - 1)
    if not shared or chosen[shared]["role"] != "assistant" or rejected[shared]["role"] != "assistant":
        raise RowError(f"{NO_OPENING} Give both the same messages up to the assistant's.")
    answers = {"chosen": chosen[shared:], "rejected": rejected[shared:]}
    return {"schema_version": PREFERENCE, "prompt": chosen[:shared], **answers}

"""Reads a prompt's template, such as "{text}\\nIntent:", and puts a user's text into it."""

import re
from collections.abc import Collection
from dataclasses import dataclass

FIELD = re.compile(r'\{[^{}"]+\}')  # with a quote inside, the braces are JSON that the prompt shows


@dataclass(frozen=True)
class PromptForm:
    pieces: list[str]  # the text before, between and after the fields
    fields: list[str]  # each with its braces

    @staticmethod
    def of(template: str, literal: Collection[str] = ()) -> "PromptForm":
        """Cuts a template at its fields. `literal` lists what is in braces and yet is text."""
        found = [match for match in FIELD.finditer(template) if match[0] not in literal]
        starts, ends = [0, *(match.end() for match in found)], [*(match.start() for match in found), len(template)]
        pieces = [template[start:end] for start, end in zip(starts, ends, strict=True)]
        return PromptForm(pieces, [match[0] for match in found])

    @property
    def takes_one_text(self) -> bool:
        return len(set(self.fields)) == 1

    @property
    def ending(self) -> str:
        """What a prompt ends with, if it has this form already."""
        return self.pieces[-1]

    @property
    def opening(self) -> str:
        """What a prompt starts with, if it has this form already.

        A last line that cues the answer is proof enough, so that a variant (Alpaca's with an input) is left alone.
        """
        return "" if "\n" in self.ending.rstrip() else self.pieces[0]

    def fits(self, prompt: str) -> bool:
        return prompt.startswith(self.opening) and prompt.endswith(self.ending)

    def filled(self, prompt: str) -> str:
        """Returns the prompt in this form. It stays as it is if it fits already, or if the form has several fields."""
        return prompt.join(self.pieces) if self.takes_one_text and not self.fits(prompt) else prompt

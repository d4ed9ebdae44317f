"""Keeps a prompt from running into its target, as "What is 2+3" and "5" would in "What is 2+35"."""

from collections.abc import Sequence
from contextlib import suppress

from truetune.data.importing.cells import CellOptions, Cells
from truetune.data.importing.layouts import AlreadyManifest, Fields
from truetune.data.importing.preferences import Preferences
from truetune.data.importing.recognition import Layout
from truetune.data.importing.source_row import Notes, SourceRow
from truetune.data.strict_json import RowError
from truetune.errors import quote

MARKS = ":=>]：）」"  # noqa: RUF001  # a prompt that ends with one needs no space before its target
STRAY_SPACES = 0.25  # the share of rows that may have a space there by chance


def separator_for(layout: Layout, sample: Sequence[SourceRow], options: CellOptions, given: str | None) -> str | None:
    """Returns what is to end each prompt of a file, going by its first rows. None is nothing, with each row checked.

    Where many rows have a space and others don't, the targets may continue their prompts, so nothing is added.
    """
    if isinstance(layout, AlreadyManifest) or (isinstance(layout, Preferences) and not layout.prompt):
        return ""  # a manifest stays as it is, and a prompt that was cut from its answers fits them
    if given is not None:
        return given
    seams = []
    for row in (row for row in sample if not row.fault):
        with suppress(RowError):  # it is reported with its row
            seams += _seams(layout.row(Cells(row.values, options, Notes())))
    spaced = sum(_is_spaced(prompt, target) and not prompt.endswith("\n") for prompt, target in seams)
    return "\n" if any(_runs_on(*seam) for seam in seams) and spaced <= STRAY_SPACES * len(seams) else None


def joined(fields: Fields, separator: str | None) -> Fields:
    """Returns a row's fields with the separator after a prompt that is text."""
    if separator is not None:
        prompt = fields.get("prompt")
        return fields | {"prompt": prompt + separator} if isinstance(prompt, str) and prompt.strip() else fields
    for prompt, target in _seams(fields):
        if _runs_on(prompt, target):
            raise RowError(
                "unlike in other rows, nothing parts the prompt from its target, so the model would read "
                f"{quote(f'...{prompt[-20:]}{target[:20]}')}. Pass --chat or --separator '\\n'; "
                "or, if a target continues its prompt, --separator ''."
            )
    return fields


def _seams(fields: Fields) -> list[tuple[str, str]]:
    """Returns the prompt with each answer that follows it directly."""
    pairs = [(fields.get("prompt"), fields.get(key)) for key in ("target", "chosen", "rejected")]
    return [(one, other) for one, other in pairs if one and other and isinstance(one, str) and isinstance(other, str)]


def _is_spaced(prompt: str, target: str) -> bool:
    return prompt[-1].isspace() or target[0].isspace()


def _runs_on(prompt: str, target: str) -> bool:
    return not _is_spaced(prompt, target) and prompt[-1] not in MARKS

"""Refuses rows whose unused columns or metadata say that they aren't to be learned as they are."""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from truetune.data.importing.cells import Cells
from truetune.data.importing.chats.marks import LEARN_WHEN, ignoring, is_empty, refuse_media, refuse_media_file, way_on
from truetune.data.importing.context import defines_tools
from truetune.data.importing.feedback import Feedback
from truetune.data.importing.fields import Route, beside, number_in
from truetune.data.importing.layouts import AlreadyManifest, Chats, Fields, NamedColumns, Pairs, Prompts
from truetune.data.importing.preferences import Preferences
from truetune.data.importing.recognition import Layout
from truetune.data.importing.source_row import Unreadable
from truetune.data.importing.unused import Unused, unused_in
from truetune.data.rows import CHAT, PAIR, PROMPT, TEXT
from truetune.data.strict_json import RowError
from truetune.errors import InputError, printable, quote

_ROW_MASKS = re.compile(r"(loss|completion|assistant|response|action|train)_masks?|train(ing)?_details?|only_last")
_ROW_WEIGHTS = re.compile(
    rf"({'|'.join(LEARN_WHEN)}|(sample|example)_weight|((loss|turn|message)_)?weights)|output_with_loss"
    r"|(should|do|use_for|use_in|include_in)_(train|training|learn|loss)"
)
_TOOLS = re.compile(r"(^|[._])(tools|functions)$|tool.?definitions$", re.IGNORECASE)
_VERDICTS = ("label", "kto_tag", "kto_label", "desirable")
_BAD = ("false", "bad", "rejected", "undesirable")
_NO, _YES = ("no", "incorrect", "wrong"), ("yes", "correct", "right", "true", "good")
_PREFERENCE = re.compile(
    r"((response|answer)_)?(chosen|rejected)(_(response|messages|answer))?|(non_)?preferred_output"
)


class RowMarks:
    """Checks what a layout leaves unread in each row. `sample` is the file's first rows, and `ignored` is --ignore."""

    def __init__(self, file: str, sample: Sequence[dict[str, Any]], layout: Layout, ignored: Collection[str]) -> None:
        self._file, self._layout, self._ignored = file, layout, ignored
        self._names = layout.fields if isinstance(layout, NamedColumns | Chats | Prompts) else []
        self._verdicts = _bad_verdicts([self._folded(held) for values in sample for held in self._holders(values)])
        for key in _VERDICTS:
            if any(_restates(sample, key, name) for name in self._names):
                del self._verdicts[key]
        self._feedback = Feedback(found for values in sample for found in unused_in(values, (), ignored))

    def check(self, cells: Cells, fields: Fields, read: Collection[Route]) -> None:
        """Raises if the row isn't to be learned as `fields` have it. `read` is what the layout itself has read."""
        used = [key.strip().casefold() for key in cells.read if key] + ".".join(self._names).casefold().split(".")
        verdicts = {} if fields.get("schema_version") == TEXT else self._verdicts
        for unread in (cells.unread(), *map(self._folded, beside(cells.values, self._names))):
            _refuse_row_marks(unread, used, verdicts, isinstance(self._layout, NamedColumns))
        if isinstance(metadata := cells.unread().get("metadata"), dict):
            _refuse_metadata_marks(self._folded(metadata), verdicts)
        if isinstance(self._layout, AlreadyManifest):
            return
        kind = fields["schema_version"]
        names = " ".join(str(route[-1]).casefold() for route in read)
        for found in unused_in(cells.values, read, self._ignored):
            is_bad = kind in (PAIR, CHAT) and self._feedback.rejects(found, names)
            if is_bad or (kind != PROMPT and self._feedback.withdraws(found)):
                raise _rejection(found, cells)
            if kind in (PAIR, CHAT) and self._feedback.changes_scale(found, names):
                raise InputError(
                    f"{self._file}: {quote(found.path)} is {quote(found.value)} in a later row, which shows that the "
                    "first rows were rated low. Shuffle the rows, and leave those out with --skipped FILE. "
                    f"{way_on(found.name_to_ignore(cells.values), None)}"
                )
            if found.keys[0] != "metadata":
                self._refuse_lost_text(found, used)
                refuse_media_file(found, "the row", cells.values)
            if _TOOLS.search(found.keys[-1]) and kind != TEXT and "tools" not in fields:
                _refuse_lost_tools(found)

    def refuse_withdrawn(self, cells: Cells) -> None:
        """Raises if a row that can't be read was cancelled or discarded, which is then why it has no answer."""
        unused = unused_in(cells.values, cells.routes, self._ignored)
        if found := next(filter(self._feedback.withdraws, unused), None):
            raise _rejection(found, cells)

    def _refuse_lost_text(self, found: Unused, used: Collection[str]) -> None:
        """Raises if an unused value is text that the answer rests on: Alpaca's input, or a question's context."""
        is_known = isinstance(self._layout, Pairs) or (isinstance(self._layout, Preferences) and self._layout.is_known)
        *holders, key = (key.strip().casefold() for key in found.keys)
        is_asked = "instruction" in used or "question" in used
        belongs = (key == "input" and "instruction" in used) or (key == "context" and (is_known or is_asked))
        if belongs and set(holders) <= set(used) and isinstance(found.value, str) and found.value.strip():
            raise RowError(
                f"the row has {quote(found.path)}: {quote(found.value)}, which its prompt would lack. Name the "
                f"columns, with {quote(f'{{{found.path}}}')} in the template of --prompt. {way_on(key, None)}"
            )

    def _holders(self, values: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Yields the objects that may hold a row's marks: itself, its metadata, and those around its nested fields."""
        yield values
        if isinstance(values.get("metadata"), dict):
            yield values["metadata"]
        with suppress(RowError):  # it is reported with its row
            yield from beside(values, self._names)

    def _folded(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the values by their names in lower case, without those that are ignored."""
        folded = {str(key).strip().casefold(): value for key, value in values.items()}
        return {key: value for key, value in folded.items() if key not in self._ignored}


def _rejection(found: Unused, cells: Cells) -> RowError:
    return RowError(
        f"the row has {quote(found.path)}: {quote(found.value)}, which marks its answer as a bad one. "
        f"To learn from good and bad answers, pass --feedback {printable(shlex.quote(found.path))}. "
        f"{way_on(found.name_to_ignore(cells.values), None)}"
    )


def _refuse_lost_tools(found: Unused) -> None:
    if defines_tools(found.value):
        raise RowError(
            f"the row has tools in {quote(found.path)}, which its prompt would lack. Move them to a column named "
            f"tools; or, to train without them, pass {ignoring(found.keys[-1])}."
        )


def _refuse_row_marks(
    unread: Mapping[str, Any], used: Collection[str], verdicts: Mapping[str, Collection[object]], named: bool
) -> None:
    """Raises if a column that isn't used changes what the row means.

    `verdicts` is what `_bad_verdicts` returns. `named` is whether flags chose the columns.
    """
    refuse_media(unread, "the row")
    for key, value in unread.items():
        number, cause = number_in(value), _against_learning(key, value, verdicts)
        if is_empty(value):
            continue
        if _ROW_WEIGHTS.fullmatch(key) and number not in (None, 0, 1):
            if (
                key != "loss" and not key.endswith("weights") and not (named and key == "weight")
            ):  # a score; a table's kilograms
                cause = "but every row counts the same"
        elif _is_mask(key, value):
            cause = "a mask that can't be followed. Give each message that isn't to be learned weight: 0"
        elif _PREFERENCE.fullmatch(key) and number is None and not any(map(_PREFERENCE.fullmatch, used)):
            cause = "so it is a preference pair. Name its columns with --prompt, --chosen and --rejected"
        if cause:
            raise RowError(f"the row has {quote(key)}: {quote(value)}, {cause}. {way_on(key, None)}")


def _refuse_metadata_marks(metadata: Mapping[str, Any], verdicts: Mapping[str, Collection[object]]) -> None:
    """Raises if a row's metadata says that it isn't to be learned."""
    for key, value in metadata.items():
        if cause := _against_learning(key, value, verdicts):
            raise RowError(f"the row's metadata has {quote(key)}: {quote(value)}, {cause}. {way_on(key, None)}")


def _bad_verdicts(sample: Collection[Mapping[str, Any]]) -> dict[str, set[object]]:
    """Returns the values that mark a bad answer, for each column such as `label`, given a file's first rows.

    False always does. 0 and "no" do unless the column's other values show that they name classes.
    """
    bad: dict[str, set[object]] = {}
    for key in _VERDICTS:
        seen = {_verdict(values[key]) for values in sample if not is_empty(values.get(key))}
        bad[key] = set(_BAD)
        if not any(isinstance(each, int | float) and each not in (-1, 0, 1) for each in seen):
            bad[key] |= {-1, 0}
        if seen <= {*_BAD, *_NO, *_YES, -1, 0, 1}:
            bad[key] |= set(_NO)
    return bad


def _restates(sample: Sequence[Mapping[str, Any]], key: str, column: str) -> bool:
    """Returns whether `key` only numbers the classes that a column names, as `label` does beside `label_text`."""
    pairs = {(str(values.get(key)), str(values[column])) for values in sample if column in values}
    is_one_to_one = len({first for first, _ in pairs}) == len({second for _, second in pairs}) == len(pairs)
    return is_one_to_one and 0 < 3 * len(pairs) <= len(sample)


def _verdict(value: Any) -> object:
    word, number = str(value).strip().casefold(), number_in(value)
    return word if word in ("true", "false") or number is None else number


def _against_learning(key: str, value: Any, verdicts: Mapping[str, Collection[object]]) -> str | None:
    """Returns the cause, if a cell marks a bad answer or a row that isn't to be learned."""
    is_weight = _ROW_WEIGHTS.fullmatch(key)
    if isinstance(value, Unreadable) and (is_weight or key in verdicts):
        raise RowError(f"{value.cause} {way_on(key, None)}")
    if _verdict(value) in verdicts.get(key, ()):
        return f"which marks its answer as a bad one. To learn from good and bad answers, pass --feedback {key}"
    if key == "loss" and _verdict(value) != "false":  # a number there is a score
        return None
    return "which says not to learn it" if is_weight and number_in(value) == 1 - LEARN_WHEN.get(key, 1) else None


def _is_mask(key: str, value: Any) -> bool:
    if isinstance(value, str) and re.fullmatch(r"\[[^\[\]]*\]", value.strip()):  # an array, as a cell's text
        items = [number_in(item) for item in re.findall(r"[^\s,\[\]]+", value)]
        value = value if None in items else [False] if "false" in value.casefold() else items
    if key == "mask":  # NeMo names the speakers whose turns aren't learned
        names_assistant = re.search(r"\b(assistant|gpt|model|bot)\b", str(value), re.IGNORECASE)
        return bool(names_assistant) or not isinstance(value, str) or number_in(value) is not None
    if key == "labels":
        return isinstance(value, list) and any(item is False or item == -100 for item in value)
    if _ROW_WEIGHTS.fullmatch(key):
        return isinstance(value, list) and (key in LEARN_WHEN or 0 in value)
    return bool(_ROW_MASKS.fullmatch(key)) and value is not False

"""Works out how to read a line from its shape: the line without its numbers.

Nothing here depends on the numbers, so a cached shape gives the same result as a first reading.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from truetune.signals.parsing import bars, names, topics
from truetune.signals.parsing.names import meaning_of, own_name, words_of
from truetune.signals.parsing.phrases import SLOT, Found, named_numbers, named_words, without_files

_CLOSING = re.compile(r"runtime|^\W*best\b|\b(?:final|summary)\b|training (?:is )?(?:finished|completed?|done)", re.I)


@dataclass(slots=True)
class Shape:
    fields: list[tuple[str, int, float]]  # each one's name, slot and scale
    constants: dict[str, Any]
    kind: str
    component: str
    loss_label: str = ""
    is_bar: bool = False
    counts_steps: bool = True  # false for a bar of something other than training
    is_closing: bool = False  # whether it sums up a finished training
    is_qualified: bool = False  # whether its loss is called something like train_loss or the mean loss
    has_metrics: bool = False
    is_glued: bool = False  # a progress bar with more text straight after it
    anomaly: str | None = None
    nan_counter: str | None = None  # a field that counts NaNs
    match_count: int = 0
    header: list[str] = field(default_factory=list)

    @property
    def confidence(self) -> float:
        """Returns a score that grows with each match: towards 1 if it has a standard metric, and otherwise 0.5."""
        is_known = any(name in KNOWN for name, _, _ in self.fields)
        return self.match_count / (self.match_count + 1) * (1 if is_known else 0.5)


KNOWN = {*"loss val_loss val_accuracy val_perplexity tokens_per_sec time_ms total_steps".split(), *names.HEADS.values()}
COUNTERS = ("step", "epoch", "total_steps", "total_epochs", "progress_pct")


def shape_of_text(text: str) -> Shape:
    """Returns the shape of a line in which SLOT has replaced each number."""
    if bars.GLUED.search(text):
        return Shape([], {}, "progress", "system", is_glued=True)
    slots = {found.start(): slot for slot, found in enumerate(re.finditer(SLOT, text))}
    masked = without_files(text)
    found, prose = named_numbers(masked, slots)
    bar = bars.BAR.search(masked)
    if counter := bar or bars.COUNTER.search(masked):
        found = bars.with_counter(found, counter, slots)
    shape = _shape(found + named_words(masked), prose, words_of(masked))
    if bar:
        shape.is_bar, shape.counts_steps = True, bars.counts_steps(bar, bool(shape.loss_label))
    elif shape.loss_label and shape.kind in ("checkpoint", "config"):  # only the words before the loss count
        shape.kind = topics.kind_of("", words_of(masked.partition(shape.loss_label)[0]))
    if topics.OUT_OF_MEMORY.search(text) and not topics.DENIAL.search(text[:40]):
        shape.anomaly = "out_of_memory"
    elif topics.BAD_NUMBER.search(prose) and not topics.DENIAL.search(prose) and shape.kind != "config":
        shape.anomaly = "not_finite"
    cells = table_cells(text) if SLOT not in text and len(text) < 1000 else []
    if len(cells) > 1:
        meanings = {each.name for each in map(meaning_of, cells) if each}
        shape.header = cells if meanings & {"loss", "val_loss"} and meanings & {"step", "epoch"} else []
    return shape


def table_cells(line: str) -> list[str]:
    line = line.strip(" |")
    for delimiter in (",", "\t", "|", ";"):
        if delimiter in line:
            return [cell.strip() for cell in line.split(delimiter)]
    return re.split(r" {2,}", line)


def shape_of_mapping(signature: tuple[str, ...]) -> Shape:
    """Returns the shape of a dict. `signature` is the keys of its numbers, followed by its message."""
    *keys, message = signature
    validating = not names.VALIDATION.isdisjoint(words_of(message))
    found = [
        Found(key, meaning_of(key[:200], validating=validating) if key != "s" else None, slot)
        for slot, key in enumerate(keys)
    ]
    shape = _shape(found, message, words_of(" ".join([*keys, message])))
    shape.anomaly = "out_of_memory" if topics.OUT_OF_MEMORY.search(message) else None
    return shape


def _shape(found: list[Found], prose: str, words: list[str]) -> Shape:
    """Builds a shape from labelled values. Where several claim one standard name, the lowest rank gets it."""
    shape = Shape([], {}, topics.kind_of(prose, words_of(prose)), topics.component_of(words))
    taken = set[str]()
    ranked = sorted(found, key=lambda each: each.meaning.rank if each.meaning else 99)
    chosen = {}
    for each in ranked:
        name, scale = (each.meaning.name, each.meaning.scale) if each.meaning else (own_name(each.label), 1)
        if name in taken or (name in KNOWN and not each.meaning):
            name, scale = own_name(each.label), 1
        if name and name not in taken and (name not in KNOWN or (each.meaning and name == each.meaning.name)):
            taken.add(name)
            chosen[id(each)] = name, scale
            shape.loss_label = each.label if name == "loss" else shape.loss_label
    for each in found:
        if id(each) in chosen:
            name, scale = chosen[id(each)]
            if each.slot is None:
                shape.constants[name] = each.constant
            else:
                shape.fields.append((name, each.slot, scale))
    labels = " ".join(each.label for each in found if each.label != shape.loss_label)
    shape.is_closing = bool(_CLOSING.search(prose)) or "runtime" in words_of(labels)
    shape.is_qualified = not (names.TRAINING | names.MEANS).isdisjoint(words_of(shape.loss_label))
    shape.nan_counter = next((name for name, _, _ in shape.fields if {"nan", "nans"} & set(words_of(name))), None)
    shape.has_metrics = any(name not in COUNTERS for name, _, _ in shape.fields)
    return shape

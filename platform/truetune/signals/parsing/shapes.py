"""Works out how to read a line from its shape: the line without its numbers.

Nothing here depends on the numbers, so a cached shape gives the same result as a first reading.
"""

import re
from dataclasses import dataclass
from typing import Any

from truetune.signals.parsing import bars, logfmt, names, rewards, tables, topics
from truetune.signals.parsing.mappings import SPECIAL, numbers_of, take_special
from truetune.signals.parsing.names import KNOWN, MEASURES, Meaning, meaning_of, own_name, words_of
from truetune.signals.parsing.phrases import SIZES, SLOT, Found, named_numbers, named_words, without_files

_CLOSING = re.compile(r"runtime|^\W*best\b|\b(?:final|summary)\b|training (?:is )?(?:finished|completed?|done)", re.I)


@dataclass(slots=True)
class Shape:
    fields: list[tuple[str, int, float]]  # each one's name, slot and scale
    constants: dict[str, Any]
    kind: str  # by its topic
    component: str
    level: str | None = None  # that the text states, or else that its words suggest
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
    heading: str = ""  # the split that it names, if it is a heading such as "Test results:"
    is_header: bool = False  # of a table
    is_logfmt: bool = False  # whether it must be parsed as logfmt, line by line
    is_record: bool = False  # whether its labels are keys, and not guessed from prose
    is_held_out: bool = False  # whether all its metrics are of a validation or a test
    is_averaged: bool = False  # whether its loss is called something like the epoch's or the mean loss
    is_global: bool = False  # whether its step is called global, and so never starts again in an epoch
    is_harmless: bool = False  # whether it is a notice that only looks like a warning
    places_reward: bool = False  # whether its reward comes with a step, an epoch, an episode or a loss
    averages_reward: bool = False  # whether its reward is called a mean

    @property
    def confidence(self) -> float:
        """Returns a score that grows with each match: towards 1 if it has a standard metric, and otherwise 0.5."""
        is_known = any(name in KNOWN for name, _, _ in self.fields)
        return self.match_count / (self.match_count + 1) * (1 if is_known else 0.5)


COUNTERS = ("step", "epoch", "total_steps", "total_epochs", "progress_pct")


def shape_of_text(text: str) -> Shape:
    """Returns the shape of a line in which SLOT has replaced each number."""
    if bars.GLUED.search(text):
        return Shape([], {}, "progress", "system", is_glued=True)
    if topics.HARMLESS.search(text):
        return Shape([], {}, "state_change", "system", is_harmless=True)
    if logfmt.is_logfmt(text):
        return _shape_of_logfmt(text) or Shape([], {}, "state_change", "system", is_logfmt=True)
    shape = _shape_of_prose(text)
    shape.is_header = tables.is_header(text)
    if not shape.has_metrics and len(text) < 200 and text.endswith((":", "***", "===", "---")):
        shape.heading = names.split_of(words_of(text))
    return shape


def _shape_of_logfmt(text: str) -> Shape | None:
    """Returns the shape of logfmt whose every number is a whole value, or None if each such line must be parsed."""
    record = logfmt.parse_logfmt(text)
    keys = [key for key, value in record.items() if value == SLOT]
    words = {key: value for key, value in record.items() if value != SLOT}
    stated = take_special(words, is_line=True)
    numbers, constants, message = numbers_of(words)
    if len(keys) != text.count(SLOT) or numbers or len(stated) > 1 or not SPECIAL.isdisjoint(keys) or "value" in keys:
        return None
    shape = shape_of_mapping((*keys, message))
    shape.constants, shape.level = constants, stated["level"] or shape.level
    return shape


def _shape_of_prose(text: str) -> Shape:
    """Returns the shape of free text in which SLOT has replaced each number."""
    slots = {found.start(): slot for slot, found in enumerate(re.finditer(SLOT, text))}
    masked = without_files(text)
    found, prose = named_numbers(masked, slots)
    bar = bars.BAR.search(masked)
    if counter := bar or bars.COUNTER.search(masked):
        found = bars.with_counter(found, counter, slots)
    is_pass = bar and "reward" in masked and rewards.is_pass_over_a_rollout(masked[: bar.start()])
    if is_pass := is_pass and not any(each.meaning and each.meaning.name == "loss" for each in found):
        found = _without_rewards(found)
    shape = _shape(found + named_words(masked), prose, words_of(masked), is_record=False)
    shape.level = topics.level_in(text) or shape.level
    if bar:
        shows_point = bool(shape.loss_label) or shape.places_reward
        shape.is_bar, shape.counts_steps = True, not is_pass and bars.counts_steps(bar, shows_point)
    elif shape.loss_label and shape.kind in ("checkpoint", "config"):  # only the words before the loss count
        shape.kind = topics.kind_of(words_of(masked.partition(shape.loss_label)[0]))
    shape.anomaly = topics.anomaly_in(text, prose if shape.kind != "config" else "")
    return shape


def shape_of_mapping(signature: tuple[Any, ...]) -> Shape:
    """Returns the shape of a dict. `signature` is the keys of its numbers, followed by its message.

    A key may end in SLOT and a unit. For a table's row, a set comes last: the keys that get no standard name.
    """
    outranked = signature[-1] if isinstance(signature[-1], frozenset) else None
    *keys, message = signature if outranked is None else signature[:-1]
    split, found = names.split_of(words_of(message)), []
    for slot, (key, _, unit) in enumerate(key.partition(SLOT) for key in keys):
        is_plain = (key == "s" and {"trl", "tel"}.isdisjoint(keys)) or key in (outranked or ())
        meaning = None if is_plain else meaning_of(key[:200], unit, split)
        if unit in SIZES:
            meaning = Meaning(meaning.name if meaning else own_name(key), SIZES[unit])
        found.append(Found(key, meaning, slot))
    shape = _shape(found, message, words_of(" ".join([*keys, message])), is_record=True)
    shape.anomaly = topics.anomaly_in(message, message)
    return shape


def _shape(found: list[Found], prose: str, words: list[str], is_record: bool) -> Shape:
    """Builds a shape from labelled values. Where several claim one standard name, the lowest rank gets it."""
    shape = Shape([], {}, topics.kind_of(words_of(prose)), topics.component_of(words), topics.trouble_in(prose))
    found = [each._replace(meaning=None) if _is_degree(found, at, words) else each for at, each in enumerate(found)]
    found = _without_rewards(found) if rewards.are_of_preferences(words) else found
    shape.is_record, taken = is_record, set[str]()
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
            shape.is_global |= name == "step" and "global" in words_of(each.label)
            shape.averages_reward |= name == "reward" and not names.AVERAGES.isdisjoint(words_of(each.label))
    for each in found:
        if id(each) in chosen:
            name, scale = chosen[id(each)]
            if each.slot is None:
                shape.constants[name] = each.constant
            else:
                shape.fields.append((name, each.slot, scale))
    _name_rewards(shape)
    labels = [set(words_of(each.label)) for each in found if each.label != shape.loss_label]
    shape.is_closing = bool(_CLOSING.search(prose)) or any({"train", "runtime"} <= label for label in labels)
    shape.is_averaged = not names.MEANS.isdisjoint(words_of(shape.loss_label))
    metrics = [name for name, _, _ in shape.fields if name not in COUNTERS]
    shape.is_held_out = bool(metrics) and all(names.split_of(words_of(name)) for name in metrics)
    shape.is_qualified = not (names.TRAINING | names.MEANS).isdisjoint(words_of(shape.loss_label))
    shape.nan_counter = next((name for name, _, _ in shape.fields if {"nan", "nans"} & set(words_of(name))), None)
    shape.has_metrics = bool(metrics)
    return shape


def _without_rewards(found: list[Found]) -> list[Found]:
    """Returns the values with no claim to the reward curves."""
    return [each._replace(meaning=None) if each.meaning and "reward" in each.meaning.name else each for each in found]


def _name_rewards(shape: Shape) -> None:
    """Gives a trainer's mean rewards their standard names, beside their own."""
    fields = {name: (slot, scale) for name, slot, scale in shape.fields}
    standard = rewards.standard_names(fields, shape.is_record)
    shape.fields += [(name, *fields[own]) for name, own in standard.items()]
    if any(name.startswith("val_") for name in standard):
        shape.kind = "validation"
    given = {name.lower() for name in (*fields, *shape.constants)}
    is_placed = not given.isdisjoint(("step", "epoch", "episode", "loss"))
    shape.places_reward = "reward" in standard or ("reward" in given and is_placed)


def _is_degree(found: list[Found], at: int, words: list[str]) -> bool:
    """Returns whether `found[at]` is an `ep` that gives the degree of expert parallelism, and not the epoch."""
    if words_of(found[at].label) != ["ep"]:
        return False
    beside = found[max(at - 1, 0) : at + 2]
    if any("loss" in each.label.lower() or (each.meaning and each.meaning.name in MEASURES) for each in found):
        return any(each.label.lower() in names.PARALLELISM for each in beside)
    counts = any(each.meaning and each.meaning.name == "total_epochs" for each in beside)
    counts = counts or all(word == "ep" or word in names.HEADS for word in words)
    return not counts

"""A line's shape is the line without its numbers. All that we work out about a line follows from its shape alone,
so a shape that is remembered gives what a first reading would.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from truetune.signals import names, topics
from truetune.signals.names import Meaning, meaning_of, own_name, words_of

SLOT, NESTED = "\ue000", "\ue001"  # for a number; after a progress bar that is drawn below another
# It opens with a set of characters, and only then looks back, which lets the search skip ahead.
NUMBER = re.compile(
    r"""([-.0-9](?<![\w.].)
    (?:(?<=\.)\d+ | (?<=-)\.\d+ | (?:(?<=-)\d|(?<=\d))(?:\d{0,2}(?:,\d{3})+(?!\d)|\d*)(?:\.\d+)?)
    (?:[eE][-+]?\d+)?)""",
    re.ASCII | re.VERBOSE,
)
_VALUE = re.compile(rf"{SLOT}|(?<![\w-])(?<!of )-?(?i:nan|inf(?:inity)?)\b(?![\w/-]|['\"]?\s*[:=])")
_FILE = re.compile(
    r"^['\"(\[]{0,3}(?:/|~/|\./|--\w)|://|\.(?:ckpt|pth?|bin|safetensors|h5|hdf5|keras|jsonl?|py|log|tar|npz|pkl)\b"
)
_TOKEN = re.compile(r"\S+")
_LABEL = re.compile(
    r"""(?P<label>[A-Za-z_](?:[\w/@.-]|\ (?!\ |-\ )|\ ?\([\w/%]{1,8}\))*?)['"]?\s*
    (?P<sign>[:=]|\ (?:is|was|of)\ |(?<=\s)|(?=\[))\s*(?:['"\[\#]|(?:tensor|np\.\w+)\(\[?){0,2}\s*\+?$""",
    re.VERBOSE,
)
_UNIT = re.compile(
    r"(?P<size>[kKMB](?![\w/]))?(?:\ ?(?P<unit>%(?:\ (?:\w+\ )?MFU)?"
    r"|[A-Za-z]+/[a-z]+|(?:[mu]?s|secs?|seconds|[KMGT]i?B)\b(?!\s*[:=])))?"
)
_OUT_OF = re.compile(rf"\s*(?:/|of)\s*{SLOT}")
_WORD_VALUE = re.compile(
    r"""(?<![\w/.])([A-Za-z_][\w/.]{0,60})(?:=|['"]:\s)("[^"]{0,200}"|'[^']{0,200}'|[A-Za-z][^\s,|)}]{0,200})"""
)
_BAR = re.compile(
    rf"{SLOT}%\s*(?:\|[^|]{{0,400}}\|\s*)?(?=(?P<at>{SLOT})\w?/{SLOT})"
    rf"|(?P<lined>{SLOT})/{SLOT}\s+(?:\[[=>.]+\]|━|- {SLOT}s)"
    rf"|[━╺╸]\s+(?P<drawn>{SLOT})/{SLOT}"
)
_COUNTER = re.compile(rf"(?:\[\s*|\|\s+|^)(?P<at>{SLOT})\s*/\s*{SLOT}|\[{SLOT},\s*(?P<second>{SLOT})\]")
_GLUED = re.compile(rf"(?:it/s|s/it|\w/s)[^\]\[]{{0,400}}\]{NESTED}?(?=[^\s{NESTED}])")
_CLOSING = re.compile(r"runtime|^\W*best\b|\b(?:final|summary)\b|training (?:is )?(?:finished|completed?|done)", re.I)
SIZES = {"k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9}
LOOK_BACK = 80  # characters before a number in which its name must lie


class Found(NamedTuple):
    label: str
    meaning: Meaning | None
    slot: int | None  # among the line's numbers
    constant: Any = None  # where it has no slot


@dataclass(slots=True)
class Shape:
    fields: list[tuple[str, int, float]]  # each one's name, slot and scale
    constants: dict[str, Any]
    kind: str
    component: str
    loss_label: str = ""
    is_bar: bool = False
    counts_steps: bool = True  # false for a bar of something other than training
    is_closing: bool = False
    is_qualified: bool = False  # whether its loss is called something like train_loss or the mean loss
    has_metrics: bool = False
    is_glued: bool = False  # a bar with more text on its heels
    anomaly: str | None = None
    nan_counter: str | None = None  # a field that counts NaNs
    match_count: int = 0
    header: list[str] = field(default_factory=list)

    @property
    def confidence(self) -> float:
        """It grows with each match, to 1 for a shape that gives a metric we know and to a half for another."""
        is_known = any(name in KNOWN for name, _, _ in self.fields)
        return self.match_count / (self.match_count + 1) * (1 if is_known else 0.5)


KNOWN = {
    "loss",
    "val_loss",
    "val_accuracy",
    "val_perplexity",
    "tokens_per_sec",
    "time_ms",
    "total_steps",
    *names.HEADS.values(),
}
COUNTERS = ("step", "epoch", "total_steps", "total_epochs", "progress_pct")


def split_glued(line: str) -> list[str]:
    """After each bar that has more text on its heels."""
    return [
        line[start:end] for start, end in pairwise([0, *(found.end() for found in _GLUED.finditer(line)), len(line)])
    ]


def shape_of_text(text: str) -> Shape:
    """`text` has SLOT for each number."""
    if _GLUED.search(text):
        return Shape([], {}, "progress", "system", is_glued=True)
    slots = {at: slot for slot, at in enumerate(found.start() for found in re.finditer(SLOT, text))}
    # A file's name and a command's flags hold no measurements.
    masked = _TOKEN.sub(lambda token: "|" * len(token[0]) if _FILE.search(token[0]) else token[0], text)
    found, prose = _named_numbers(masked, slots)
    bar = _BAR.search(masked)
    if counter := bar or _COUNTER.search(masked):
        found = _with_counter(found, counter, slots)
    texts = [
        Found(label, None, None, _word(value))
        for label, value in _WORD_VALUE.findall(masked)
        if not _VALUE.match(value.strip("'\"")) and SLOT not in value and not value.startswith(("tensor(", "np."))
    ]
    shape = _shape(found + texts, prose, words_of(masked))
    if bar:
        title = set(words_of(masked[: bar.start()]))
        is_training = not title or not title.isdisjoint(
            names.TRAINING | {"epoch", "step", "steps", "iter", "iteration", "loss"}
        )
        shape.is_bar = True
        shape.counts_steps = (
            (is_training or bool(shape.loss_label))
            and title.isdisjoint(names.VALIDATION | {"dataset", "data"})
            and (NESTED not in text or bool(shape.loss_label))
        )
    if topics.OUT_OF_MEMORY.search(text) and not topics.DENIAL.search(text[:40]):
        shape.anomaly = "out_of_memory"
    elif topics.BAD_NUMBER.search(prose) and not topics.DENIAL.search(prose) and shape.kind != "config":
        shape.anomaly = "not_finite"
    if SLOT not in text and len(cells := table_cells(text)) > 1 and len(text) < 1000:
        meanings = {each.name for each in map(meaning_of, cells) if each}
        shape.header = cells if meanings & {"loss", "val_loss"} and meanings & {"step", "epoch"} else []
    return shape


def _with_counter(found: list[Found], counter: re.Match[str], slots: dict[int, int]) -> list[Found]:
    """Numbers that have no name: a bar's 8/1000, or a batch as in [640/60000] or, with its epoch, [1, 2000]."""
    [(group, at)] = ((name, slots[counter.start(name)]) for name, value in counter.groupdict().items() if value)
    step, total = Found("batch", Meaning("step", 1, 4), at), Found("total", Meaning("total_steps", 1, 4), at + 1)
    if counter.re is _BAR:
        return [*(each for each in found if each.slot not in (at, at + 1, slots.get(counter.start()))), step, total]
    if any(each.slot == at or (each.meaning and each.meaning.name == "step") for each in found):
        return found
    return [*found, step, Found("epoch", Meaning("epoch", 1, 4), at - 1) if group == "second" else total]


def table_cells(line: str) -> list[str]:
    line = line.strip(" |")
    for delimiter in (",", "\t", "|", ";"):
        if delimiter in line:
            return [cell.strip() for cell in line.split(delimiter)]
    return re.split(r" {2,}", line)


def shape_of_keys(keys: Sequence[str], message: str) -> Shape:
    """Of a mapping whose numbers have these keys. `message` is its text, and its other keys."""
    validating = not names.VALIDATION.isdisjoint(words_of(message))
    found = [
        Found(key, meaning_of(key[:200], validating=validating) if key != "s" else None, slot)
        for slot, key in enumerate(keys)
    ]
    shape = _shape(found, message, words_of(" ".join([*keys, message])))
    shape.anomaly = "out_of_memory" if topics.OUT_OF_MEMORY.search(message) else None
    return shape


def _named_numbers(text: str, slots: dict[int, int]) -> tuple[list[Found], str]:
    """Also returns the text that is neither a name nor a value."""
    found, prose, at, validating = list[Found](), list[str](), 0, False
    for value in _VALUE.finditer(text):
        if value.start() < at:
            continue
        before, slot = text[at : value.start()], slots.get(value.start())
        unit = _UNIT.match(text, value.end())
        assert unit
        at, label, head = unit.end(), "", before
        if named := _label(before):
            *others, _ = words = named["label"].split(" ")
            label = " ".join(kept := names.label_in(words, named["sign"] == "=" and words[-1] != "time"))
            head = before[: len(before) - len(named[0])] + " ".join(others[: len(words) - len(kept)])
        said = set(words_of(head)) | (set(words_of(label)) if " " in label or "(" in label else set())
        validating = not said.isdisjoint(names.VALIDATION) or (validating and said.isdisjoint(names.TRAINING))
        meaning = meaning_of(label, unit["unit"] or "", validating) if label else None
        is_explicit = bool(named and named["sign"] in ":=" and named["sign"])
        if (
            not meaning
            and (trailing := (unit["unit"] or "").split(" ")[-1]).strip("%")
            and ("/" in trailing or trailing == "MFU" or not label)
        ):
            by_unit = meaning_of(trailing if len(trailing) > 2 else f"time {trailing}", validating=validating)
            if by_unit and (trailing not in ("s", "s/it")):
                meaning, label = by_unit, label or trailing
        if (slot is None and not (meaning or is_explicit)) or (label.lower() == "s" and not is_explicit):
            prose.append(before + value[0])
            continue
        is_metric = label.lower().endswith(("loss", "reward", "accuracy", "score"))
        if not (
            meaning
            or is_explicit
            or is_metric
            or (label and " " not in label.strip() and head.rstrip()[-1:] in ("|", ","))
        ):
            prose.append(before)
            continue
        prose.append(head)
        if size := SIZES.get(unit["size"] or ""):
            meaning = Meaning(meaning.name if meaning else own_name(label), size * (meaning.scale if meaning else 1))
        found.append(Found(label, meaning, slot, None if slot is not None else float(value[0])))
        if meaning and meaning.name in ("step", "epoch") and (total := _OUT_OF.match(text, value.end())):
            found.append(Found("total", Meaning(f"total_{meaning.name}s", 1, meaning.rank), slots[total.end() - 1]))
            at = total.end()
    return found, " ".join([*prose, text[at:]])


def _label(before: str) -> re.Match[str] | None:
    tail = (
        before[-LOOK_BACK:]
        if len(before) <= LOOK_BACK
        else re.sub(r" {3,}", "  ", before[-4 * LOOK_BACK :])[-LOOK_BACK:]
    )
    return _LABEL.search(tail) if tail[-1:] in " \t:=['\"(#+" else None


def _word(value: str) -> Any:
    return {"true": True, "false": False, "none": None, "null": None}.get(value.lower(), value.strip("'\""))


def _shape(found: list[Found], prose: str, words: list[str]) -> Shape:
    """Settles which of several candidates gets each of our names."""
    said = words_of(prose)
    shape = Shape([], {}, topics.kind_of(prose, said), topics.component_of(words))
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

"""Finds the named values in a line of text: `loss=2.5`, `val loss 2.5`, `1200 tok/s`."""

import re
from typing import Any, NamedTuple

from truetune.signals.parsing import names
from truetune.signals.parsing.names import Meaning, meaning_of, own_name, words_of

SLOT = "\ue000"  # stands for a number
# It opens with a set of characters, and only then looks back, which lets the search skip ahead.
# Digits in a name, as in `top5` and `pass@1`, are no number.
NUMBER = re.compile(
    r"""([-.0-9](?<![\w.].)(?<!\w@.)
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
    r"|(?!(?i:train|val|eval|test))[A-Za-z]+/[a-z]++(?![\w/.-]*+\s*[:=])"
    r"|(?:[mu]?s|secs?|seconds|[KMGT]i?B)\b(?!\s*[:=])))?"
)
_ON_SPLIT = re.compile(r" (?:on (?:the )?|\()(test|val|valid|validation|dev)\b(?: set| data| split|\)|\.?$|,)", re.I)
_OF_SPLIT = re.compile(
    r"(?P<metric>loss|accuracy|perplexity) on (?:the )?(?P<split>test|val|validation|dev)(?: (?:set|data|split))?$",
    re.I,
)
_OUT_OF = re.compile(rf"\s*(?:/|of)\s*{SLOT}")
_WORD_VALUE = re.compile(
    r"""(?<![\w/.])([A-Za-z_][\w/.]{0,60})(?:=|['"]:\s)("[^"]{0,200}"|'[^']{0,200}'|[A-Za-z][^\s,|)}]{0,200})"""
)
SIZES = {"k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9}
LOOK_BACK = 80  # characters before a number in which its name must lie


class Found(NamedTuple):
    label: str
    meaning: Meaning | None
    slot: int | None  # among the line's numbers
    constant: Any = None  # where it has no slot


def without_files(text: str) -> str:
    """Masks paths, URLs and command flags, which hold no metrics. The text keeps its length."""
    return _TOKEN.sub(lambda token: "|" * len(token[0]) if _FILE.search(token[0]) else token[0], text)


def named_words(text: str) -> list[Found]:
    """Returns the labelled values that aren't numbers, such as `device=cuda`."""
    return [
        Found(label, None, None, _word(value))
        for label, value in _WORD_VALUE.findall(text)
        if not _VALUE.match(value.strip("'\"")) and SLOT not in value and not value.startswith(("tensor(", "np."))
    ]


def named_numbers(text: str, slots: dict[int, int]) -> tuple[list[Found], str]:
    """Returns the labelled numbers, and the remaining prose. `slots` maps each SLOT's position to its index."""
    found, prose, at, split = list[Found](), list[str](), 0, ""
    for value in _VALUE.finditer(text):
        if value.start() < at:
            continue
        before, slot = text[at : value.start()], slots.get(value.start())
        unit = _UNIT.match(text, value.end())
        assert unit
        at, label, head = unit.end(), "", before
        if named := _label(before):
            words = named["label"].split(" ")
            kept = names.label_in(words, named["sign"] == "=" and words[-1] != "time")
            label = " ".join(kept)
            if of_split := _OF_SPLIT.search(named["label"]):
                label = f"{of_split['split']} {of_split['metric']}"
            head = before[: len(before) - len(named[0])] + " ".join(words[: -len(kept)])
        # A counter's label is the line's title, as in "Test: [3/9]" or "Validating: 40%".
        is_title = label.isalpha() and (unit["unit"] == "%" or _OUT_OF.match(text, value.end()))
        seen = set(words_of(head)) | (set(words_of(label)) if is_title or " " in label or "(" in label else set())
        split = names.split_of(seen, split)
        after = _ON_SPLIT.match(text, at)  # as in "loss 2.9 on the test set"
        own = names.split_of([after[1].lower()]) if after else split
        meaning = meaning_of(label, unit["unit"] or "", own) if label else None
        is_explicit = bool(named and named["sign"] in (":", "="))
        trailing = (unit["unit"] or "").split(" ")[-1]
        if not meaning and trailing.strip("%") and ("/" in trailing or trailing == "MFU" or not label):
            by_unit = meaning_of(trailing if len(trailing) > 2 else f"time {trailing}", split=split)
            if by_unit and (trailing not in ("s", "s/it")):
                meaning, label = by_unit, label or trailing
        if (slot is None and not (meaning or is_explicit)) or (label.lower() == "s" and not is_explicit):
            prose.append(before + value[0])
            continue
        is_metric = label.lower().endswith(("loss", "reward", "accuracy", "score"))
        is_cell = label and " " not in label.strip() and head.rstrip()[-1:] in ("|", ",")
        if not (meaning or is_explicit or is_metric or is_cell):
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
    if len(before) > LOOK_BACK:
        before = re.sub(r" {3,}", "  ", before[-4 * LOOK_BACK :])[-LOOK_BACK:]
    return _LABEL.search(before) if before[-1:] in " \t:=['\"(#+" else None


def _word(value: str) -> Any:
    return {"true": True, "false": False, "none": None, "null": None}.get(value.lower(), value.strip("'\""))

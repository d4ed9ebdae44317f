"""Parses progress bars, and unlabelled step counters such as [640/60000]."""

import re
from itertools import pairwise

from truetune.signals.parsing.names import HELD_OUT, TRAINING, Meaning, words_of
from truetune.signals.parsing.phrases import SLOT, Found

NESTED = "\ue001"  # follows a bar that is drawn below another
OF_TRAINING = TRAINING | {"epoch", "step", "steps", "iter", "iteration", "loss"}
OF_OTHER_WORK = HELD_OUT | {"dataset", "data"}
BAR = re.compile(
    rf"{SLOT}%\s*(?:\|[^|]{{0,400}}\|\s*)?(?=(?P<at>{SLOT})\w?/{SLOT})"
    rf"|(?<![Ee]poch )(?P<lined>{SLOT})/{SLOT}\s+(?:\[[=>.]+\]|━|- {SLOT}s)"
    rf"|[━╺╸]\s+(?P<drawn>{SLOT})/{SLOT}"
)
COUNTER = re.compile(rf"(?:\[\s*|\|\s+|^)(?P<at>{SLOT})\s*/\s*{SLOT}|\[{SLOT},\s*(?P<second>{SLOT})\]")
GLUED = re.compile(rf"(?:it/s|s/it|\w/s)[^\]\[]{{0,400}}\]{NESTED}?(?=[^\s{NESTED}])")


def split_glued(line: str) -> list[str]:
    """Splits a line after each progress bar that other text follows with no line break."""
    ends = [found.end() for found in GLUED.finditer(line)]
    return [line[start:end] for start, end in pairwise([0, *ends, len(line)])]


def with_counter(found: list[Found], counter: re.Match[str], slots: dict[int, int]) -> list[Found]:
    """Returns `found` plus a counter's numbers: a bar's 8/1000, a batch's [640/60000], or [epoch, batch]."""
    [(group, at)] = ((name, slots[counter.start(name)]) for name, value in counter.groupdict().items() if value)
    step, total = Found("batch", Meaning("step", 1, 4), at), Found("total", Meaning("total_steps", 1, 4), at + 1)
    if counter.re is BAR:
        if not HELD_OUT.isdisjoint(words_of(counter.string[: counter.start()])):  # its title may name training's step
            found = [each for each in found if not (each.meaning and each.meaning.name == "step")]
        return [*(each for each in found if each.slot not in (at, at + 1, slots.get(counter.start()))), step, total]
    if any(each.slot == at or (each.meaning and each.meaning.name == "step") for each in found):
        return found
    if group == "second" and not any("loss" in each.label.lower() for each in found):  # such as a mesh's shape
        return found
    return [*found, step, Found("epoch", Meaning("epoch", 1, 4), at - 1) if group == "second" else total]


def counts_steps(bar: re.Match[str], shows_loss: bool) -> bool:
    """Returns whether the bar counts training steps. One with no title does, unless it is drawn below another."""
    title = set(words_of(bar.string[: bar.start()]))
    counts_epochs = title - TRAINING in ({"epoch"}, {"epochs"}) and SLOT not in bar.string[: bar.start()]
    if counts_epochs and not shows_loss and HELD_OUT.isdisjoint(words_of(bar.string)):
        return False
    is_training = (not title or not title.isdisjoint(OF_TRAINING)) and NESTED not in bar.string
    return (shows_loss or is_training) and title.isdisjoint(OF_OTHER_WORK)

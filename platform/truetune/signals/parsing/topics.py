"""Guesses a line's event type and component from its keywords."""

import re
from collections.abc import Collection

from truetune.signals.parsing.names import HELD_OUT, TRAINING, VALIDATION

OUT_OF_MEMORY = re.compile(
    r"out of memory|\bOOM\b|oom-kill|MemoryError|can(?:'t|not) allocate memory"
    r"|RESOURCE_EXHAUSTED|running low on memory",
    re.I,
)
_FAULT = r"\b(?:nans?|inf|infinite|non-finite)\b"
_SUBJECT = r"\b(?:loss(?:es)?|grad(?:ient)?s?|weights?|logits|detected|found|encountered)\b"
BAD_NUMBER = re.compile(rf"{_FAULT}.{{0,40}}{_SUBJECT}|{_SUBJECT}.{{0,40}}{_FAULT}", re.I)
DENIAL = re.compile(r"\b(?:no|not|without|false|check(?:ing|s)?)\b", re.I)
_ADVICE = re.compile(r"\b(?:avoid|prevent|may|might|if|in case)\b[^.:]*$", re.I)
_ERROR = re.compile(
    r"(?i:^\W*error\b|\berror(?::| occurred| while| during| in\b)|\bfatal\b|\bexception\b)"
    r"|(?:Error|Exception):|\bERROR\b"
)
_WARNING = re.compile(r"(?i:\bwarn(?:ing)?\b)|Warning:")
# Libraries log these as warnings, though nothing is amiss. Torch wants the hostname only for its own messages.
HARMLESS = re.compile(r"The hostname of the client socket cannot be retrieved")
INFO = "info"  # the level of a line that says it is neither a warning nor an error
LEVELS = {
    **dict.fromkeys("ERROR ERR EROR CRITICAL CRIT FATAL PANIC E F".split(), "error"),
    **dict.fromkeys("WARNING WARN WRN W".split(), "warning"),
    **dict.fromkeys("INFO INF DEBUG DBG TRACE NOTICE I".split(), INFO),
}
_NAMED = "info|debug|warn(?:ing)?|error|critical|fatal"
_LEVEL = re.compile(
    rf"(?<![\w=-])({_NAMED.upper()})(?![\w=-])|[a-z](Warning|Error): "
    rf"|(?i:\[\s*({_NAMED})\s*\]|\blevel['\"]?[=:] ?['\"]?({_NAMED})\b|^({_NAMED}):\s+[a-z])"
)

CONFIG = "config configuration args arguments namespace hparams hyperparameters hyperparams settings cmd"
CHECKPOINT = "checkpoint checkpoints ckpt saving saved"
# In each of these, the first that has one of the words wins.
KINDS = {
    "checkpoint": CHECKPOINT,
    "config": CONFIG,
    "inference": "inference generating generated predicting prediction",
    "validation": " ".join(VALIDATION - {"dev"}),
    "init": "init initializing initialising initialized initialised loading loaded seed",
    "training": " ".join(TRAINING) + " epoch",
}
COMPONENTS = {
    "checkpoint": CHECKPOINT,
    "config": CONFIG,
    "tokenizer": "tokenizer tokeniser tokenizing tokenising vocab vocabulary",
    "evaluator": " ".join(HELD_OUT) + " evaluator",
    "trainer": "train training trainer step epoch iter iteration",
    "loss": "loss criterion",
    "optimizer": "optimizer optimiser adam adamw sgd lr scheduler gradient gradients grad",
    "device": "device cuda gpu gpus tpu mps cpu nccl memory",
    "data": "data dataset dataloader batch batches examples samples",
    "model": "model parameters params weights layer layers",
}
_KINDS = [(kind, frozenset(words.split())) for kind, words in KINDS.items()]
_COMPONENTS = [(component, frozenset(words.split())) for component, words in COMPONENTS.items()]


def level_in(text: str) -> str | None:
    """Returns the first level that the text states, as `[warn]`, `INFO` and `FutureWarning:` do."""
    found = _LEVEL.search(text)
    return LEVELS[found[found.lastindex or 0].upper()] if found else None


def trouble_in(text: str) -> str | None:
    """Guesses "warning" or "error". `text` leaves out the named values, so a metric called "error" isn't one."""
    if _WARNING.search(text):
        return "warning"
    return "error" if _ERROR.search(text) else None


def anomaly_in(text: str, prose: str) -> str | None:
    """Returns the anomaly that a line reports, and doesn't deny or foresee. `prose` leaves out its named values."""
    if (found := OUT_OF_MEMORY.search(text)) and not (DENIAL.search(text[:40]) or _is_advice(found)):
        return "out_of_memory"
    if (found := BAD_NUMBER.search(prose)) and not (DENIAL.search(prose) or _is_advice(found)):
        return "not_finite"
    return None


def _is_advice(found: re.Match[str]) -> bool:
    return bool(_ADVICE.search(found.string[: found.start()][-60:]))


def kind_of(words: Collection[str]) -> str:
    return next((kind for kind, known in _KINDS if not known.isdisjoint(words)), "state_change")


def component_of(words: Collection[str]) -> str:
    return next((component for component, known in _COMPONENTS if not known.isdisjoint(words)), "system")

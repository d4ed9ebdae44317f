"""Guesses a line's event type and component from its keywords."""

import re
from collections.abc import Collection

from truetune.signals.parsing.names import TRAINING, VALIDATION

OUT_OF_MEMORY = re.compile(
    r"out of memory|\bOOM\b|oom-kill|MemoryError|can(?:'t|not) allocate memory"
    r"|RESOURCE_EXHAUSTED|running low on memory",
    re.I,
)
_FAULT = r"\b(?:nans?|inf|infinite|non-finite)\b"
_SUBJECT = r"\b(?:loss(?:es)?|grad(?:ient)?s?|weights?|logits|detected|found|encountered)\b"
BAD_NUMBER = re.compile(rf"{_FAULT}.{{0,40}}{_SUBJECT}|{_SUBJECT}.{{0,40}}{_FAULT}", re.I)
DENIAL = re.compile(r"\b(?:no|not|without|false|check(?:ing|s)?)\b", re.I)
_ERROR = re.compile(
    r"(?i:^\W*error\b|\berror(?::| occurred| while| during| in\b)|\bfatal\b|\bexception\b)"
    r"|(?:Error|Exception):|\bERROR\b"
)
_WARNING = re.compile(r"(?i:\bwarn(?:ing)?\b)|Warning:")
LEVELS = {"ERROR": "error", "CRITICAL": "error", "FATAL": "error", "WARNING": "warning", "WARN": "warning"}

CONFIG = "config configuration args arguments namespace hparams hyperparameters hyperparams settings cmd"
CHECKPOINT = "checkpoint checkpoints ckpt saving saved"
# In each of these, the first that has one of the words wins.
KINDS = {
    "checkpoint": CHECKPOINT,
    "config": CONFIG,
    "inference": "inference generating generated predicting prediction",
    "validation": " ".join(VALIDATION - {"test", "dev"}),
    "init": "init initializing initialising initialized initialised loading loaded seed",
    "training": " ".join(TRAINING) + " epoch",
}
COMPONENTS = {
    "checkpoint": CHECKPOINT,
    "config": CONFIG,
    "tokenizer": "tokenizer tokeniser tokenizing tokenising vocab vocabulary",
    "evaluator": " ".join(VALIDATION) + " evaluator",
    "trainer": "train training trainer step epoch iter iteration",
    "loss": "loss criterion",
    "optimizer": "optimizer optimiser adam adamw sgd lr scheduler gradient gradients grad",
    "device": "device cuda gpu gpus tpu mps cpu nccl memory",
    "data": "data dataset dataloader batch batches examples samples",
    "model": "model parameters params weights layer layers",
}
_KINDS = [(kind, frozenset(words.split())) for kind, words in KINDS.items()]
_COMPONENTS = [(component, frozenset(words.split())) for component, words in COMPONENTS.items()]


def kind_of(text: str, words: Collection[str]) -> str:
    """Returns the event type. `text` leaves out the named values, so a metric called "error" isn't an error."""
    if _WARNING.search(text):
        return "warning"
    if _ERROR.search(text):
        return "error"
    return next((kind for kind, known in _KINDS if not known.isdisjoint(words)), "state_change")


def component_of(words: Collection[str]) -> str:
    return next((component for component, known in _COMPONENTS if not known.isdisjoint(words)), "system")

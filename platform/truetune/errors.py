"""The errors that reach users as one message, with no traceback."""

import difflib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class TruetuneError(Exception):
    """A failure whose message says all that a user needs. Exit status 1."""


class InputError(TruetuneError):
    """The input is wrong. The message names the place, the cause and the fix. Exit status 2."""


class ManifestError(InputError):
    """A manifest, or its pin, is wrong."""


class StorageError(TruetuneError):
    """An object store or the hub didn't answer, or refused. It may pass."""


class OutageError(StorageError):
    """An object store or the hub is down or overloaded, so the same request is worth repeating."""


class BadNumbers(TruetuneError):
    """A loss or a gradient is NaN, or absurdly large."""


class Stopped(TruetuneError):
    """A signal ended the run, and nothing is wrong with it."""


def quote(value: object, limit: int = 60) -> str:
    """Returns a user's value for a message: JSON, short, on one line, with no control codes."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    if len(text) > limit:
        text = text[: limit - 3] + "..."
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def nearest(word: str, known: Iterable[str]) -> str | None:
    """Returns the known word that a user most likely meant, if any is close."""
    return next(iter(difflib.get_close_matches(word[:100].lower(), list(known), n=1)), None)


def first_line(error: BaseException) -> str:
    """Returns a library's error, cut down to fit inside one of our messages."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(". ")


@contextmanager
def refusing(problem: str, fix: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns these kinds of error in the block into an InputError that reads `problem (cause). fix`"""
    try:
        yield
    except kinds as error:
        raise InputError(f"{problem} ({getattr(error, 'strerror', None) or first_line(error)}). {fix}") from None


@contextmanager
def refusing_model(name: str, problem: str, fix: str, allow: str = "pass --trust-remote-code") -> Iterator[None]:
    """As `refusing`, for transformers, which has no error of its own for a file that it can't use."""
    try:
        yield
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(f"{name} runs code of its own. Read it, then {allow}.") from None
        raise InputError(f"{problem} ({first_line(error)}). {fix}") from None

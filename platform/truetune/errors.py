"""The errors that reach users as one message, with no traceback."""

import difflib
import functools
import importlib.util
import json
import pkgutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class TruetuneError(Exception):
    """A failure whose message says all that a user needs. Exit status 1."""


class InputError(TruetuneError):
    """The input is wrong. Exit status 2.

    The message reads `place: problem. fix`. A caller that needs one of those parts reads its field, and never cuts
    up the message. If only `problem` is given, it is the whole message, and names the place and the fix itself.
    """

    def __init__(self, problem: str, fix: str = "", place: str = "") -> None:
        super().__init__(message_of(problem, fix, place))
        self.problem = problem
        self.fix = fix
        self.place = place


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


def message_of(problem: str, fix: str = "", place: str = "") -> str:
    """Returns an error's message, `place: problem. fix`, without the parts that are empty."""
    message = f"{place}: {problem}" if place else problem
    return f"{message}. {fix}" if fix else message


def quote(value: object, limit: int = 60) -> str:
    """Returns a user's value for a message: JSON, short, on one line, with no control codes."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    if len(text) > limit:
        text = text[: limit - 3] + "..."
    return printable(text)


def printable(text: str) -> str:
    """Returns the text with its line breaks and control codes escaped."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(number: int, noun: str) -> str:
    """Returns such as "1 row" or "1,200 rows"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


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
        raise InputError(f"{problem} ({getattr(error, 'strerror', None) or first_line(error)})", fix) from None


@contextmanager
def refusing_model(name: str, problem: str, fix: str, allow: str = "pass --trust-remote-code") -> Iterator[None]:
    """As `refusing`, for transformers, which has no error of its own for a file that it can't use."""
    try:
        yield
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(f"{name} runs code of its own. Read it, then {allow}.") from None
        raise InputError(f"{problem} ({first_line(error)})", fix) from None


def require_extra(extra: str, package: str, purpose: str) -> None:
    """Raises unless an optional package is installed."""
    if importlib.util.find_spec(package) is None:
        raise InputError(f"{purpose} needs the package {package}. Run `pip install 'truetune[{extra}]'`.")


@functools.cache
def private_part(name: str) -> Any:
    """Returns a part of a library that isn't public, named as `module:attribute`, or says what to install."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        library = name.partition(":")[0].partition(".")[0]
        raise TruetuneError(
            f"This release of {library} lacks {name}, which Truetune needs ({first_line(error)}). Install the "
            "release in constraints.txt, which `truetune init` writes."
        ) from None

"""A function in a user's Python file, such as a loss or a scorer: reading it, pinning it and loading it."""

import functools
import hashlib
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, ClassVar, Self

from truetune.errors import InputError, first_line, quote, refusing

MAX_BYTES = 2**20  # of a function's file


@dataclass(frozen=True)
class UserFunction:
    """A function that a job names. It carries its file's text, so that it reaches nodes that share no disk."""

    name: str
    file: str
    source: bytes = field(repr=False)
    error_kind: ClassVar[Any] = InputError

    @classmethod
    def read(cls, named: str, key: str) -> Self:
        """Reads the file of a `file.py:function`. `key` is the setting that names it, for messages."""
        from truetune.storage.location import locate  # a scorer's process has no use for it

        file, _, name = named.rpartition(":")
        if not file:
            raise InputError(f"{key}: {quote(named)} names no file. Write it as file.py:function.")
        if file.endswith(".py"):
            fix = "Check the path."
        else:
            fix = f"Name a .py file, which may be `from {file} import {name}`."
        with refusing(f"{key}: {file} can't be read", fix, OSError), locate(file).open("rb") as opened:
            source = opened.read(MAX_BYTES + 1)
        if len(source) > MAX_BYTES:
            raise InputError(f"{key}: {file} is over 1 MiB, the limit. Check the path.")
        return cls(name, file, source)

    @property
    def pin(self) -> str:
        """The SHA-256 of the whole file."""
        return hashlib.sha256(self.source).hexdigest()

    def resolve(self) -> Callable[..., Any]:
        """Runs the file, once in each process, and returns the function."""
        function = getattr(_module(self.file, self.source, self.error_kind), self.name, None)
        if not callable(function):
            raise self.error_kind(f"{self.file}: has no function {self.name}. Correct the name.")
        return function


def describe_error(error: BaseException, file: str) -> str:
    """Returns an error of the user's code in a few words, with the last line of `file` that it passed through."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    place = f" at line {lines[-1]}" if lines else ""
    return f"{type(error).__name__}{place} ({first_line(error)})"


@functools.cache
def _module(file: str, source: bytes, error_kind: Any) -> ModuleType:
    module = ModuleType(f"truetune_user_{hashlib.sha256(source).hexdigest()[:16]}")
    module.__file__ = file
    sys.modules[module.__name__] = module
    try:
        exec(compile(source, file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise error_kind(f"{file}: loading it raised {describe_error(error, file)}. Correct it.") from None
    return module

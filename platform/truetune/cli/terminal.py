"""Escapes control codes in all that a command prints, so that a file's name or a row can't drive the terminal."""

import re
import sys
from collections.abc import Iterable
from typing import Any, TextIO

from truetune.storage.location import redacted

# All control codes but the tab and the line break, and the marks that reverse the text after them.
_CONTROL_CODE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class EscapingStream:
    """Stands in for stdout or stderr. `replacements` are texts that must not be printed, and what to print instead."""

    def __init__(self, stream: TextIO, replacements: dict[str, str]) -> None:
        self.stream, self._replacements = stream, replacements

    def write(self, text: str) -> int:
        shown = text
        for hidden, replacement in self._replacements.items():
            shown = shown.replace(hidden, replacement)
        self.stream.write(_CONTROL_CODE.sub(_escaped, shown))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def isatty(self) -> bool:
        """Returns False, or libraries would print colours, which would be escaped too."""
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def _escaped(code: re.Match[str]) -> str:
    """JSON may hold the codes from 0x7F on as they are, so those get an escape that is valid there."""
    number = ord(code[0])
    return f"\\x{number:02x}" if number < 0x7F else f"\\u{number:04x}"


def guard_output() -> None:
    """Makes stdout and stderr escape control codes, and stars out the credentials of an argument that stderr quotes."""
    arguments = {argument: redacted(argument) for argument in sys.argv[1:] if redacted(argument) != argument}
    sys.stdout = EscapingStream(unguarded(sys.stdout), {})
    sys.stderr = EscapingStream(unguarded(sys.stderr), arguments)


def unguarded(stream: TextIO | EscapingStream) -> TextIO:
    """Returns the stream itself, which only a progress bar should write to."""
    return stream.stream if isinstance(stream, EscapingStream) else stream

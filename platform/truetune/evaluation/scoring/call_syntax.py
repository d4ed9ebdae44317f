"""Reads the tool calls in an answer, given how the model's chat template writes them.

Every template writes calls in one order, and only the text between the parts differs:

    opening  NAME  to_arguments  KEY  to_value  VALUE  next_argument  KEY ... VALUE  next_call  NAME ...  closing

`evaluation/call_probes.py` finds those texts for a template. Here they are regular expressions.
"""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from truetune.evaluation.scoring.literals import JSON, after_space, read_literal

NAME = r"""[^\s<>()\[\]{}"',=]{1,200}"""
KEY = r"""[^\s<>(){}"',=][^\n<>(){}"',=]{0,200}?"""
NEVER = "(?!)"


class Untyped(str):
    """An argument written with nothing to show its type, so that 3 may be a number or a string."""


@dataclass(frozen=True)
class Call:
    name: str | None  # None if not even the name can be read
    arguments: dict[str, Any] | None  # None if the call is malformed or unfinished


@dataclass(frozen=True)
class Ends:
    """What may follow a call's last part."""

    next_call: str
    closing: str

    @property
    def pattern(self) -> str:
        return f"(?P<next_call>{self.next_call})|(?P<closing>{self.closing})"


# Each of the three forms reads one call from `start`. It returns the call and the match of its `Ends`,
# or raises ValueError.


@dataclass(frozen=True)
class JsonCall:
    """The whole call is one JSON object: `{"name": "fly", "arguments": {"height": 3}}`."""

    name_key: str
    arguments_key: str
    other_keys: tuple[str, ...]  # such as an id's
    ends: Ends

    def name_at(self, text: str, start: int) -> str | None:
        found = re.compile(rf'\s*+\{{\s*+"{re.escape(self.name_key)}"\s*+:\s*+"([^"]*)"').match(text, start)
        return found[1] if found else None

    def read(self, text: str, start: int) -> tuple[Call, re.Match[str]]:
        found, end = JSON.raw_decode(text, after_space(text, start))
        if not (isinstance(found, dict) and isinstance(found.get(self.name_key), str)):
            raise ValueError("no name")
        has_only_a_name = found.keys() <= {self.name_key, *self.other_keys}
        arguments = {} if has_only_a_name else found.get(self.arguments_key)
        return Call(found[self.name_key], _object(arguments)), _expect(self.ends.pattern, text, end)


@dataclass(frozen=True)
class JsonArguments:
    """The name stands before a JSON object: `fly[ARGS]{"height": 3}`."""

    to_arguments: str
    ends: Ends

    def name_at(self, text: str, start: int) -> str | None:
        return _name_before(self.to_arguments, text, start)

    def read(self, text: str, start: int) -> tuple[Call, re.Match[str]]:
        head = _expect(rf"(?P<name>{NAME})\s*+{self.to_arguments}\s*+", text, start)
        arguments, end = JSON.raw_decode(text, head.end())
        return Call(head["name"], _object(arguments)), _expect(self.ends.pattern, text, end)


@dataclass(frozen=True)
class KeyValueSyntax:
    """Each argument is written by itself: `fly(height=3)`, or `<function=fly><parameter=height>3</parameter>`."""

    to_arguments: str
    to_value: str
    to_string: str  # in place of `to_value`, if that is how the template marks a string; else NEVER
    next_argument: str
    ends: Ends
    ends_without_arguments: Ends
    quote: str  # around a string; none where values stand between tags
    escapes: bool  # whether a string's backslashes and line breaks are escaped
    padding: tuple[str, str]  # the white space around a value between tags

    def name_at(self, text: str, start: int) -> str | None:
        return _name_before(f"(?:{self.to_arguments}|{self.ends_without_arguments.pattern})", text, start)

    def read(self, text: str, start: int) -> tuple[Call, re.Match[str]]:
        key = rf"\s*+(?P<key>{KEY})\s*+(?:(?P<is_string>{self.to_string})|{self.to_value})"
        first = f"{self.to_arguments}{key}|{self.ends_without_arguments.pattern}"
        after_value = f"(?:{self.next_argument}{key}|{self.ends.pattern})"
        found = _expect(rf"(?P<name>{NAME})\s*+(?:{first})", text, start)
        name, arguments = found["name"], {}
        while argument := found["key"]:
            read_value = self._literal if self.quote else self._between_tags
            arguments[argument], found = read_value(found, after_value)
        return Call(name, arguments), found

    def _literal(self, key: re.Match[str], after_value: str) -> tuple[Any, re.Match[str]]:
        text, start = key.string, after_space(key.string, key.end())
        if not self.escapes and text.startswith(self.quote, start):  # only what follows shows which quote is the last
            start += len(self.quote)
            found = _find(rf"{re.escape(self.quote)}\s*+{after_value}", text, start)
            return text[start : found.start()], found
        value, end = read_literal(text, start, self.quote if len(self.quote) > 1 else "")
        return value, _expect(after_value, text, end)

    def _between_tags(self, key: re.Match[str], after_value: str) -> tuple[Any, re.Match[str]]:
        found = _find(after_value, key.string, key.end())
        written = key.string[key.end() : found.start()].removeprefix(self.padding[0]).removesuffix(self.padding[1])
        if self.to_string == NEVER:
            return Untyped(written), found
        return written if key["is_string"] else JSON.decode(written), found


@dataclass(frozen=True)
class CallSyntax:
    sign: str  # where it stands the model meant to call a tool, whether or not a well-formed call follows
    opening: str
    form: JsonCall | JsonArguments | KeyValueSyntax
    names_twice: bool = False  # whether a header with the tool's name stands before the opening too
    reasoning_tags: tuple[str, str] = ("<think>", "</think>")
    opens_reasoning: bool = False  # whether the prompt does

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"kind": type(self.form).__name__}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "CallSyntax":
        kind = {each.__name__: each for each in (JsonCall, JsonArguments, KeyValueSyntax)}[fields["kind"]]
        form: dict[str, Any] = {name: Ends(**x) if isinstance(x, dict) else x for name, x in fields["form"].items()}
        return CallSyntax(form=kind(**form), **{name: fields[name] for name in fields.keys() - {"kind", "form"}})

    def without_reasoning(self, written: str, has_stopped: bool) -> str:
        """Returns what follows the reasoning, where a call that the model only considers doesn't count."""
        opening, closing = self.reasoning_tags
        if closing in written:
            return written.partition(closing)[2]
        is_unfinished = written.lstrip().startswith(opening) or (self.opens_reasoning and not has_stopped)
        return "" if is_unfinished else written

    def calls(self, text: str) -> Iterator[Call]:
        """Yields the text's calls, up to and with the first that is malformed."""
        position = 0
        while sign := re.compile(self.sign).search(text, position):
            start = sign.start()
            try:
                found, has_more = _expect(self.opening, text, start), True
                while has_more:
                    start = after_space(text, found.end())
                    call, found = self.form.read(text, start)
                    header = text[max(0, sign.start() - 300) : sign.start()]
                    if self.names_twice and str(call.name) not in header:
                        raise ValueError("two names")
                    yield call
                    has_more = found["next_call"] is not None
            except (ValueError, RecursionError):
                yield Call(self.form.name_at(text, start), None)
                return
            position = found.end()


def _expect(pattern: str, text: str, start: int) -> re.Match[str]:
    if found := re.compile(pattern).match(text, after_space(text, start)):
        return found
    raise ValueError("something else stands here")


def _find(pattern: str, text: str, start: int) -> re.Match[str]:
    if found := re.compile(pattern).search(text, start):
        return found
    raise ValueError("the value never ends")


def _name_before(pattern: str, text: str, start: int) -> str | None:
    found = re.compile(rf"({NAME})\s*+{pattern}").match(text, start)
    return found[1] if found else None


def _object(arguments: Any) -> dict[str, Any]:
    if isinstance(arguments, str):  # as OpenAI's API has them, and so some templates
        arguments = JSON.decode(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are no object")
    return arguments

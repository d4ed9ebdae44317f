"""Finds out how a chat template writes tool calls, by having it write some whose every part is a marker."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from truetune.data.conversation import Conversation, Message
from truetune.data.strict_json import RowError
from truetune.data.tokenize.chat_template import ANSWER, QUESTION, ChatTemplate
from truetune.data.tokenize.thinking import THINK, Tags
from truetune.data.tokenize.turns import Turns
from truetune.evaluation.scoring.call_syntax import (
    NAME,
    NEVER,
    CallSyntax,
    Ends,
    JsonArguments,
    JsonCall,
    KeyValueSyntax,
)
from truetune.evaluation.scoring.literals import JSON

TOOL, NEXT_TOOL, KEY, NEXT_KEY, CALL_ID = "qtoolone", "qtooltwo", "qkeyone", "qkeytwo", "qcallidxq"
VALUE, NEXT_VALUE = 5820417, 6931528
_TAG = r"<[^<>]*>|\[/?[A-Z_]+\]"
# gpt-oss names the tool before the channel, as its template does, or after the channel and before a <|constrain|>.
_HARMONY_HEADER = r"(?:<\|channel\|>\w+)?\s*+(?:<\|constrain\|>)?\s*+(?:json|code)?\s*+<\|message\|>"


def call_syntax(template: ChatTemplate) -> CallSyntax | None:
    """Returns how the template writes calls, or None if it writes none or they can't be told apart."""
    properties = {key: {"type": "string", "description": "a"} for key in (KEY, NEXT_KEY)}
    described = {"description": "a", "parameters": {"type": "object", "properties": properties, "required": []}}
    tools = [{"type": "function", "function": {"name": name} | described} for name in (TOOL, NEXT_TOOL)]
    for listed in (tools, None):  # some templates write calls, but leave the list of tools to the system message
        with suppress(RowError, ValueError):
            return _Probes(Turns(template), listed).syntax()
    return None


@dataclass(frozen=True)
class _Probes:
    turns: Turns
    tools: list[dict[str, Any]] | None

    def syntax(self) -> CallSyntax:
        written, tags = self._written({KEY: VALUE}), Tags.of(self.turns.template) or THINK
        start, form = self._json_call(written) or (written.rindex(TOOL), self._named_form(written))
        header, _, opening = written[:start].rpartition(TOOL)
        # A call opens after the tags that any answer has, such as those of empty reasoning.
        usual = self._answer(ANSWER)
        opening = opening[max((x.end() for x in re.finditer(_TAG, opening) if x[0] in usual), default=0) :].strip()
        opens_reasoning = tags.closing in usual and tags.opening not in usual
        sign, names_twice = _sign(opening, form), bool(header)
        return CallSyntax(sign, _pattern(opening), form, names_twice, (tags.opening, tags.closing), opens_reasoning)

    def _json_call(self, written: str) -> tuple[int, JsonCall] | None:
        """Returns where the call starts and its form, if one JSON object holds both its name and its arguments."""
        if not (one := _object_with(TOOL, written)):
            return None
        start, end, call = one
        name_key = next(key for key in call if call[key] == TOOL)
        arguments_key = next((key for key in call if KEY in str(call[key])), "")
        closings, next_call = [written[end:]], NEVER
        both = self._two_calls({KEY: VALUE})
        if (first := _object_with(TOOL, both)) and (second := _object_with(NEXT_TOOL, both)):
            next_call = _pattern(both[first[1] : second[0]]) + r"(?=\s*+\{)"
            closings.append(both[second[1] :])
        other_keys = tuple(key for key in call if key not in (name_key, arguments_key))
        return start, JsonCall(name_key, arguments_key, other_keys, Ends(next_call, _any_of(closings)))

    def _named_form(self, written: str) -> JsonArguments | KeyValueSyntax:
        if not (arguments := _object_with(VALUE, written)):
            return self._pairs()
        to_arguments = written[written.rindex(TOOL) + len(TOOL) : arguments[0]]
        pattern = _HARMONY_HEADER if "<|channel|>" in to_arguments else _pattern(to_arguments)
        return JsonArguments(pattern, self._ends({KEY: VALUE}, written[arguments[0] : arguments[1]]))

    def _pairs(self) -> KeyValueSyntax:
        markers = TOOL, KEY, str(VALUE), NEXT_KEY, str(NEXT_VALUE)
        numbers, strings = {KEY: VALUE, NEXT_KEY: NEXT_VALUE}, {KEY: str(VALUE), NEXT_KEY: str(NEXT_VALUE)}
        to_arguments, to_value, next_argument, _ = _between(self._written(numbers), markers)
        _, to_string, after_string, _ = _between(self._written(strings), markers)
        quote = after_string.removesuffix(next_argument)
        return KeyValueSyntax(
            to_arguments=_pattern(to_arguments),
            to_value=_pattern(to_value),
            to_string=NEVER if quote or to_string == to_value else _pattern(to_string),
            next_argument=_pattern(next_argument),
            ends=self._ends({KEY: VALUE}, str(VALUE)),
            ends_without_arguments=self._ends({}, TOOL),
            quote=quote,
            escapes=f"{VALUE}\\n" in self._written({KEY: f"{VALUE}\n{NEXT_VALUE}"}),
            padding=(to_string.removeprefix(to_string.rstrip()), after_string.removesuffix(after_string.lstrip())),
        )

    def _ends(self, arguments: dict[str, Any], last_part: str) -> Ends:
        """Returns what follows `last_part` of a call with these arguments."""
        closings, next_call = [self._written(arguments).rpartition(last_part)[2]], NEVER
        if both := self._two_calls(arguments):
            first, _, second = both.rpartition(NEXT_TOOL)
            next_call = _pattern(first.rpartition(last_part)[2]) + rf"(?=\s*+{NAME})"
            closings.append(second.rpartition(last_part)[2])
        return Ends(next_call, _any_of(closings))

    def _two_calls(self, arguments: dict[str, Any]) -> str:
        """Returns a turn that calls both tools, or nothing if the template allows only one call."""
        with suppress(RowError):
            return self._written(arguments, (TOOL, NEXT_TOOL))
        return ""

    def _written(self, arguments: dict[str, Any], names: Sequence[str] = (TOOL,)) -> str:
        calls = [{"id": CALL_ID, "function": {"name": name, "arguments": arguments}} for name in names]
        return self._answer({"role": "assistant", "content": "", "tool_calls": calls})

    def _answer(self, message: Message) -> str:
        """Returns what a model is trained to write for the message, but for its stop token."""
        [turn], _ = self.turns.of(Conversation([QUESTION, message], self.tools))
        stop = next(filter(turn.answer.endswith, self.turns.template.stop_tokens), "")
        return turn.answer.removesuffix(stop)


def _sign(opening: str, form: JsonCall | JsonArguments | KeyValueSyntax) -> str:
    """Returns the pattern that tells a call from prose: its first tag, or without one, all up to its arguments."""
    if tag := re.match(_TAG, opening):
        return re.escape(tag[0])
    if isinstance(form, JsonCall):
        name, arguments = (rf'"{re.escape(key)}"\s*+:' for key in (form.name_key, form.arguments_key))
        keys = rf'{name}\s*+"[^"]{{0,200}}"\s*+,\s*+{arguments}|{arguments}(?=(?s:.){{0,2000}}?{name})'
        return rf'{_pattern(opening)}\{{\s*+(?:"type":\s*+"function",\s*+)?(?:{keys})'
    return rf"{_pattern(opening)}{NAME}\s*+{form.to_arguments}"


def _pattern(text: str) -> str:
    """Returns a pattern for a template's own text, with any white space, any call's id and any call's number."""
    pieces = re.findall(rf"{CALL_ID}|{_TAG}|\d+|[^\W\d]+|\S", text)
    patterns = (r"\d+" if piece.isdigit() else re.escape(piece) for piece in pieces)
    return r"\s*+".join(patterns).replace(CALL_ID, r"[\w.:-]{1,100}")


def _any_of(texts: Sequence[str]) -> str:
    return "|".join(sorted(dict.fromkeys(map(_pattern, texts)), key=len, reverse=True))


def _between(text: str, markers: Sequence[str]) -> list[str]:
    """Returns the text between each marker and the next. It raises ValueError if one is missing."""
    found = re.match("(?s).*" + "(.*?)".join(markers), text)
    if not found:
        raise ValueError("the template leaves out a part of a call")
    return list(found.groups())


def _object_with(value: object, text: str) -> tuple[int, int, dict[str, Any]] | None:
    """Returns the start, the end and the members of the JSON object that has `value` as a member."""
    for brace in re.finditer(r"\{", text):
        with suppress(ValueError):
            members, end = JSON.raw_decode(text, brace.start())
            if value in members.values():
                return brace.start(), end, members
    return None

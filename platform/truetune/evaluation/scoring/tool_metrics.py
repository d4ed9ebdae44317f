"""The metrics of tool calls. They read all that the model wrote after its reasoning, whatever the answer's pattern."""

from collections import Counter
from contextlib import suppress
from typing import Any

from truetune.errors import quote
from truetune.evaluation.scoring.attempt import Attempt
from truetune.evaluation.scoring.call_syntax import Call, Untyped
from truetune.evaluation.scoring.json_values import same_value
from truetune.evaluation.scoring.literals import read_literal


def tool_name(attempt: Attempt) -> float:
    """Returns whether the answer calls the reference's tools, each as often and in any order."""
    made = _well_formed(attempt)
    return made is not None and Counter(x.name for x in made) == Counter(x.name for x in _expected(attempt))


def tool_call(attempt: Attempt) -> float:
    """Returns whether the answer makes the reference's calls, with equal arguments and in any order."""
    made, expected = _well_formed(attempt), _expected(attempt)
    if made is None or len(made) != len(expected):
        return False
    for call in made:
        index = next((n for n, right in enumerate(expected) if _is_same(call, right)), None)
        if index is None:
            return False
        del expected[index]
    return True


def invented_tools(attempt: Attempt) -> float | None:
    """Returns whether the answer calls a tool that the row doesn't list, or None if the row lists none."""
    schemas = _schemas(attempt)
    return any(call.name is not None and call.name not in schemas for call in _made(attempt)) if schemas else None


def invalid_arguments(attempt: Attempt) -> float | None:
    """Returns whether a call is malformed or breaks its tool's schema, or None if the row lists no tools."""
    from truetune.evaluation.scoring.tool_schemas import accepts, accepts_argument

    def is_invalid(call: Call) -> bool:
        if call.arguments is None:
            return True
        schema = schemas.get(str(call.name), {})
        typed = {
            name: next((each for each in _readings(value) if accepts_argument(schema, name, each)), value)
            for name, value in call.arguments.items()
        }
        return not accepts(schema, typed)

    schemas = _schemas(attempt)
    return any(map(is_invalid, _made(attempt))) if schemas else None


def syntax_fault(row: Attempt) -> str | None:
    """Returns why no call can be read in an answer to the row, or None."""
    if row.context is None:
        return (
            f"scores conversations, but the row {quote(row.id)} is none. "
            "Import the rows as messages with tool_calls, or choose another metric."
        )
    if row.call_syntax is None:
        return (
            "reads calls as the chat template writes them, but this template writes none that can be read. "
            "Set model.chat_template, or --chat-template, to chatml, plain or a .jinja file."
        )
    return None


def reference_fault(row: Attempt) -> str | None:
    """Returns why not even the row's own answer, which `row.written` holds, would be right; or None."""
    if (fault := syntax_fault(row)) or tool_call(row):
        return fault
    return (
        f"can't read back the call of the row {quote(row.id)}, which the chat template writes as "
        f"{quote(row.written, 200)}. Take the template's own marks out of its names and values, "
        "or set model.chat_template to chatml or plain."
    )


def tools_fault(row: Attempt) -> str | None:
    """Returns why calls can't be checked against the row's tools, or None."""
    from truetune.evaluation.scoring.tool_schemas import schema_fault

    for name, schema in _schemas(row).items():
        if fault := schema_fault(schema):
            return (
                f"checks a call against its tool's parameters, but in the row {quote(row.id)} "
                f"the schema of {quote(name)} {fault}. Correct the schema."
            )
    return syntax_fault(row)


def _schemas(attempt: Attempt) -> dict[str, Any]:
    return {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in attempt.tools or ()}


def _said(attempt: Attempt) -> str:
    assert attempt.call_syntax
    return attempt.call_syntax.without_reasoning(attempt.written, attempt.has_stopped)


def _made(attempt: Attempt) -> list[Call]:
    assert attempt.call_syntax
    return list(attempt.call_syntax.calls(_said(attempt)))


def _well_formed(attempt: Attempt) -> list[Call] | None:
    """Returns the answer's calls, or None if one is malformed or the answer says nothing at all."""
    made = _made(attempt)
    return made if _said(attempt).strip() and all(call.arguments is not None for call in made) else None


def _expected(attempt: Attempt) -> list[Call]:
    """Returns the reference's calls. Some data sets have them in the message's text, already written out."""
    assert attempt.call_syntax
    if attempt.calls:
        return [Call(call["name"], call["arguments"]) for call in attempt.calls]
    return list(attempt.call_syntax.calls(attempt.reference or ""))


def _is_same(call: Call, right: Call) -> bool:
    given, wanted = call.arguments or {}, right.arguments or {}
    if call.name != right.name or given.keys() != wanted.keys():
        return False
    return all(any(same_value(each, wanted[name]) for each in _readings(given[name])) for name in wanted)


def _readings(value: Any) -> list[Any]:
    """Returns the values that an argument may stand for: an untyped 3 is the number or the string."""
    if isinstance(value, Untyped):
        with suppress(ValueError, RecursionError):
            literal, end = read_literal(value, 0)
            if not value[end:].strip() and not isinstance(literal, str):
                return [literal, str(value)]
    return [value]

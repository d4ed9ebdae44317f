"""Calls a user's tool or environment, inside a scorer's process."""

import inspect
import re
from collections.abc import Callable
from typing import Any

from truetune.errors import InputError, first_line, quote
from truetune.evaluation.scoring.attempt import ScorerError
from truetune.evaluation.scoring.functions import finished
from truetune.job.user_code import UserFunction, describe_error

FIX = "Give the function a docstring, and a type hint on each argument."


def load(function: UserFunction) -> None:
    function.resolve()


def check_env(env: UserFunction) -> None:
    try:
        inspect.signature(env.resolve()).bind([], {})
    except (TypeError, ValueError):
        raise InputError(
            f"{env.file}:{env.name}: can't be called as an environment. Make it a function of (messages, metadata)."
        ) from None


def schema_of(tool: UserFunction) -> dict[str, Any]:
    """Returns a tool's description in OpenAI's form, as TRL makes it. An argument may go without a line in `Args:`."""
    from transformers.utils import get_json_schema

    function = tool.resolve()
    doc = inspect.getdoc(function) or ""
    try:
        if doc and not re.search(r"^\s*Args:", doc, re.MULTILINE):
            function = _with_arguments_listed(function, doc)
        schema = get_json_schema(function)
    except Exception as error:  # transformers has several of its own
        raise InputError(
            f"{tool.file}:{tool.name}: can't be described as a tool ({first_line(error)}). {FIX}"
        ) from None
    return schema | {"function": schema["function"] | {"name": tool.name}}


def _with_arguments_listed(function: Callable[..., Any], doc: str) -> Callable[..., Any]:
    def twin() -> None:
        pass

    twin.__name__, twin.__annotations__ = function.__name__, function.__annotations__
    vars(twin)["__wrapped__"] = function
    summary, returns, rest = doc.partition("\nReturns:")
    listed = "".join(f"\n    {name}: {name.replace('_', ' ')}" for name in inspect.signature(function).parameters)
    twin.__doc__ = f"{summary.rstrip()}\n\nArgs:{listed}\n{returns}{rest}" if listed else doc
    return twin


def call_tool(tool: UserFunction, arguments: dict[str, Any], most: int) -> tuple[str, bool]:
    """Returns what goes back to the model, cut to `most` characters, and whether it is an error."""
    try:
        text, failed = str(finished(tool.resolve()(**arguments))), False
    except BaseException as error:  # also sys.exit()
        text, failed = f"Error: {type(error).__name__}: {first_line(error)}", True
    return cut(text, most), failed


def call_env(
    env: UserFunction, messages: list[dict[str, Any]], metadata: dict[str, Any], most: int, what: str
) -> str | None:
    """Returns the user's next message, or None at the episode's end. An error here is the user's, and ends the run."""
    try:
        reply = finished(env.resolve()(messages, metadata))
    except BaseException as error:
        raise ScorerError(f"{what} raised {describe_error(error, env.file)}. Correct it.") from None
    if not (reply is None or isinstance(reply, str)):
        raise ScorerError(f"{what} returned {quote(repr(reply))}. Make it return a string, or None to end the episode.")
    return reply and cut(reply, most)


def cut(text: str, most: int) -> str:
    text = text.encode(errors="replace").decode()  # a lone surrogate can't be tokenised
    return text if len(text) <= most else f"{text[:most]} [{len(text) - most} more characters]"

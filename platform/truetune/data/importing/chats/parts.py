"""Reads the parts of a message: text, reasoning, tool calls and their results, as each service writes them."""

from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple

from truetune.data.importing.chats.marks import is_mark
from truetune.data.importing.chats.tools import call_of
from truetune.data.importing.fields import as_json, decoded, without_nulls
from truetune.data.importing.source_row import Struct
from truetune.data.strict_json import RowError, kind
from truetune.errors import quote

Kind = Literal["text", "reasoning", "call", "result", "image"]
Keys = dict[str, Any]
# In a message's text, an image is its number between two of these noncharacters; with none, it is a column's next.
MARK = "\ufdd0"
_BESIDE_A_PART = ("thought", "thoughtsignature", "signature", "cachecontrol", "cachepoint")


class MessagePart(NamedTuple):
    kind: Kind
    value: Any  # text; an image's source, if it has one; a tool call; or the keys of a tool's message
    extra: Keys  # the keys that were not read, such as marks


def parts_of(content: Any, ignored: Collection[str]) -> list[MessagePart]:
    """Returns the parts of a message's content, which is a list of them or just one."""
    parts = (_part(item, ignored) for item in (content if isinstance(content, list) else [content]))
    return [part for part in parts if part]


def is_part(value: Any) -> bool:
    names = [value["type"]] if isinstance(value, dict) and value.get("type") else value
    return isinstance(value, dict) and any(_plain(name) in _KINDS for name in names)


def is_data(content: Any, ignored: Collection[str]) -> bool:
    """Returns whether a content is JSON of its own, such as ["red", "green"] or {"text": "hi", "mood": "glad"}."""
    if isinstance(content, dict):
        return not is_part(content) or len(_own_keys(content, ignored)) > 1
    return (bool(content) and all(isinstance(item, str) for item in content)) or any(
        is_part(item) and len(_own_keys(item, ignored)) > 1 for item in content
    )


def is_result_in_parts(content: Any) -> bool:
    """Returns whether a tool's content is a list of parts. A result may be any JSON, such as documents with a text."""
    parts = [item for item in content if is_part(item)] if isinstance(content, list) else []
    names = [list(map(_plain, _own_keys(part, ()))) for part in parts]
    if any(len(each) > 1 for each in names):
        return False
    return bool(parts) and (len(content) == 1 or any(each != ["text"] for each in names))


def _own_keys(part: Keys, ignored: Collection[str]) -> list[str]:
    """Returns the keys that could name the kind of a part with no type. A real part has one."""
    filled = [str(key).casefold() for key, value in part.items() if value is not None and not part.get("type")]
    return [key for key in filled if not (key in ignored or is_mark(key) or _plain(key) in _BESIDE_A_PART)]


def _part(given: Any, ignored: Collection[str]) -> MessagePart | None:
    if isinstance(given, str):
        return MessagePart("text", given, {})
    if not isinstance(given, dict):
        raise RowError(f"a message has a part that is {kind(given)}. Make it text, or an object with a type.")
    keys = {str(key).casefold(): value for key, value in given.items() if value is not None}
    # A part names its type, or else has one key that does, as Gemini's and Bedrock's have.
    name = keys.pop("type", None) or next((key for key in keys if _plain(key) in _KINDS), next(iter(keys), "text"))
    if str(name).casefold() in ignored or _plain(name) == "cachepoint":
        return None
    if _plain(name) not in _KINDS:
        raise RowError(
            f"a message has a part of the kind {quote(name)}, but only text, images, reasoning, tool calls and their "
            f"results can be trained on. To train without such parts, pass --ignore {quote(name)}."
        )
    keys = {key: value for key, value in keys.items() if key not in ignored}
    if _plain(name) == "json":  # its keys are the user's own
        value = keys.pop("json", None)
        if value is None:
            value, keys = {key: item for key, item in given.items() if key != "type"}, {}
        return MessagePart("text", as_json("json", without_nulls(value) if isinstance(value, Struct) else value), keys)
    if isinstance(inner := keys.get(str(name).casefold()), dict):
        del keys[str(name).casefold()]
        keys |= {key.casefold(): value for key, value in inner.items() if value is not None}
    return MessagePart(*ADAPTERS[_plain(name)](keys, ignored), keys)


def _plain(name: Any) -> str:
    return str(name).casefold().replace("_", "")


def _take(keys: Keys, *names: str) -> Any:
    return next((keys.pop(name) for name in names if name in keys), None)


def _joined(content: Any, ignored: Collection[str]) -> str:
    parts = parts_of(content, ignored)
    for part in parts:
        if part.kind != "text" or part.extra.keys() - {"signature", "cache_control"}:
            raise RowError("reasoning or a tool's result has a part that isn't plain text. Make it one string.")
    return "".join(part.value for part in parts)


def _text(keys: Keys, ignored: Collection[str]) -> tuple[Kind, str]:
    if not isinstance(text := _take(keys, "text", "value", "content"), str):
        raise RowError(f"the text of a message's part is {kind(text)}. Make it a string.")
    return "reasoning" if keys.pop("thought", False) else "text", text


def _reasoning(keys: Keys, ignored: Collection[str]) -> tuple[Kind, str]:
    text = _take(keys, "thinking", "reasoningtext", "reasoning", "text", "value", "content", "summary")
    if text is None:
        raise RowError("a message has reasoning with no text, such as redacted reasoning. Delete the part.")
    return "reasoning", _joined(text, ignored)


def _image(keys: Keys, ignored: Collection[str]) -> tuple[Kind, Any]:
    media = str(_take(keys, "mime_type", "mimetype", "media_type") or "image/")
    if not media.startswith("image/"):
        raise RowError(f"a message has a part of the type {quote(media)}, which isn't an image. Delete the part.")
    sources = [
        keys.pop(name, None) for name in ("bytes", "data", "source", "url", "image_url", "image", "path", "value")
    ]
    for name in ("detail", "sha256", "index", "format", "type"):
        keys.pop(name, None)
    if keys.get("text") == "":
        del keys["text"]
    return "image", next(filter(None, sources), None)


def _call(keys: Keys, ignored: Collection[str]) -> tuple[Kind, Any]:
    if (written := _take(keys, "value", "content")) is not None:
        return "call", call_of(decoded("tool call", written))
    names = [key for key in keys if key in ("name", "function", "input", "args", "arguments", "parameters")]
    identifier = _take(keys, "call_id", "tooluseid", "id")
    return "call", call_of(({"id": identifier} if identifier else {}) | {key: keys.pop(key) for key in names})


def _result(keys: Keys, ignored: Collection[str]) -> tuple[Kind, Keys]:
    content = _take(keys, "content", "response", "output", "result", "value")
    text = as_json("response", content) if isinstance(content, dict) else _joined(content or "", ignored)
    identifier = _take(keys, "tool_use_id", "tooluseid", "tool_call_id", "call_id", "id")
    named = {"name": _take(keys, "name"), "tool_call_id": identifier}
    return "result", {"content": text} | {key: value for key, value in named.items() if value}


# By a part's type, in lower case and without underscores. An adapter removes the keys that it reads.
ADAPTERS: dict[str, Callable[[Keys, Collection[str]], tuple[Kind, Any]]] = {
    **dict.fromkeys(["text", "inputtext", "outputtext", "summarytext", "reasoningtext"], _text),
    **dict.fromkeys(["thinking", "reasoning", "reasoningcontent"], _reasoning),
    **dict.fromkeys(["image", "imageurl", "inputimage", "inlinedata"], _image),
    **dict.fromkeys(["tooluse", "toolcall", "functioncall"], _call),
    **dict.fromkeys(
        ["toolresult", "toolresponse", "toolcallresponse", "functionresponse", "functioncalloutput"], _result
    ),
}
_KINDS = (*ADAPTERS, "json")

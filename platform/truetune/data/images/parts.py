"""The image parts of a manifest's messages, such as {"type": "image", "path": "images/a.png", "sha256": "..."}.

A parsed message keeps its text in `content`, as any other does. Its `images` have each image's `sha256`, and in `at`
the number of characters that come before it. Paths stay in the row's own fields, so no hash depends on them.
"""

import copy
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from truetune.data.strict_json import RowError, kind
from truetune.errors import InputError, quote
from truetune.storage.location import Location, locate

Part = dict[str, Any]
MAX_IMAGES = 64  # in one row
HOLDERS = ("messages", "prompt", "chosen", "rejected", "answer")  # the fields of a row that may hold messages
IMPORT_IT = "`truetune data import` writes such parts from other forms."


def parse_parts(parts: list[Any], role: str, where: str) -> dict[str, Any]:
    """Validates a content that is an array. Returns the message's `content`, and its `images` if it has any."""
    text, images = "", []
    for part in parts:
        if isinstance(part, dict) and part.keys() == {"type", "text"} and part["type"] == "text":
            if not isinstance(part["text"], str):
                raise RowError(f"a text part of {where} holds {kind(part['text'])}. Make it a string.")
            text += part["text"]
        elif isinstance(part, dict) and part.keys() == {"type", "path", "sha256"} and part["type"] == "image":
            _check_image(part, role, where)
            images.append({"sha256": part["sha256"], "at": len(text)})
        else:
            raise RowError(
                f"the content of {where} has the part {quote(part)}. Make it a string, or give each part the type "
                f'"text" and a "text", or the type "image", a "path" and a "sha256". {IMPORT_IT}'
            )
    return {"content": text} | ({"images": images} if images else {})


def _check_image(part: Part, role: str, where: str) -> None:
    if role != "user":
        raise RowError(f"{where} has an image, which only a user's message can have. Move it there.")
    if not (isinstance(part["sha256"], str) and re.fullmatch("[0-9a-f]{64}", part["sha256"])):
        raise RowError(f"the sha256 of an image in {where} isn't 64 hex digits in lower case. {IMPORT_IT}")
    path = part["path"]
    if not (isinstance(path, str) and path.strip() and path.isprintable()):
        raise RowError(f"the path of an image in {where} is {quote(path)}. Make it a file's path or its URI.")
    if path.lower().startswith(("http:", "https:", "data:")):
        raise RowError(f"the path of an image in {where} is a web address or a data URL, and no file. {IMPORT_IT}")
    try:
        locate(path)
    except InputError as error:
        raise RowError(str(error)) from None


def as_parts(message: Mapping[str, Any], image_part: Callable[[str], Part]) -> list[Part]:
    """Returns a parsed message's text and images in order. `image_part` makes an image's part from its hash."""
    parts, text, done = [], message["content"], 0
    for image in [*message.get("images", ()), None]:
        end = image["at"] if image else len(text)
        if text[done:end]:
            parts.append({"type": "text", "text": text[done:end]})
        if image:
            parts.append(image_part(image["sha256"]))
        done = end
    return parts


def as_written(message: Mapping[str, Any], paths: Mapping[str, str]) -> dict[str, Any]:
    """Returns a parsed message as a manifest has it. `paths` has each image's path by its hash."""
    written = {key: value for key, value in message.items() if key != "images"}
    if "images" in message:
        written["content"] = as_parts(message, lambda sha256: image_part(paths[sha256], sha256))
    return written


def image_part(path: str, sha256: str) -> Part:
    return {"type": "image", "path": path, "sha256": sha256}


def image_parts(fields: Mapping[str, Any]) -> Iterator[Part]:
    """Yields the image parts in a valid row's fields. They are the fields' own objects, and not copies."""
    for messages in (fields[name] for name in HOLDERS if isinstance(fields.get(name), list)):
        for content in (message.get("content") for message in messages):
            if isinstance(content, list):
                yield from (part for part in content if part["type"] == "image")


def resolved(path: str, folder: Location | None) -> str:
    """Returns an image's absolute path or its URI. A relative path starts at `folder`, or else at this directory."""
    if "://" in path or Path(path).is_absolute():
        return path
    if folder is None or folder.is_local:
        return os.path.normpath(Path(str(folder or "")).absolute() / path)
    location = folder
    for name in Path(os.path.normpath(path)).parts:  # an object store doesn't know what ".." means
        location = location.parent if name == ".." else location / name
    return str(location)


def moved(fields: Mapping[str, Any], old: Location | None, new: Location) -> dict[str, Any]:
    """Returns the fields of a row from a manifest in the folder `old`, as one in the folder `new` must have them."""
    if not any(image_parts(fields)):
        return dict(fields)
    fields = copy.deepcopy(dict(fields))
    for part in image_parts(fields):
        part["path"] = _as_seen_from(resolved(part["path"], old), new)
    return fields


def _as_seen_from(path: str, folder: Location) -> str:
    """Returns how a manifest in `folder` names a resolved path. It is relative where it can be, so both can move."""
    if "://" not in path and folder.is_local:
        return os.path.relpath(path, str(folder.resolve()))
    return path.removeprefix(f"{folder}/")

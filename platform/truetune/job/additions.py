"""Adds a manifest to a job file's text, and keeps every pin and comment that is there."""

import json
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

from ruamel.yaml.nodes import MappingNode, SequenceNode

from truetune.errors import InputError
from truetune.job.document import Document, parse
from truetune.job.schema import ManifestPin, Split


def with_manifest(text: str, path: Path, split: Split, pin: ManifestPin) -> str:
    """Returns the text with `pin` at the end of data.train or data.val, which becomes a list if it has to."""
    entry = f'{{path: {json.dumps(pin.path, ensure_ascii=False)}, sha256: "{pin.sha256}"}}'
    document, added = parse(text, str(path)), {"path": pin.path, "sha256": pin.sha256}
    if (old := document.values["data"].get(split)) is None:
        return _checked(text, path, split, added, lambda: _with_key(text, document, split, entry), f"Set it to {entry}")
    listed = [*old, added] if isinstance(old, list) else [old, added]
    return _checked(text, path, split, listed, lambda: _appended(text, document, split, entry), f"Add {entry} to it")


def with_max_seq_len(text: str, path: Path, length: int) -> str:
    key, value, document = "max_seq_len", str(length), parse(text, str(path))
    return _checked(text, path, key, value, lambda: _with_key(text, document, key, value), f"Set it to {value}")


def _checked(text: str, path: Path, key: str, value: Any, edit: Callable[[], str], fix: str) -> str:
    """Returns the edited text, if it differs from `text` only in that a key of data has `value`."""
    expected = deepcopy(parse(text, str(path)).values)
    expected["data"][key] = value
    try:
        if parse(edited := edit(), str(path)).values == expected:
            return edited
    except (InputError, LookupError):
        pass
    raise InputError(
        f"{path}: data.{key} can't be edited without changing other keys. Import without --add-to. {fix} by hand."
    )


def _with_key(text: str, document: Document, key: str, value: str) -> str:
    """Replaces a scalar of the data section, or adds the key after data.train."""
    if ("data", key) in document.nodes:
        name, old = document.nodes["data", key]
        end = old.end_mark.index if old.value or old.style else text.index(":", name.end_mark.index) + 1
        return f"{text[: name.start_mark.index]}{key}: {value}{text[end:]}"
    name, train = document.nodes["data", "train"]
    if document.nodes["data",][1].flow_style:
        return f"{text[: _end(train)]}, {key}: {value}{text[_end(train) :]}"
    return _with_line(text, _end(train), " " * name.start_mark.column + f"{key}: {value}")


def _appended(text: str, document: Document, split: Split, entry: str) -> str:
    node = document.nodes["data", split][1]
    start, end, margin = node.start_mark.index, _end(node), " " * node.start_mark.column
    if isinstance(node, SequenceNode) and node.flow_style:
        end = _end(node.value[-1])
        return f"{text[:end]}, {entry}{text[end:]}"
    if isinstance(node, SequenceNode):
        return _with_line(text, end, f"{margin}- {entry}")
    if isinstance(node, MappingNode) and not node.flow_style:
        item = "- " + text[start:end].replace("\n", "\n  ")
        return _with_line(text[:start] + item + text[end:], start + len(item), f"{margin}- {entry}")
    old = text[start:end] if isinstance(node, MappingNode) or node.style else json.dumps(node.value, ensure_ascii=False)
    return f"{text[:start]}[{old}, {entry}]{text[end:]}"


def _end(node: Any) -> int:
    """Returns where a node's last value ends. A block's own end lies beyond the comments that follow it."""
    if isinstance(node.value, str) or node.flow_style:
        return node.end_mark.index
    return _end(node.value[-1][1] if isinstance(node, MappingNode) else node.value[-1])


def _with_line(text: str, after: int, line: str) -> str:
    """Inserts a line below the one that holds the position `after`."""
    at = after + len(text[after:].partition("\n")[0].removesuffix("\r"))
    return text[:at] + ("\r\n" if "\r\n" in text else "\n") + line + text[at:]

"""Parses YAML into plain values, and remembers where each key is in the text.

Every scalar but null stays the text that was typed. The schema knows each key's type, so it does
the converting: a name of 007 or a pin made of digits is never taken for a number.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from truetune.errors import InputError, first_line, quote, refusing

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 10_000
MERGE = "tag:yaml.org,2002:merge"  # of `<<`, which takes in the keys of other sections
UNDEFINED_ALIAS = "found undefined alias"  # how ruamel.yaml's message starts; the alias's name follows

Key = tuple[str, ...]


@dataclass(frozen=True)
class Document:
    values: Any
    nodes: dict[Key, tuple[Any, Any]]  # each key's own node and its value's

    def line(self, key: Key) -> int | None:
        """Returns the key's line number or, if the key is absent, that of the nearest section around it."""
        while key and key not in self.nodes:
            key = key[:-1]
        return self.nodes[key][0].start_mark.line + 1 if key else None


def read_text(path: Path) -> str:
    with refusing(f"{path}: can't read the job file", "Check the path.", OSError), path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: over {MAX_BYTES // 1024} KiB, the limit for a job file. Check the path.")
    try:
        return content.decode()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path} line {line}: the bytes aren't UTF-8. Save the file as UTF-8.") from None


def parse(text: str, source: str, may_hold_secrets: bool = False) -> Document:
    """Returns the YAML's values and their places. `source` is what errors call the text.

    YAML takes a password that starts with a star for an alias. If the text `may_hold_secrets`, errors name no alias.
    """
    nodes: dict[Key, tuple[Any, Any]] = {}
    count = 0
    too_large = InputError(
        f"{source}: nested over {MAX_DEPTH} deep or over {MAX_VALUES:,} values. Write it out as plain keys."
    )

    def convert(node: Node, key: Key) -> Any:
        nonlocal count
        count += 1
        if count > MAX_VALUES or len(key) > MAX_DEPTH:
            raise too_large
        if isinstance(node, SequenceNode):
            nodes.update({(*key, str(index)): (item, item) for index, item in enumerate(node.value)})
            return [convert(item, (*key, str(index))) for index, item in enumerate(node.value)]
        if not isinstance(node, MappingNode):
            return None if str(node.tag).endswith(":null") else node.value
        values, merged = {}, dict[str, Any]()
        for name_node, value_node in (pair for pair in node.value if pair[0].tag == MERGE):
            for part in reversed(value_node.value if isinstance(value_node, SequenceNode) else [value_node]):
                if not isinstance(part, MappingNode):
                    line = name_node.start_mark.line + 1
                    raise InputError(f"{source} line {line}: `<<` takes a section's anchor, as in `<<: *base`.")
                merged |= convert(part, key)
        for name_node, value_node in (pair for pair in node.value if pair[0].tag != MERGE):
            name = name_node.value if isinstance(name_node.value, str) else "?"
            if name in values:
                raise InputError(
                    f"{source} line {name_node.start_mark.line + 1}: the key {quote(name)} is already on "
                    f"line {nodes[*key, name][0].start_mark.line + 1}. Keep one of them."
                )
            nodes[*key, name] = name_node, value_node
            values[name] = convert(value_node, (*key, name))
        return merged | values

    try:
        root = YAML(typ="safe", pure=True).compose(text)
        return Document(None if root is None else convert(root, ()), nodes)
    except RecursionError:
        raise too_large from None
    except MarkedYAMLError as error:
        problem = error.problem
        if may_hold_secrets and problem.startswith(UNDEFINED_ALIAS):
            problem = UNDEFINED_ALIAS
        raise InputError(
            f"{source} line {error.problem_mark.line + 1}: not valid YAML ({problem}). "
            "Indent with spaces, and put quotes around a value that holds a colon or a bracket."
        ) from None
    except YAMLError as error:
        raise InputError(f"{source}: not valid YAML ({first_line(error)}). Save it as UTF-8 text.") from None

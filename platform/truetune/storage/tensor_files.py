"""The safetensors format: a file's header, the bytes of its tensors, a model's index, and the cutting into files.

A file is 8 bytes that give its header's length, the header as JSON, and then the tensors' bytes. The safetensors
library needs a whole file on a disk and maps all of it into memory. Knowing where each tensor lies, we can read or
write a few rows at a time, also in an object store.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from safetensors import SafetensorError, safe_open

from truetune.errors import InputError, quote, refusing
from truetune.storage.json_objects import read_object
from truetune.storage.location import AnyPath

T = TypeVar("T")
File = TypeVar("File", bound=AnyPath)
Shape = tuple[int, ...]

SINGLE = "model.safetensors"  # the weights of a model that has one file
TOKEN_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out)\.(weight|bias)")  # the tensors that give the next token
INDEX = "model.safetensors.index.json"  # names each tensor's file, in a model that has several
LENGTH_BYTES = 8


class Truncated(ValueError):
    """A file is shorter than its header says."""


@dataclass(frozen=True)
class Entry(Generic[File]):
    """What a header says of one tensor."""

    file: File
    name: str
    dtype: str  # safetensors' name for it, such as BF16
    shape: Shape
    start: int  # the offset of its first byte in the file
    size: int  # in bytes


@dataclass(frozen=True)
class Header(Generic[File]):
    entries: dict[str, Entry[File]]  # by name
    metadata: dict[str, str]


@dataclass(frozen=True)
class OutputTensor:
    """A tensor that is yet to be written."""

    name: str
    dtype: str  # safetensors' name for it
    shape: Shape
    size: int  # in bytes


def read_header(file: File) -> Header[File]:
    """Returns a file's header without checking it. For a file that a user gave, call `checked_entries`."""
    with file.open("rb", buffering=2**16) as opened:
        length = int.from_bytes(opened.read(LENGTH_BYTES), "little")
        fields = json.loads(opened.read(length))
    metadata = fields.pop("__metadata__", {})
    data_start = LENGTH_BYTES + length
    entries = {}
    for name, field in fields.items():
        start, end = field["data_offsets"]
        entries[name] = Entry(file, name, field["dtype"], tuple(field["shape"]), data_start + start, end - start)
    return Header(entries, metadata)


def checked_entries(file: Path) -> dict[str, Entry[Path]]:
    """Returns a local file's tensors by name. Raises InputError if the file is missing or damaged."""
    refusal = refusing(f"{file}: can't be read as safetensors", "Fetch or save it again.", OSError, SafetensorError)
    with refusal, safe_open(file, "numpy"):  # the library checks the header against the file
        return read_header(file).entries


def model_entries(folder: Path) -> dict[str, Entry[Path]]:
    """Returns a model's tensors by name, from the files that transformers would load."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return checked_entries(folder / SINGLE)
    files = read_object(folder / INDEX).get("weight_map")
    if not (isinstance(files, dict) and all(isinstance(file, str) and "/" not in file for file in files.values())):
        raise InputError(f"{folder / INDEX}: its weight_map doesn't name files beside it. Save the model again.")
    entries: dict[str, Entry[Path]] = {}
    for file in sorted(set(files.values())):
        entries |= checked_entries(folder / file)
    if missing := files.keys() - entries.keys():
        name = min(missing)
        raise InputError(f"{folder / files[name]}: lacks {quote(name, 200)}, which the index lists. Fetch it again.")
    return entries


def read_range(file: AnyPath, opened: Any, start: int, buffer: memoryview) -> None:
    """Fills `buffer` with a file's bytes from the offset `start` on. `opened` is that file, open for reading."""
    opened.seek(start)
    while buffer:  # one read may give less than was asked for
        count = opened.readinto(buffer)
        if not count:
            raise Truncated(f"{file}: the file ends before its tensors do.")
        buffer = buffer[count:]


def cut_into_parts(tensors: Iterable[T], size_of: Callable[[T], int], most_bytes: int) -> list[list[T]]:
    """Returns the tensors in their order, in parts of at most `most_bytes`. A larger tensor has a part to itself."""
    parts: list[list[T]] = [[]]
    size = 0
    for tensor in tensors:
        if parts[-1] and size + size_of(tensor) > most_bytes:
            parts.append([])
            size = 0
        parts[-1].append(tensor)
        size += size_of(tensor)
    return parts


def encode_header(tensors: Sequence[OutputTensor]) -> bytes:
    """Returns the bytes that open a file, after which these tensors' bytes follow in this order."""
    fields: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for tensor in tensors:
        end = start + tensor.size
        fields[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # so that the first tensor is aligned
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def encode_index(files: Mapping[str, Sequence[OutputTensor]]) -> str:
    """Returns the text of INDEX for a model with these tensors in each file."""
    weight_map = {tensor.name: file for file, tensors in files.items() for tensor in tensors}
    total_size = sum(tensor.size for tensors in files.values() for tensor in tensors)
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    return json.dumps(index, indent=2, sort_keys=True) + "\n"

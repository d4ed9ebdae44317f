"""Writes pins (manifest hashes and model revisions) into a job file, leaving all its other bytes as they are."""

import errno
import json
from pathlib import Path

from truetune.errors import InputError, ManifestError, refusing
from truetune.job.base_model import find_model
from truetune.job.document import Key, parse, read_text
from truetune.job.file import load_job
from truetune.job.hashes import hash_file
from truetune.job.schema import flatten
from truetune.job.submission import why_not_uploaded
from truetune.storage.local import LocalPath
from truetune.storage.location import Location, locate


def pin_job(path: Path) -> dict[str, tuple[str | None, str]]:
    """Pins every manifest and hub model. Returns each pin's key with its old and new value."""
    job = load_job(path)
    pins: dict[Key, str] = {}
    for name, pin in job.data.pins.items():
        pins[*name.split("."), "sha256"] = hash_manifest(name, pin.path)
    for section, source in job.sources.items():
        if revision := find_model(source, section).revision:
            pins[*section.split("."), "revision"] = revision

    old = flatten(job.model_dump())
    original = text = read_text(path)
    for key, value in reversed(pins.items()):  # a section that has `<<` gets its own pin before its anchor does
        if old[".".join(key)] != value:
            text = with_pin(text, key, value, path)
    if text != original:
        with refusing(f"{path}: can't be written", "Pin a copy of it.", OSError):
            LocalPath(path).resolve().write_atomically(text.encode())
    return {".".join(key): (old[".".join(key)], value) for key, value in pins.items()}


def hash_manifest(key: str, path: str) -> str:
    """Returns the pin of the manifest that the job's `key`, such as data.train, names."""
    try:
        return hash_file(manifest_at(path))
    except OSError as error:
        raise unreadable(f"{key}.path", path, error) from None


def manifest_at(path: str) -> Location:
    """Returns a manifest's location. Raises an OSError for a named pipe or a device, which may never open or end."""
    location = locate(path)
    if location.is_local and location.exists() and not (location.is_file() or location.is_dir()):
        raise OSError(errno.ESPIPE, "it is a pipe or a device, and a manifest is read more than once; save it first")
    return location


def unreadable(key: str, path: str, error: OSError) -> ManifestError:
    if cause := why_not_uploaded(locate(path)):
        return ManifestError(f"{path}: the manifest ({key}) {cause}")
    hint = "" if "://" in path else "; a relative path starts at the current directory"
    return ManifestError(f"{path}: can't read the manifest ({error.strerror}). Check {key}{hint}.")


def with_pin(text: str, key: Key, value: str, path: Path) -> str:
    """Returns the YAML text with `key` set to `value`. Raises if the edit would change any other key."""
    before = parse(text, str(path))
    section = before.nodes[key[:-1]][1]
    entry = f'{key[-1]}: "{value}"'
    expected = flatten(before.values) | {".".join(key): value}
    if key in before.nodes and before.nodes[key] in section.value:
        name, old = before.nodes[key]
        start = name.start_mark.index
        end = old.end_mark.index if old.value or old.style else text.index(":", name.end_mark.index) + 1
    elif isinstance(section.value, str):  # a manifest given as a bare path
        start, end = section.start_mark.index, section.end_mark.index
        entry = f"{{path: {json.dumps(section.value, ensure_ascii=False)}, {entry}}}"
        expected[".".join((*key[:-1], "path"))] = expected.pop(".".join(key[:-1]))
    else:
        name, last = before.nodes[*key[:-1], "path" if key[0] == "data" else "name"]
        start = end = last.end_mark.index
        if section.flow_style:
            entry = f", {entry}"
        else:
            start = end = start + len(text[start:].partition("\n")[0].removesuffix("\r"))
            entry = ("\r\n" if "\r\n" in text else "\n") + " " * name.start_mark.column + entry
    edited = text[:start] + entry + text[end:]
    try:
        intact = flatten(parse(edited, str(path)).values) == expected
    except InputError:
        intact = False
    if not intact:
        raise InputError(
            f"{path} line {before.line(key)}: can't be edited without changing other keys. "
            f"Set {'.'.join(key)} to {value} by hand."
        )
    return edited

"""Finds the entries of Truetune's caches. Each can be deleted, since a job that lacks it makes it again."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from truetune.storage import usage
from truetune.storage.location import Location, files_in, locate

KINDS = ("tokens", "teacher", "images", "kernels", "checks", "models", "origins")
# This machine's own, by their places in its folder for Truetune.
OWN = {
    "tokens": "tokens/tables/v*",
    "kernels": "kernels/compiled/*.so",
    "checks": "parity/passed",
    "models": "models-v*/*",
    "origins": "origins/v*",
}
# A folder that a user names may hold anything, so an entry there is known by its name and by those of all its files.
ENTRY = re.compile(r"v\d+-[0-9a-f]{32}")
FILES = {"tokens": re.compile(r"(train|val)-(first-)?[0-9a-f]{64}\.arrow"), "teacher": re.compile(r"part-\d+\.bin")}
FILES["images"] = re.compile(r"[0-9a-f]{64}\.bin")


@dataclass(frozen=True)
class CacheEntry:
    kind: str
    path: Location
    files: int
    size: int  # in bytes
    used: float  # the last time that it was read or written
    is_in_use: bool


def own_entries() -> Iterator[CacheEntry]:
    """Yields this machine's token tables, compiled kernels, passed checks, copies of models and origins of rows."""
    from huggingface_hub import cached_assets_path

    root = locate(cached_assets_path("truetune", "tokens", "tables").parents[1])
    for kind, pattern in OWN.items():
        yield from filter(None, (_entry(kind, path) for path in root.glob(pattern)))


def entries_in(folder: Location) -> Iterator[CacheEntry]:
    """Yields the token tables, the teacher's logits and the image features in a folder that a job uses."""
    for path in (each for each in folder.glob("v*") if ENTRY.fullmatch(each.name)):
        names = files_in(path)
        content = [name for name in names if not (name.endswith(".partial") or usage.is_marker(name))]
        kinds = [kind for kind, pattern in FILES.items() if all(map(pattern.fullmatch, content))]
        if kinds and (content or usage.USED in names):
            yield from filter(None, [_entry(kinds[0], path)])


def _entry(kind: str, path: Location) -> CacheEntry | None:
    stats = {}
    for name, file in ({path.name: path} if path.is_file() else files_in(path)).items():
        with suppress(FileNotFoundError):  # a running command has renamed its draft
            stats[name] = file.stat()
    if not stats:
        return None
    sizes = [stat.st_size for name, stat in stats.items() if not usage.is_marker(name)]
    used = max(stat.st_mtime for stat in stats.values())
    return CacheEntry(kind, path, len(sizes), sum(sizes), used, usage.is_in_use(path))

"""This machine's copy of a model folder that is at a URI."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from filelock import FileLock

from truetune.storage import usage
from truetune.storage.local import LocalPath
from truetune.storage.location import Location

FORMAT_VERSION = 1


def local_folder(source: Location, patterns: Iterable[str]) -> Path:
    """Returns a local `source` itself, or a cache folder whose name follows its files' sizes and times."""
    if source.is_local:
        return Path(str(source.resolve()))
    listing = [(path.name, *path.stat()) for path in _matching(source, patterns)]
    return cache_folder((str(source), listing))


def cache_folder(made_from: object) -> Path:
    """Returns this machine's folder for a model that is copied or converted from something, marked as in use."""
    from huggingface_hub import cached_assets_path

    name = hashlib.sha256(repr(made_from).encode()).hexdigest()[:32]
    folder = cached_assets_path("truetune", f"models-v{FORMAT_VERSION}", name)
    usage.use(LocalPath(folder))
    return folder


def fetch_missing(source: Location, patterns: Iterable[str], folder: Path) -> None:
    """Downloads the matching files that `folder` lacks. One process on a machine fetches, and the rest wait."""
    if source.is_local:
        return
    with FileLock(folder / ".lock"):
        for path in _matching(source, patterns):
            if not (folder / path.name).exists():
                with LocalPath(folder / path.name).new_file(shared=False) as draft:
                    path.download(draft)


def _matching(source: Location, patterns: Iterable[str]) -> list[Any]:
    return sorted(path for path in source.glob("*") if path.is_file() and any(map(Path(path.name).match, patterns)))

"""This machine's copy of a model folder that is at a URI."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock

from truetune.storage import atomic
from truetune.storage.location import Location, files_in
from truetune.storage.remote import RemotePath

FORMAT_VERSION = 1


def cached_folder(source: RemotePath, patterns: Iterable[str]) -> Path:
    """Named for the files' sizes and times, so that a model that is replaced is fetched anew."""
    from huggingface_hub import cached_assets_path

    listing = [(name, *path.stat()) for name, path in _matching(source, patterns)]
    name = hashlib.sha256(repr((str(source), listing)).encode()).hexdigest()[:32]
    return cached_assets_path("truetune", f"models-v{FORMAT_VERSION}", name)


def fetch_missing(source: RemotePath, patterns: Iterable[str], folder: Path) -> None:
    """Of the processes on a machine, one fetches and the rest wait."""
    with FileLock(folder / ".lock"):
        for name, path in _matching(source, patterns):
            if isinstance(path, RemotePath) and not (folder / name).exists():
                with atomic.new_file(folder / name) as partial:
                    path.download(partial)


def _matching(source: RemotePath, patterns: Iterable[str]) -> list[tuple[str, Location]]:
    return sorted(file for file in files_in(source, "*").items() if any(map(Path(file[0]).match, patterns)))

"""The SHA-256 of files, and what no longer matches it."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_files(folder: Path, patterns: Iterable[str] = ("**/*",)) -> dict[str, str]:
    """By their names within `folder`, in order."""
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): hash_file(path) for path in paths}


def mismatches(folder: Path, recorded: Mapping[str, str]) -> list[str]:
    """A phrase for each recorded file that is gone or holds other bytes."""
    found = []
    for name, sha256 in recorded.items():
        try:
            if hash_file(folder / name) != sha256:
                found.append(f"{name} has changed")
        except OSError as error:
            found.append(f"{name} can't be read ({error.strerror})")
    return found

"""Finds the files that an import's arguments name: files, globs, folders, standard input or a data set on the hub."""

import glob
import json
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from tempfile import NamedTemporaryFile

from truetune.data.importing.hub_data import hub_files, names_a_data_set
from truetune.data.importing.named_splits import of_one_split
from truetune.data.importing.readers.formats import SUFFIXES, suffix_of
from truetune.data.importing.shards import choose_shards, in_order, refuse_missing_shards
from truetune.data.importing.source_row import Notes, ReadOptions, SourceFile
from truetune.errors import InputError, refusing
from truetune.storage.local import LocalPath
from truetune.storage.location import Location, files_in, locate

_MAGIC = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class Sources:
    names: Sequence[str]
    revision: str | None = None  # of a data set on the hub
    subset: str | None = None


@contextmanager
def source_files(sources: Sources, reading: ReadOptions, notes: Notes) -> Iterator[list[SourceFile]]:
    """Yields the files in the order of their rows. Standard input is copied to a file, since some formats seek."""
    if sources.revision and not any(map(names_a_data_set, sources.names)):
        raise InputError("--revision pins a data set on the hub, but none is named. Leave it out.")
    with NamedTemporaryFile() as copy:
        files: list[SourceFile] = []
        for name in sources.names:
            if name == "-":
                shutil.copyfileobj(sys.stdin.buffer, copy)
                copy.flush()
                files.append(SourceFile(LocalPath(copy.name), "standard input", ""))
            elif names_a_data_set(name):
                files += hub_files(name, sources.revision, sources.subset, reading, notes)
            else:
                with refusing(f"{name}: can't be read", "Check the path.", OSError):
                    paths = _paths(locate(name), sources.subset, reading, notes)
                    is_loose = not locate(name).is_dir()
                files += [SourceFile(path, str(path), path.name, is_loose=is_loose) for path in paths]
        seen: set[Location] = set()
        for file in files:
            if file.path.resolve() in seen and file.label == str(file.path):
                raise InputError(f"{file}: is named twice, so its rows would be too. Name it once.")
            seen.add(file.path.resolve())
        where = sources.names[0] + (f" to {sources.names[-1]}" if sources.names[1:] else "")
        files = of_one_split(where, files, reading.split, notes)
        loose = [file.label for file in files if file.is_loose]
        if len(loose) > 1 or any(map(_MAGIC.search, sources.names)):
            refuse_missing_shards(where, loose, reading)
        yield files


def _paths(path: Location, subset: str | None, reading: ReadOptions, notes: Notes) -> list[Location]:
    if path.is_dir():
        return [path / name for name in _in_folder(path, subset, reading, notes)]
    if path.exists():
        return [path]
    if not any(map(_MAGIC.search, path.parts)):
        raise InputError(f"{path}: is missing: there is no such file or folder. Check the path.")
    if isinstance(path, LocalPath):
        matches: list[Location] = list(map(LocalPath, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    else:
        top = path
        while any(map(_MAGIC.search, top.parts)):
            top = top.parent
        matches = list(top.glob("/".join(path.parts[len(top.parts) :])))
    files = {str(match): match for match in matches if match.is_file()}
    if not files:
        raise InputError(f"{path}: no file matches. Check the pattern.")
    return [files[name] for name in in_order(files)]


def _in_folder(folder: Location, subset: str | None, reading: ReadOptions, notes: Notes) -> list[str]:
    names = list(files_in(folder))
    # `datasets` lists a split's files in state.json. Others beside them are its caches.
    for state in [name for name in names if PurePosixPath(name).name == "state.json"]:
        inside = state.removesuffix("state.json")
        if any(name.startswith(inside) and SUFFIXES.get(suffix_of(name)) == "arrow" for name in names):
            with refusing(f"{folder / state}: can't be read", "Save the data set again.", ValueError, LookupError):
                listed = json.loads((folder / state).read_bytes())["_data_files"]
                names = [name for name in names if not name.startswith(inside)]
                names += [inside + each["filename"] for each in listed]
    splits: list[str] = []
    for index in [name for name in names if PurePosixPath(name).name == "dataset_dict.json"]:
        with refusing(
            f"{folder / index}: can't be read", "Save the data set again.", ValueError, LookupError, TypeError
        ):
            splits += json.loads((folder / index).read_bytes())["splits"]
    return choose_shards(str(folder), names, subset, reading, notes, splits)

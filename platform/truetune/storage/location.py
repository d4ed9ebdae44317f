"""A place is a local path or a remote one. These do to either what takes more than one of `Path`'s methods."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from truetune.errors import InputError
from truetune.storage import atomic
from truetune.storage.remote import RemotePath

Location = Path | RemotePath

_URI = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]*)://(?P<host>[^/?]*)(?P<key>[^?]*)\??(?P<options>.*)", re.DOTALL)
# A key and a secret, which may hold slashes, before the host; or a signature among the options.
_CREDENTIALS = re.compile(
    r"(?<=://)[^/@:]*:(?!\d+/).*(?=@)|(?<=[?&])\w*(?:sig|secret|token|password|key)\w*=[^&]*", re.I
)


def locate(name: str | Location) -> Location:
    if not (isinstance(name, str) and (uri := _URI.fullmatch(name))):
        return name if isinstance(name, RemotePath) else Path(name)
    if redacted(name) != name:
        raise InputError(f"{redacted(name)}: holds credentials. Give them in the environment, and not in the URI.")
    if (scheme := uri["scheme"].lower()) == "file":
        return Path(unquote(uri["host"].removeprefix("localhost") + uri["key"]))
    return RemotePath(f"{scheme}://{uri['host']}", PurePosixPath(unquote(uri["key"]).lstrip("/")), uri["options"])


def redacted(text: str) -> str:
    return _CREDENTIALS.sub("***", text) if "://" in text else text


def files_in(folder: Location, pattern: str = "**/*") -> dict[str, Location]:
    """By their names within `folder`."""
    depth = len(_parts(folder))
    return {"/".join(_parts(path)[depth:]): path for path in folder.glob(pattern) if path.is_file()}


def write_file(path: Location, content: bytes, shared: bool = False) -> None:
    """Whole or not at all."""
    if isinstance(path, RemotePath):
        path.write_bytes(content)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_file(path, content, shared)


def remove_tree(folder: Location) -> None:
    if isinstance(folder, RemotePath):
        folder.rmtree()
    else:
        shutil.rmtree(folder, ignore_errors=True)


def copy_tree(source: Location, target: Location) -> None:
    for name, path in files_in(source).items():
        with local_copy(path) as file:
            if isinstance(copy := target / name, RemotePath):
                copy.upload(file)
            else:
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)


@contextmanager
def local_copy(source: Location) -> Iterator[Path]:
    """A file or folder on this machine's disk, under its own name, for libraries that read nothing else."""
    if isinstance(source, Path):
        yield source
        return
    with temporary_folder() as scratch:
        copy = scratch / source.name
        for name, path in ({"": source} if source.is_file() else files_in(source)).items():
            assert isinstance(path, RemotePath)
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            path.download(copy / name)
        yield copy


@contextmanager
def new_file(path: Location) -> Iterator[Path]:
    """Yields the name of a local file that takes the place of `path` if the block ends well."""
    if isinstance(path, Path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic.new_file(path.resolve(), shared=True) as draft:
            yield draft
        return
    with temporary_folder() as scratch:
        yield scratch / "draft"
        path.upload(scratch / "draft")


@contextmanager
def new_folder(folder: Location) -> Iterator[Path]:
    """Yields an empty local folder that takes the place of `folder` if the block ends well.

    An object store has no rename, so there a crash can leave a part of it.
    """
    if isinstance(folder, Path):
        with atomic.new_folder(folder) as draft:
            yield draft
        return
    with temporary_folder() as draft:
        yield draft
        folder.rmtree()
        copy_tree(draft, folder)


@contextmanager
def temporary_folder(near: Location | None = None) -> Iterator[Path]:
    """Inside `near` if that is local, since TMPDIR may have no room for a model."""
    with tempfile.TemporaryDirectory(prefix=".truetune-", dir=near if isinstance(near, Path) else None) as folder:
        yield Path(folder)


def _parts(path: Location) -> tuple[str, ...]:
    return path.key.parts if isinstance(path, RemotePath) else path.parts

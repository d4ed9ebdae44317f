"""A location is a local path or a remote one. Both have the same methods, so no caller asks which it has."""

import os
import re
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from truetune.errors import InputError
from truetune.storage.local import LocalPath
from truetune.storage.remote import RemotePath

Location = LocalPath | RemotePath
AnyPath = Path | RemotePath  # enough for reading

_URI = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]*)://(?P<host>[^/?]*)(?P<key>[^?]*)\??(?P<options>.*)", re.DOTALL)
# A key and a secret, which may hold slashes, before the host; or a signature among the options.
_CREDENTIALS = re.compile(
    r"(?<=://)[^/@:]*:(?!\d+/).*(?=@)|(?<=[?&])\w*(?:sig|secret|token|password|key)\w*=[^&]*", re.I
)


def locate(name: str | os.PathLike[str]) -> Location:
    """Returns the location that a path or a URI names."""
    name = os.fspath(name)
    if not (uri := _URI.fullmatch(name)):
        return LocalPath(name)
    if redacted(name) != name:
        raise InputError(f"{redacted(name)}: holds credentials. Give them in the environment, and not in the URI.")
    if (scheme := uri["scheme"].lower()) == "file":
        return LocalPath(unquote(uri["host"].removeprefix("localhost") + uri["key"]))
    return RemotePath(f"{scheme}://{uri['host']}", PurePosixPath(unquote(uri["key"]).lstrip("/")), uri["options"])


def redacted(text: str) -> str:
    """Returns the text with any credentials in a URI starred out."""
    return _CREDENTIALS.sub("***", text) if "://" in text else text


def files_in(folder: AnyPath, pattern: str = "**/*") -> dict[str, AnyPath]:
    """Returns the files that match, by their names within `folder`."""
    return {"/".join(path.parts[len(folder.parts) :]): path for path in folder.glob(pattern) if path.is_file()}


def copy_tree(source: Location, target: Location) -> None:
    for name in files_in(source):
        with (source / name).local_copy() as file:
            (target / name).upload(file)

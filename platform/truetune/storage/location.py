"""A location is a local path or a remote one. Both have the same methods, so no caller asks which it has."""

import os
import re
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from truetune.errors import InputError
from truetune.storage.local import LocalPath
from truetune.storage.remote import RemotePath
from truetune.storage.uris import SCHEME, split_uri

Location = LocalPath | RemotePath
AnyPath = Path | RemotePath  # enough for reading

_URI = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]*)://(?P<host>[^/?]*)(?P<key>[^?]*)\??(?P<options>.*)", re.DOTALL)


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
    """Returns a text that ends with a URI, with stars for all of the URI that isn't known to be safe."""
    if not (found := re.search(f"(?<![\\w+.-]){SCHEME}://|://", text)):
        return text
    uri = split_uri(text[found.start() :])
    return text[: found.start()] + uri.starred if uri.secrets else text


def files_in(folder: AnyPath, pattern: str = "**/*") -> dict[str, AnyPath]:
    """Returns the files that match, by their names within `folder`."""
    return {"/".join(path.parts[len(folder.parts) :]): path for path in folder.glob(pattern) if path.is_file()}


def copy_tree(source: Location, target: Location, pattern: str = "**/*") -> None:
    for name in files_in(source, pattern):
        with (source / name).local_copy() as file:
            (target / name).upload(file)

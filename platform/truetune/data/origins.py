"""Remembers on this machine which line of the user's own file each imported row came from.

That isn't in the manifest, whose pin must stay the same when the rows move or the file is saved in another format.
"""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress

from truetune.storage import usage
from truetune.storage.location import Location, locate

FORMAT_VERSION = 1


def remember_origins(manifests: Collection[str], places: Mapping[str, str]) -> None:
    """Keeps each row's place, by its id, for the manifests with these hashes. A read-only cache only loses that."""
    with suppress(OSError):
        for sha256 in manifests:
            _path(sha256).write_atomically(json.dumps(places).encode(), shared=True)


def origins_of(sha256: str) -> dict[str, str]:
    """Returns the places of a manifest's rows by their ids, or nothing if it wasn't imported on this machine."""
    with suppress(OSError, ValueError):
        return dict(json.loads(_path(sha256).read_bytes()))
    return {}


def _path(sha256: str) -> Location:
    from huggingface_hub import cached_assets_path

    folder = locate(cached_assets_path("truetune", "origins", f"v{FORMAT_VERSION}"))
    usage.use(folder)
    return folder / f"{sha256}.json"

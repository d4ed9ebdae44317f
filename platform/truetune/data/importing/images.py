"""Finds the images of an import's rows, pins each by its hash, and puts them into the rows' messages.

While a layout reads a row, an image is a mark in its message's text: SLOT, or one that `chats/parts.py` has made.
"""

import hashlib
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from truetune.data.images.parts import HOLDERS, Part, image_part, resolved
from truetune.data.images.pixels import MAX_BYTES, decode, from_data_url, read_image
from truetune.data.importing.chats.marks import is_empty
from truetune.data.importing.chats.parts import MARK
from truetune.data.importing.fields import opened
from truetune.data.strict_json import RowError, kind
from truetune.errors import counted, first_line, quote
from truetune.storage.location import Location, locate

SLOT = "<image>"  # LLaVA's and LLaMA-Factory's place for the next image of the row's column
COLUMNS = ("image", "images")  # the names that need no flag, in a file of a known kind
STORED = "images"  # the folder, beside the manifest, for images that had no file
FETCH_SECONDS = 60
_PLACES = re.compile(rf"({MARK}\d*{MARK}|\n?{SLOT}\n?)")
_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|UklGR|R0lGOD)[\w+/=\s]{20,}")  # how PNG, JPEG, WebP and GIF begin


@dataclass(frozen=True)
class ImageOptions:
    columns: tuple[str, ...] = ()
    root: str | None = None  # where relative paths start, if not at the file's own folder
    fetches: bool = False  # whether an image at a web address is downloaded
    folder: Location | None = None  # the manifest's; None only checks the images, and stores none


@dataclass
class ImageFinder:
    """Turns the ways in which a file names an image into a manifest's part, with an absolute path."""

    options: ImageOptions
    longest_side: int = 0  # in pixels, of any image so far
    _by_name: dict[str, Part] = field(default_factory=dict)
    _by_hash: dict[str, Part] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return len(self._by_hash)

    def part(self, source: Any, beside: Location) -> Part:
        """`source` is a path, a URI, a data URL, bytes, or an object with one of those. Its file is in `beside`."""
        if isinstance(source, Mapping):
            given = (source.get(key) for key in ("bytes", "data", "url", "path", "src", "image"))
            return self.part(next(filter(None, given), None), beside)
        if isinstance(source, bytes):
            return self._pinned(source, None, "in the row")
        if not isinstance(source, str) or not source.strip():
            raise RowError(f"an image is {kind(source)}. Make it a path, a data URL or the image's bytes.")
        name = source.strip()
        if name.startswith("data:") or _BASE64.fullmatch(name):
            content = from_data_url(name if name.startswith("data:") else f"data:;base64,{name}")
            return self._pinned(content, None, "in the row")
        if not name.lower().startswith(("http://", "https://")):
            name = self._path(name, beside)
        if name not in self._by_name:
            is_file = not name.lower().startswith(("http://", "https://"))
            content = read_image(name) if is_file else self._fetched(name)
            self._by_name[name] = self._pinned(content, name if is_file else None, name)
        return dict(self._by_name[name])

    def _path(self, name: str, beside: Location) -> str:
        """A relative path starts at --image-root. Without that it starts at the file's folder, or else here."""
        starts = [locate(self.options.root)] if self.options.root else [beside, locate(".")]
        paths = [resolved(str(locate(name)), start.resolve()) for start in starts]
        if found := next((path for path in paths if locate(path).is_file()), None):
            return found
        raise RowError(f"the image {quote(paths[0], 300)} is missing", "Restore it, or pass --image-root FOLDER.")

    def _fetched(self, url: str) -> bytes:
        import requests
        import urllib3

        if not self.options.fetches:
            raise RowError(f"the image {quote(url, 200)} is at a web address", "To download it, pass --fetch-images.")
        try:
            with requests.get(url, timeout=FETCH_SECONDS, stream=True) as response:
                response.raise_for_status()
                content = response.raw.read(MAX_BYTES + 1, decode_content=True)
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise RowError(
                f"the image {quote(url, 200)} can't be fetched ({first_line(error)})", "Correct it."
            ) from None
        if len(content) > MAX_BYTES:
            raise RowError(f"the image {quote(url, 200)} is over {MAX_BYTES // 2**20} MiB, the limit", "Use another.")
        return content

    def _pinned(self, content: bytes, path: str | None, name: str) -> Part:
        """Checks an image, and stores it beside the manifest unless that can name the file at `path`."""
        from PIL import Image

        sha256, folder = hashlib.sha256(content).hexdigest(), self.options.folder
        if sha256 not in self._by_hash:
            self.longest_side = max(self.longest_side, *decode(content, name).size)
            if folder and (path is None or (locate(path).is_local and not folder.is_local)):
                stored = folder / STORED / f"{sha256}.{str(Image.open(io.BytesIO(content)).format).lower()}"
                stored.write_atomically(content, shared=True)
                path = str(stored)
            self._by_hash[sha256] = image_part(path or sha256, sha256)
        return dict(self._by_hash[sha256])


def sources_in(cell: Any) -> list[Any]:
    """Returns the images of a column's cell, which holds none, one or a list."""
    cell = opened(cell)
    return [each for each in (cell if isinstance(cell, list) else [cell]) if not is_empty(each)]


def with_images(fields: dict[str, Any], inline: Sequence[Part], of_columns: Sequence[Part]) -> dict[str, Any]:
    """Returns a row's fields with parts in place of the marks. `inline` has the images that the marks number.

    The images `of_columns` fill the slots. With no slot, they go before the text of the user's first message.
    """
    holders = [name for name in HOLDERS if isinstance(fields.get(name), list)]
    if not holders:
        raise RowError("the row has an image, which only a conversation has a place for. Pass --chat.")
    fields = fields | {name: list(map(dict, fields[name])) for name in holders}
    asked = [message for name in holders for message in fields[name] if message["role"] == "user"]
    places = [place for message in asked for place in _PLACES.findall(message.get("content", ""))]
    slots = sum(place == 2 * MARK or (bool(of_columns) and SLOT in place) for place in places)
    if of_columns and asked and not slots:
        asked[0]["content"] = 2 * MARK * len(of_columns) + asked[0].get("content", "")
    elif slots != len(of_columns):
        raise RowError(
            f"the user's messages have {counted(slots, 'place')} for an image, and the row has "
            f"{counted(len(of_columns), 'image')}. Make them agree, or name the images' column with --image."
        )
    waiting = iter(of_columns)

    def parts_of(text: str) -> Iterator[Part]:
        for piece in filter(None, _PLACES.split(text)):
            if piece == 2 * MARK or (of_columns and piece.strip("\n") == SLOT):
                yield next(waiting)
            elif piece.startswith(MARK) and piece.strip(MARK).isdigit():
                yield inline[int(piece.strip(MARK))]
            else:
                yield {"type": "text", "text": piece}

    for message in asked:
        parts = list(parts_of(message.get("content", "")))
        if any(part["type"] == "image" for part in parts):
            message["content"] = parts
    return fields

"""Where a frozen vision tower's results are kept: one file for each image, named by the image's hash."""

import zlib
from contextlib import suppress
from dataclasses import dataclass

from truetune.data.randomness import digest
from truetune.storage import usage
from truetune.storage.location import Location

FORMAT_VERSION = 1


@dataclass(frozen=True)
class ImageCache:
    root: Location
    key: str  # a hash of the model, its processor and what is trained of it

    def computed_in(self, environment: object) -> "ImageCache":
        """Returns the cache of results from one kind of device, which alone has their very bytes."""
        cache = ImageCache(self.root, digest(self.key, environment))
        usage.use(cache.folder)
        return cache

    @property
    def folder(self) -> Location:
        return self.root / f"v{FORMAT_VERSION}-{self.key}"

    def read(self, sha256: str) -> bytes | None:
        """Returns an image's entry, or None if it is missing or damaged."""
        with suppress(FileNotFoundError):
            whole = (self.folder / f"{sha256}.bin").read_bytes()
            if whole[-4:] == _checksum(sha256, whole[:-4]):
                return whole[:-4]
        return None

    def write(self, sha256: str, entry: bytes) -> None:
        (self.folder / f"{sha256}.bin").write_atomically(entry + _checksum(sha256, entry), shared=True)


def _checksum(sha256: str, entry: bytes) -> bytes:
    return zlib.crc32(entry, zlib.crc32(sha256.encode())).to_bytes(4, "little")

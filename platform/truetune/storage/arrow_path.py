"""A file or folder in one of pyarrow's file systems, with as much of `Path`'s interface as a run needs."""

import errno
import functools
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Literal, NamedTuple, Self

from truetune.errors import StorageError, first_line, refusing

REQUEST_BYTES = 16 * 2**20
_ESCAPES = str.maketrans({"%": "%25", "?": "%3F", "#": "%23"})


class Stat(NamedTuple):
    st_size: int
    st_mtime: float


@dataclass(frozen=True, order=True)
class ArrowPath:
    """A pyarrow path. Only a missing file raises OSError; the rest is StorageError, so no outage reads as damage."""

    root: str  # such as s3://bucket
    key: PurePosixPath = field(default_factory=PurePosixPath)  # within the root
    options: str = ""  # the URI's query, such as endpoint_override=...
    _listed: Any = field(default=None, compare=False, repr=False)  # what `glob` saw, which saves a request

    def __str__(self) -> str:
        names = (name.translate(_ESCAPES) for name in self.key.parts)
        return "/".join([self.root, *names]) + (f"?{self.options}" if self.options else "")

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.root, self.key / name, self.options)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def parts(self) -> tuple[str, ...]:
        return self.key.parts

    @property
    def parent(self) -> Self:
        return type(self)(self.root, self.key.parent, self.options)

    @property
    def filesystem(self) -> Any:
        return _connect(self.root, self.options)[0]

    @property
    def address(self) -> str:
        """The path as `filesystem` names it."""
        return str(_connect(self.root, self.options)[1] / self.key)

    def absolute(self) -> Self:
        return self

    resolve = absolute

    def exists(self) -> bool:
        return self._info().type.name != "NotFound"

    def is_file(self) -> bool:
        return self._info().type.name == "File"

    def is_dir(self) -> bool:
        return self._info().type.name == "Directory"

    def stat(self) -> Stat:
        info = self._info()
        if not info.is_file:
            raise self._missing()
        return Stat(info.size, info.mtime_ns / 1e9)

    def glob(self, pattern: str) -> Iterator[Self]:
        """Yields the paths that match. `**/*` is the only pattern that may have `**`."""
        from pyarrow.fs import FileSelector

        wanted = pattern.split("/")
        with self._translate_errors():
            infos = self.filesystem.get_file_info(FileSelector(self.address, True, recursive=len(wanted) > 1))
        for info in infos:
            names = PurePosixPath(info.path).relative_to(self.address).parts
            if pattern == "**/*" or (len(names) == len(wanted) and all(map(fnmatchcase, names, wanted))):
                yield replace(self, key=self.key.joinpath(*names), _listed=info)

    def open(self, mode: Literal["rb"], buffering: int = REQUEST_BYTES) -> BinaryIO:
        reader: Any = _Reader(self)
        return io.BufferedReader(reader, buffering) if buffering else reader

    def read_bytes(self) -> bytes:
        with self._translate_errors(), self.filesystem.open_input_file(self.address) as file:
            return file.read()

    def write_bytes(self, content: bytes) -> None:
        """Replaces the file's content. An object store shows the old content or the new, never a part."""
        with self._translate_errors(), self.filesystem.open_output_stream(self.address, compression=None) as file:
            file.write(content)

    def download(self, target: Path) -> None:
        self._copy(self.address, str(target.absolute()), source_filesystem=self.filesystem)

    def upload(self, source: Path) -> None:
        self._copy(str(source.absolute()), self.address, destination_filesystem=self.filesystem)

    def unlink(self, missing_ok: bool = False) -> None:
        with suppress(*[FileNotFoundError] * missing_ok), self._translate_errors():
            self.filesystem.delete_file(self.address)

    def remove_tree(self) -> None:
        with suppress(FileNotFoundError), self._translate_errors():
            self.filesystem.delete_dir(self.address)

    def _copy(self, source: str, target: str, **filesystem: Any) -> None:
        from pyarrow.fs import copy_files

        with self._translate_errors():
            copy_files(source, target, chunk_size=REQUEST_BYTES, **filesystem)

    def _info(self) -> Any:
        with self._translate_errors():
            return self._listed or self.filesystem.get_file_info(self.address)

    def _missing(self) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise self._missing() from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # the local disk, in a download
                raise
            cause = first_line(OSError(str(error).rpartition("AWS Error ")[2]))
            raise StorageError(
                f"{self}: the storage failed ({cause}). Check the bucket, and the endpoint and credentials in the "
                "environment: for S3, AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            ) from None


class _Reader(io.RawIOBase):
    def __init__(self, path: ArrowPath) -> None:
        self._translate_errors = path._translate_errors
        with self._translate_errors():
            self._file = path.filesystem.open_input_file(path.address)

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        with self._translate_errors():
            return self._file.readinto(buffer)


@functools.cache
def _connect(root: str, options: str) -> tuple[Any, PurePosixPath]:
    """Returns the file system and the root's path in it. Only when given a URI does pyarrow read AWS_ENDPOINT_URL."""
    from pyarrow import ArrowException
    from pyarrow.fs import FileSystem

    fix = "Write it like s3://bucket/folder, with any options like ?endpoint_override=http://host:9000."
    with refusing(f"{root}: pyarrow can't open it", fix, ArrowException, OSError, ValueError):
        filesystem, top = FileSystem.from_uri(f"{root}/?{options}" if options else f"{root}/")
    return filesystem, PurePosixPath(top)

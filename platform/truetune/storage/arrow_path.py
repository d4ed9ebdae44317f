"""A file or folder in one of pyarrow's file systems, with as much of `Path`'s interface as a run needs.

It is built on pyarrow and not on obstore, since Ray Train takes only a pyarrow file system, and obstore reads AWS
profiles only through boto3 and has no HDFS.
"""

import errno
import functools
import io
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Literal, NamedTuple, Self, TypeVar

from truetune.errors import InputError, TruetuneError, first_line
from truetune.storage.faults import Refused, storage_error
from truetune.storage.retries import retrying

T = TypeVar("T")
REQUEST_BYTES = 16 * 2**20
PART_BYTES = 10 * 2**20  # of an upload to S3: pyarrow's size, which has no option
PARTS_IN_FLIGHT = 8  # as many as pyarrow has threads to send them
MOST_PARTS = 10_000  # S3's limit
_ESCAPES = str.maketrans({"%": "%25", "?": "%3F", "#": "%23"})

_answered: set[tuple[str, str]] = set()  # the roots, with their options, that this process has reached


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
    retries: bool = field(default=True, compare=False, repr=False)  # whether an outage is waited out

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
    def address(self) -> str:
        """The path as pyarrow names it."""
        return str(_connect(self.root, self.options)[1] / self.key)

    def absolute(self) -> Self:
        return self

    resolve = absolute

    def exists(self) -> bool:
        return self.info().type.name != "NotFound"

    def is_file(self) -> bool:
        return self.info().type.name == "File"

    def is_dir(self) -> bool:
        return self.info().type.name == "Directory"

    def stat(self) -> Stat:
        info = self.info()
        if not info.is_file:
            raise self._missing()
        return Stat(info.size, info.mtime_ns / 1e9)

    def glob(self, pattern: str) -> Iterator[Self]:
        """Yields the paths that match. `**/*` is the only pattern that may have `**`."""
        wanted = pattern.split("/")
        for info in self._list(recursive=len(wanted) > 1):
            names = PurePosixPath(info.path).relative_to(self.address).parts
            if pattern == "**/*" or (len(names) == len(wanted) and all(map(fnmatchcase, names, wanted))):
                yield replace(self, key=self.key.joinpath(*names), _listed=info)

    def open(self, mode: Literal["rb"], buffering: int = REQUEST_BYTES) -> BinaryIO:
        reader: Any = _Reader(self)
        return io.BufferedReader(reader, buffering) if buffering else reader

    def read_bytes(self) -> bytes:
        def read(store: Any) -> bytes:
            with store.open_input_file(self.address) as file:
                return file.read()

        return self._read(read)

    def write_bytes(self, content: bytes) -> None:
        """Replaces the file's content. An object store shows the old content or the new, never a part."""

        def write(store: Any) -> None:
            with store.open_output_stream(self.address, compression=None) as file:
                file.write(content)

        self._request(write)

    def download(self, target: Path) -> None:
        from pyarrow.fs import copy_files

        self._read(lambda store: copy_files(self.address, str(target.absolute()), store, chunk_size=REQUEST_BYTES))

    def upload(self, source: Path) -> None:
        """Copies a local file here, holding at most PARTS_IN_FLIGHT parts of it in memory."""
        if self.root.startswith("s3:") and (size := source.stat().st_size) > MOST_PARTS * PART_BYTES:
            raise TruetuneError(
                f"{self}: the file has {size / 2**30:.1f} GiB, and pyarrow can upload at most "
                f"{MOST_PARTS * PART_BYTES / 2**30:.1f} GiB as one. Write it to a disk instead."
            )

        def send(store: Any) -> None:
            with source.open("rb") as file, store.open_output_stream(self.address, compression=None) as stream:
                for count, part in enumerate(iter(lambda: file.read(PART_BYTES), b""), 1):
                    stream.write(part)
                    if count % PARTS_IN_FLIGHT == 0:
                        stream.flush()  # waits for them; pyarrow would queue the whole file

        # Closing the stream stores what it has been given. On a thread, Ctrl-C can't close it halfway.
        with ThreadPoolExecutor(1, "upload") as thread:
            self._request(lambda store: thread.submit(send, store).result())

    def unlink(self, missing_ok: bool = False) -> None:
        try:
            self._read(lambda store: store.delete_file(self.address))
        except FileNotFoundError:
            if not missing_ok:
                raise

    def remove_tree(self) -> None:
        with suppress(FileNotFoundError):
            try:
                self._request(lambda store: store.delete_dir(self.address))
            except Refused:  # pyarrow first asks whether the folder is a file: see `info`. An empty folder is left.
                for file in filter(ArrowPath.is_file, self.glob("**/*")):
                    file.unlink(missing_ok=True)

    def info(self) -> Any:
        """Returns pyarrow's FileInfo for this path."""
        from pyarrow.fs import FileInfo, FileType

        try:
            return self._listed or self._request(lambda store: store.get_file_info(self.address))
        except Refused:
            if not self.parts:
                raise
        # S3 may refuse to say that a key is missing to a role that can't list the whole bucket. A listing tells.
        with suppress(Refused):
            named = (info for info in self.parent._list() if info.base_name == self.name)
            return next(named, FileInfo(self.address, FileType.NotFound))
        return FileInfo(self.address, FileType.Directory if self._list() else FileType.NotFound)

    def _list(self, recursive: bool = False) -> list[Any]:
        from pyarrow.fs import FileSelector

        return self._request(lambda store: store.get_file_info(FileSelector(self.address, True, recursive)))

    def _read(self, request: Callable[[Any], T]) -> T:
        """Returns the result of a request that needs this file. A refusal for a missing file is FileNotFoundError."""
        try:
            return self._request(request)
        except Refused:
            with suppress(Refused):
                if all(info.base_name != self.name for info in self.parent._list()):
                    raise self._missing() from None
            raise

    def _request(self, request: Callable[[Any], T]) -> T:
        """Returns the result of `request(file system)`, waiting out an outage. Its errors are turned into ours."""
        store, _ = _connect(self.root, self.options)
        server = (self.root, self.options)

        def once() -> T:
            try:
                result = request(store)
            except FileNotFoundError:
                _answered.add(server)
                raise self._missing() from None
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):  # the local disk, in a download
                    raise
                raise storage_error(self, error, server in _answered) from None
            _answered.add(server)
            return result

        return retrying(once, self.root) if self.retries else once()

    def _missing(self) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))


class _Reader(io.RawIOBase):
    """An open file in a store, each of whose reads waits out an outage."""

    def __init__(self, path: ArrowPath) -> None:
        self._path = path
        self._file = path._read(lambda store: store.open_input_file(path.address))

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        return self._path._request(lambda _: self._file.readinto(buffer))  # a failed read doesn't move the position


@functools.cache
def _connect(root: str, options: str) -> tuple[Any, PurePosixPath]:
    """Returns the file system and the root's path in it. Only when given a URI does pyarrow read AWS_ENDPOINT_URL."""
    from pyarrow import ArrowException
    from pyarrow.fs import FileSystem

    def connect() -> tuple[Any, str]:
        try:
            return FileSystem.from_uri(f"{root}/?{options}" if options else f"{root}/")
        except (ArrowException, OSError, ValueError) as error:
            if "AWS Error" in str(error):  # Amazon was asked for the bucket's region
                raise storage_error(root, error, has_answered=False) from None
            raise InputError(
                f"{root}: pyarrow can't open it ({first_line(error)}). "
                "Write it like s3://bucket/folder, with any options like ?endpoint_override=http://host:9000."
            ) from None

    filesystem, top = retrying(connect, root)
    return filesystem, PurePosixPath(top)

"""A pyarrow file system for a library's small files, such as Ray Train's list of checkpoints, in an object store.

pyarrow's own makes a folder by looking at the bucket and marking each parent, which a role with only a prefix may not
do; and once pickled it tries each request just three times. This one makes no folders, and retries as `ArrowPath` does.
"""

import io
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NoReturn

import pyarrow
from pyarrow.fs import FileSystemHandler

from truetune.storage.arrow_path import ArrowPath


@dataclass(frozen=True)
class SmallFiles(FileSystemHandler):
    """The handler of a `PyFileSystem`. It holds each open file in memory."""

    root: ArrowPath

    def get_type_name(self) -> str:
        return "truetune"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[Any]:
        return [self._at(path).info() for path in paths]

    def get_file_info_selector(self, selector: Any) -> list[Any]:
        return [path.info() for path in self._at(selector.base_dir).glob("**/*" if selector.recursive else "*")]

    def create_dir(self, path: str, recursive: bool) -> None:
        """Does nothing: a folder is there once it holds a file."""

    def delete_dir(self, path: str) -> None:
        self._at(path).remove_tree()

    def delete_file(self, path: str) -> None:
        self._at(path).unlink()

    def open_input_file(self, path: str) -> Any:
        return pyarrow.BufferReader(self._at(path).read_bytes())

    open_input_stream = open_input_file

    def open_output_stream(self, path: str, metadata: Any) -> Any:
        return pyarrow.PythonFile(_StoredOnClose(self._at(path)), "w")

    def _unsupported(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError(f"{self.root}: this file system only reads, writes, lists and deletes whole files.")

    move = copy_file = open_append_stream = delete_dir_contents = delete_root_dir_contents = _unsupported

    def _at(self, address: str) -> ArrowPath:
        return self.root / str(PurePosixPath(address).relative_to(self.root.address))


class _StoredOnClose(io.BytesIO):
    def __init__(self, path: ArrowPath) -> None:
        super().__init__()
        self._path = path

    def close(self) -> None:
        if not self.closed:
            content = self.getvalue()
            super().close()
            self._path.write_bytes(content)

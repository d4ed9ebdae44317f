"""Token tables kept on disk, one file for each chunk, so that a later command needn't make them again."""

import dataclasses
import hashlib
import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import pyarrow as pa

import truetune.data
from truetune.data.manifest import Chunk
from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.data.tokenize.tables import tokenise
from truetune.storage import usage
from truetune.storage.location import Location, locate
from truetune.threads import in_order

FORMAT_VERSION = 1


@dataclass(frozen=True)
class TokenCache:
    tokenizer: RowTokenizer
    root: Location | None  # None is each machine's own
    key: str

    @staticmethod
    def of(tokenizer: RowTokenizer, folder: str | None) -> "TokenCache":
        """Names the cache. Its key covers the code that tokenises, so no release takes another's tables for its own."""
        code = [path.read_text("utf-8") for path in source_files()]
        made_by = [dataclasses.asdict(tokenizer), code, version("tokenizers"), version("transformers")]
        key = hashlib.sha256(json.dumps(made_by).encode()).hexdigest()[:32]
        cache = TokenCache(tokenizer, locate(folder).absolute() if folder else None, key)
        if cache.root:
            usage.use(cache._folder)
        return cache

    def table(self, chunk: Chunk) -> pa.Table:
        """Returns a chunk's table, from the cache if it is there. A damaged or read-only cache only costs time."""
        name = f"{chunk.split}-{'first-' if chunk.start == 0 else ''}{chunk.sha256.hex()}.arrow"
        here = {b"folder": str(chunk.folder).encode()}  # a table with images holds their paths, and so says this
        with suppress(OSError):
            if not self.root:  # the folder is this machine's, which need not be the one that called `of`
                usage.use(self._folder)
            whole = (self._folder / name).read_bytes()
            if whole[-4:] == _checksum(name, content := memoryview(whole)[:-4]):
                table = pa.ipc.open_stream(content).read_all()
                if (table.schema.metadata or here) == here:
                    return table
        table, sink = tokenise(chunk, self.tokenizer), pa.BufferOutputStream()
        if table["images"].null_count < len(table):
            table = table.replace_schema_metadata(here)
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        written = sink.getvalue().to_pybytes()
        with suppress(OSError):
            (self._folder / name).write_atomically(written + _checksum(name, written), shared=True)
        return table

    def tables(self, chunks: Sequence[Chunk]) -> Iterator[pa.Table]:
        """Returns the chunks' tables in order, made in this process with only a few in memory at a time."""
        self.tokenizer.backend  # noqa: B018 - built once, and not by each thread
        return in_order(self.table, chunks)

    @property
    def _folder(self) -> Location:
        return (self.root or _own_root()) / f"v{FORMAT_VERSION}-{self.key}"


def source_files() -> list[Path]:
    """Returns the code that a token table depends on: all of `truetune.data`."""
    return sorted(Path(truetune.data.__file__).parent.rglob("*.py"))


def _own_root() -> Location:
    from huggingface_hub import cached_assets_path

    return locate(cached_assets_path("truetune", "tokens", "tables"))


def _checksum(name: str, content: bytes | memoryview) -> bytes:
    return zlib.crc32(content, zlib.crc32(name.encode())).to_bytes(4, "little")

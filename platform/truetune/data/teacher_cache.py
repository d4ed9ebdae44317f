"""A teacher cache's layout. Where each example's lesson lies is a pure function of the examples' lengths."""

import hashlib
import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from truetune.data.index import ExampleIndex, SplitIndex
from truetune.data.packs import Example
from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.data.tokenize.tables import TOKENIZING_VERSION
from truetune.errors import TruetuneError, quote
from truetune.job.schema import Job
from truetune.storage.location import Location, locate

FORMAT_VERSION = 1
PARTS = 64  # of a manifest, within the next two limits; a part is one task's work, and what a crash can lose
LEAST_PART_TOKENS = 256
MOST_PART_BYTES = 2**27
CHECKSUM_BYTES, DIGEST_BYTES = 4, 32


@dataclass(frozen=True)
class TopKFormat:
    top_k: int
    vocabulary: int

    @property
    def record(self) -> np.dtype:
        """One supervised token's."""
        ids = "<u2" if self.vocabulary <= 2**16 else "<u4"
        top = (self.top_k,)
        return np.dtype([("ids", ids, top), ("log_probs", "<f2", top), ("log_rest", "<f4"), ("loss", "<f4")])

    def pack(self, example: Example, records: np.ndarray) -> bytes:
        return (content := records.tobytes()) + _checksum(example, content)

    def unpack(self, example: Example) -> np.ndarray:
        """An example with no id is a sharded worker's filler, whose lesson adds nothing."""
        if not example.id:
            return np.zeros(len(example.targets), self.record)
        content = example.lesson[:-CHECKSUM_BYTES]
        if example.lesson[-CHECKSUM_BYTES:] != _checksum(example, content):
            raise TruetuneError(
                f"distill.cache: the lesson of the example {quote(example.id)} changed or vanished during the run. "
                "Run the same command again, which repairs the cache and carries on."
            )
        return np.frombuffer(content, self.record)


def _checksum(example: Example, content: bytes) -> bytes:
    """It covers the tokens too, so that no example can be given another's lesson."""
    return zlib.crc32(content, zlib.crc32(example.tokens.astype("<u4").tobytes())).to_bytes(CHECKSUM_BYTES, "little")


@dataclass(frozen=True)
class TeacherCache:
    """Of one split. A part holds some examples' lessons, then JSON, then the SHA-256 of both."""

    root: Location
    key: dict[str, Any]  # all that the lessons depend on
    format: TopKFormat
    examples: ExampleIndex

    @cached_property
    def folder(self) -> Location:
        digest = hashlib.sha256(json.dumps(self.key, sort_keys=True).encode()).hexdigest()
        return self.root / f"v{FORMAT_VERSION}-{digest[:32]}"

    @cached_property
    def _offsets(self) -> np.ndarray:
        """Of each example's lesson and of the end, were the parts laid end to end."""
        return np.cumsum(np.append(0, self.examples.supervised * self.format.record.itemsize + CHECKSUM_BYTES))

    @cached_property
    def _firsts(self) -> np.ndarray:
        """The place of each part's first example, and the end."""
        lengths = self.examples.lengths
        tokens = min(
            max(int(lengths.sum()) // PARTS, LEAST_PART_TOKENS), MOST_PART_BYTES // self.format.record.itemsize
        )
        return np.append(np.unique((np.cumsum(lengths) - lengths) // tokens, return_index=True)[1], len(lengths))

    @property
    def size(self) -> int:
        return int(self._offsets[-1])

    @property
    def parts(self) -> range:
        return range(len(self._firsts) - 1)

    def path(self, part: int) -> Location:
        return self.folder / f"part-{part:05d}.bin"

    def rows_of(self, part: int) -> np.ndarray:
        return self.examples.rows[self._firsts[part] : self._firsts[part + 1]]

    def write_part(self, part: int, lessons: bytes, environment: dict[str, Any]) -> None:
        about = {"format_version": FORMAT_VERSION, "key": self.key, "part": part, "conditions": environment}
        content = lessons + json.dumps(about, sort_keys=True).encode()
        self.path(part).write_atomically(content + hashlib.sha256(content).digest(), shared=True)

    def environment_of(self, part: int) -> dict[str, Any] | None:
        """What the part was computed with. None if it is missing or damaged."""
        try:
            whole = memoryview(self.path(part).read_bytes())
        except FileNotFoundError:
            return None
        if hashlib.sha256(content := whole[:-DIGEST_BYTES]).digest() != whole[-DIGEST_BYTES:]:
            return None
        first, last = self._offsets[self._firsts[part : part + 2]]
        try:
            about = json.loads(bytes(content[last - first :]))
        except ValueError:  # a whole part, of another length
            return None
        return about["conditions"] if (about["key"], about["part"]) == (self.key, part) else None

    def read(self, rows: list[int]) -> list[bytes]:
        """Each row's lesson, unchecked."""
        with ThreadPoolExecutor(self.root.parallel_reads) as pool:
            return list(pool.map(self._read, rows))

    def _read(self, row: int) -> bytes:
        at = int(np.searchsorted(self.examples.rows, row))
        part = int(np.searchsorted(self._firsts, at, side="right")) - 1
        base, start, end = map(int, self._offsets[[self._firsts[part], at, at + 1]])
        try:
            with self.path(part).open("rb", buffering=0) as file:
                file.seek(start - base)
                return file.read(end - start)
        except FileNotFoundError:
            return b""


def teacher_cache(job: Job, teacher_pin: str, tokenizer: RowTokenizer, index: SplitIndex) -> TeacherCache:
    """Its key leaves out the student, `distill.alpha` and the order of the examples, so those runs share it."""
    assert job.distill and job.distill.top_k and job.distill.cache
    format = TopKFormat(min(job.distill.top_k, tokenizer.vocab_size), tokenizer.vocab_size)
    key = vars(format) | {
        "teacher": teacher_pin,
        "data": index.manifests.sha256,
        "tokenizer": hashlib.sha256(tokenizer.tokenizer_json.encode()).hexdigest(),
        "special_tokens": [tokenizer.eos_id, tokenizer.bos_id, tokenizer.split_special_tokens],
        "chat_template": tokenizer.template
        and hashlib.sha256(json.dumps(tokenizer.template.sources).encode()).hexdigest(),
        "max_seq_len": job.data.max_seq_len,
        "temperature": job.distill.temperature,
        "precision": job.train.precision,
    }
    if TOKENIZING_VERSION > 1:  # caches of version 1 don't name it
        key["tokenizing"] = TOKENIZING_VERSION
    return TeacherCache(locate(job.distill.cache).absolute(), key, format, index.examples)

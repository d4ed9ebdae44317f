"""A teacher cache's layout. Where each example's entry lies is a pure function of the examples' lengths."""

import hashlib
import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from truetune.data.examples import Example
from truetune.data.index import ExampleIndex, SplitIndex
from truetune.data.rows import CHAT
from truetune.data.shares import TokenTables
from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.data.top_k import CHECKSUM_BYTES, TopKFormat, belongs_to
from truetune.job.schema import Distill
from truetune.storage.location import Location, locate

FORMAT_VERSION = 1
PARTS = 64  # of a manifest, within the next two limits; a part is one task's work, and what a crash can lose
LEAST_PART_TOKENS = 256
MOST_PART_BYTES = 2**27
DIGEST_BYTES = 32
CHAT_MASKS = 2  # the version of how a conversation is cut into examples and masked
BF16_ON_CPU = "bf16-cpu"  # the precision in the key of a cache that a CPU makes in bf16; any other has its job's
Environment = dict[str, Any]


@dataclass(frozen=True)
class TeacherCache:
    """One split's cache. A part is a file with some examples' entries, then JSON, then the SHA-256 of both."""

    root: Location
    key: dict[str, Any]  # all that the entries depend on
    format: TopKFormat
    examples: ExampleIndex

    @cached_property
    def folder(self) -> Location:
        digest = hashlib.sha256(json.dumps(self.key, sort_keys=True).encode()).hexdigest()
        return self.root / f"v{FORMAT_VERSION}-{digest[:32]}"

    @cached_property
    def _offsets(self) -> np.ndarray:
        """Where each example's entry starts, and the end, were the parts laid end to end."""
        return np.cumsum(np.append(0, self.examples.supervised * self.format.record.itemsize + CHECKSUM_BYTES))

    @cached_property
    def _firsts(self) -> np.ndarray:
        """The index of each part's first example, and the end."""
        lengths = self.examples.lengths
        tokens = max(int(lengths.sum()) // PARTS, LEAST_PART_TOKENS)
        parts = (np.cumsum(lengths) - lengths) // min(tokens, MOST_PART_BYTES // self.format.record.itemsize)
        return np.append(np.unique(parts, return_index=True)[1], len(lengths))

    @property
    def size(self) -> int:
        return int(self._offsets[-1])

    @property
    def parts(self) -> range:
        return range(len(self._firsts) - 1)

    def path(self, part: int) -> Location:
        return self.folder / f"part-{part:05d}.bin"

    def fill(
        self, part: int, tables: TokenTables, compute: Callable[[list[Example]], tuple[Iterable[bytes], Environment]]
    ) -> tuple[Environment, bool]:
        """Makes a part, unless it is there and whole. Returns the environment that it was made in, and whether now."""
        first, last = self._firsts[part : part + 2]
        examples = list(tables.examples(self.examples.rows[first:last].tolist()))
        if environment := self._check(part, examples, self._offsets[first : last + 1] - self._offsets[first]):
            return environment, False
        entries, environment = compute(examples)
        about = {"format_version": FORMAT_VERSION, "key": self.key, "part": part, "conditions": environment}
        content = b"".join(entries) + json.dumps(about, sort_keys=True).encode()
        self.path(part).write_atomically(content + hashlib.sha256(content).digest(), shared=True)
        return environment, True

    def _check(self, part: int, examples: list[Example], offsets: np.ndarray) -> Environment | None:
        """Returns a part's environment; or None if it is missing, damaged, or was made from other tokens."""
        try:
            whole = memoryview(self.path(part).read_bytes())
            content = whole[:-DIGEST_BYTES]
            about = json.loads(bytes(content[offsets[-1] :]))
        except (FileNotFoundError, ValueError):
            return None
        entries = (content[start:end] for start, end in pairwise(offsets))
        if hashlib.sha256(content).digest() != whole[-DIGEST_BYTES:] or not all(map(belongs_to, examples, entries)):
            return None
        return about["conditions"] if (about["key"], about["part"]) == (self.key, part) else None

    def read(self, rows: list[int]) -> list[bytes]:
        """Returns each row's entry, unchecked."""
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


def teacher_cache(
    distill: Distill,
    precision: str,
    pin: str,
    tokenizer: RowTokenizer,
    index: SplitIndex,
    ends: tuple[int, ...],
    has_4_bit_experts: bool = False,
) -> TeacherCache:
    """Names the cache of the teacher with this `pin`. Runs with another student, `alpha` or order share it."""
    assert distill.top_k and distill.cache
    format, template = TopKFormat(min(distill.top_k, tokenizer.vocab_size), tokenizer.vocab_size), tokenizer.template
    key = vars(format) | {
        "teacher": pin,
        "data": index.manifests.sha256,
        "tokenizer": hashlib.sha256(tokenizer.tokenizer_json.encode()).hexdigest(),
        "special_tokens": [tokenizer.eos_id, tokenizer.bos_id, tokenizer.split_special_tokens],
        "chat_template": template and hashlib.sha256(json.dumps(template.sources).encode()).hexdigest(),
        "max_seq_len": tokenizer.max_seq_len,
        "temperature": distill.temperature,
        "precision": precision,
    }
    if distill.teacher.quantize:
        key["quantize"] = distill.teacher.quantize
    if has_4_bit_experts:
        key["quantize_experts"] = True
    if ends:
        key["ends"] = list(ends)
    if tokenizer.whole_pairs:
        key["pair_tokens"] = "whole"
    if CHAT in index.kinds:
        key["rules"] = CHAT_MASKS
    return TeacherCache(locate(distill.cache).absolute(), key, format, index.examples)

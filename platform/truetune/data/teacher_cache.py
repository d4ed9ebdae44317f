"""A teacher cache's layout. Where each example's entry lies is a pure function of the examples' lengths."""

import hashlib
import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from truetune.data.examples import Example
from truetune.data.index import ExampleIndex, SplitIndex
from truetune.data.randomness import digest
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
class FilledPart:
    """What a run needs to know of a part of the cache that is whole."""

    environment: Environment  # that it was computed in
    is_new: bool
    hashes: str  # 32 hex digits for each example's entry


@dataclass(frozen=True)
class TeacherCache:
    """One split's cache. A part is a file with some examples' entries, then JSON, then the SHA-256 of both."""

    root: Location
    key: dict[str, Any]  # all that the entries depend on
    format: TopKFormat
    examples: ExampleIndex
    stage_starts: tuple[int, ...] = ()  # the first example that each stage after the first brings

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
        """The index of each part's first example, and the end. A later stage changes no part of an earlier one."""
        firsts = []
        for start, end in pairwise([0, *self.stage_starts, len(self.examples)]):
            lengths = self.examples.lengths[start:end]
            tokens = max(int(lengths.sum()) // PARTS, LEAST_PART_TOKENS)
            parts = (np.cumsum(lengths) - lengths) // min(tokens, MOST_PART_BYTES // self.format.record.itemsize)
            firsts.append(start + np.unique(parts, return_index=True)[1])
        return np.append(np.concatenate(firsts), len(self.examples))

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
    ) -> FilledPart:
        """Makes a part, unless it is there and whole."""
        first, last = self._firsts[part : part + 2]
        examples = list(tables.examples(self.examples.rows[first:last].tolist()))
        if stored := self._check(part, examples, self._offsets[first : last + 1] - self._offsets[first]):
            return stored
        computed, environment = compute(examples)
        entries = list(computed)
        about = {"format_version": FORMAT_VERSION, "key": self.key, "part": part, "conditions": environment}
        content = b"".join(entries) + json.dumps(about, sort_keys=True).encode()
        self.path(part).write_atomically(content + hashlib.sha256(content).digest(), shared=True)
        return FilledPart(environment, True, _hashes(entries))

    def _check(self, part: int, examples: list[Example], offsets: np.ndarray) -> FilledPart | None:
        """Returns a stored part; or None if it is missing, damaged, or was made from other tokens."""
        try:
            whole = memoryview(self.path(part).read_bytes())
            content = whole[:-DIGEST_BYTES]
            about = json.loads(bytes(content[offsets[-1] :]))
        except (FileNotFoundError, ValueError):
            return None
        entries = [content[start:end] for start, end in pairwise(offsets)]
        if hashlib.sha256(content).digest() != whole[-DIGEST_BYTES:] or not all(map(belongs_to, examples, entries)):
            return None
        is_ours = (about["key"], about["part"]) == (self.key, part)
        return FilledPart(about["conditions"], False, _hashes(entries)) if is_ours else None

    def with_entries(self, examples: ExampleIndex, parts: Iterable[FilledPart]) -> ExampleIndex:
        """Returns some of its examples, with their entries in their `content`. `parts` are all of its own, in order."""
        hashes = np.frombuffer(bytes.fromhex("".join(part.hashes for part in parts)), "<u8").reshape(-1, 2)
        return replace(examples, content=examples.content ^ hashes[np.searchsorted(self.examples.rows, examples.rows)])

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


def _hashes(entries: Iterable[bytes | memoryview]) -> str:
    return "".join(hashlib.sha256(entry).hexdigest()[:32] for entry in entries)


def teacher_cache(
    distill: Distill,
    precision: str,
    pin: str,
    tokenizer: RowTokenizer,
    index: SplitIndex,
    ends: tuple[int, ...],
    has_4_bit_experts: bool = False,
    stage_starts: tuple[int, ...] = (),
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
    if stage_starts:
        key["stage_starts"] = list(stage_starts)
    if index.images:
        key["processor"] = digest(tokenizer.processors[-1])
    if ends:
        key["ends"] = list(ends)
    if tokenizer.whole_pairs:
        key["pair_tokens"] = "whole"
    if CHAT in index.kinds:
        key["rules"] = CHAT_MASKS
    return TeacherCache(locate(distill.cache).absolute(), key, format, index.examples, stage_starts)

"""Indexes a split's examples by length and hash, and checks for overlength rows, repeated ids and leaks."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from truetune.data.examples import Example, ExampleImage
from truetune.data.manifest import Manifests
from truetune.data.prefixes import telling
from truetune.data.rows import TEXT, Row
from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.data.tokenize.tables import HASHES, INDEX_SCHEMA, KINDS, encode_rows, example_of, id_hash, images_of
from truetune.errors import ManifestError, quote
from truetune.job.schema import Data

EMPTY = -1  # in place of an example's position: a slot of the plan that trains on nothing


@dataclass(frozen=True)
class ExampleIndex:
    """The accepted examples of one split, as parallel arrays in file order."""

    rows: np.ndarray  # each example's position in the token tables
    lengths: np.ndarray  # in tokens; for a preference pair, of its longer sequence
    supervised: np.ndarray  # how many tokens are supervised
    marks: np.ndarray  # [N, depths]: hashes of each example's prefixes (see prefixes.py)
    other_lengths: np.ndarray  # the tokens that a pair's shorter answer adds, or a GRPO group's other answers
    rejected: np.ndarray  # the supervised tokens of a pair's rejected answer
    content: np.ndarray  # uint64[N, 2]: a hash of all that a worker gets of each example
    first_image: np.ndarray  # uint64: a hash of each example's first image, or 0

    @property
    def tokens(self) -> np.ndarray:
        """How many tokens each example has, with a pair's prompt counted once."""
        return self.lengths + self.other_lengths

    def __len__(self) -> int:
        return len(self.rows)

    def content_of(self, positions: np.ndarray) -> bytes:
        """Returns bytes that stand for some examples, and for all else that decides how they are packed."""
        content = self.content[positions].tobytes()
        openings = [mark for mark in self.marks[positions, 0].tolist() if mark] if self.marks.size else []
        if len(set(openings)) == len(openings):
            return content
        # Examples that begin alike are sorted by their marks, and how many they have follows from the whole split.
        return content + np.count_nonzero(self.marks[positions], axis=1).tobytes()

    def take(self, positions: np.ndarray) -> "ExampleIndex":
        """Returns the examples that `positions` selects: an array of indices, or a boolean mask."""
        return ExampleIndex(*(column[positions] for column in vars(self).values()))

    def with_answers(self, count: int, most_tokens: int, context: int | None) -> "ExampleIndex":
        """Returns this index of prompts with the lengths that they have with `count` answers of the greatest length.

        An answer has at most `most_tokens` tokens, and must fit in the model's `context` after its prompt.
        """
        # A prompt's last token is a placeholder for the answer, and an answer's last token is never fed in: hence 2.
        room = np.clip((context or 2**31) + 2 - self.lengths, 1, most_tokens)
        return replace(self, lengths=self.lengths - 1 + room, supervised=count * room, other_lengths=(count - 1) * room)


@dataclass(frozen=True)
class SplitIndex:
    """What the driver knows of one split: its accepted examples, its overlength rows and each row's hashes."""

    manifests: Manifests
    examples: ExampleIndex
    kinds: list[str]  # the schema versions of its rows, where a preference row counts as a pair or a conversation
    rejections: list[str]  # a line of rejections.jsonl for each overlength row
    line_starts: np.ndarray  # the position of each line's first example in the token tables
    id_hashes: np.ndarray  # the three arrays of hashes have an entry for each manifest row
    prompt_hashes: np.ndarray  # by `subject_hash`, so a row's images stand for its prompt
    example_hashes: np.ndarray
    questions: pa.ChunkedArray  # each prompt's `Question` as JSON, where the model writes its own answers
    # The positions of the training placeholders in the token tables. A plan gives each a slot, as it does an example.
    forgotten: np.ndarray
    # Each image of the accepted examples, with the position of the first that has it. It may have several paths.
    images: list[tuple[ExampleImage, int]]
    thumbs: np.ndarray  # for each position in the token tables: 1 for a good answer, -1 for a bad one, and else 0

    @property
    def counts(self) -> list[int]:
        """The number of accepted examples in each manifest."""
        return self._in_each_manifest(self.examples.rows)

    @property
    def slot_counts(self) -> list[int]:
        """The number of accepted examples and of placeholders in each manifest."""
        return np.add(self.counts, self._in_each_manifest(self.forgotten)).tolist()

    @property
    def slots(self) -> np.ndarray | None:
        """In file order, each example's position in `examples`, and EMPTY for each placeholder; or None with none."""
        if not len(self.forgotten):
            return None
        return np.insert(np.arange(len(self.examples)), np.searchsorted(self.examples.rows, self.forgotten), EMPTY)

    def _in_each_manifest(self, positions: np.ndarray) -> list[int]:
        """Returns how many of these sorted positions in the token tables are in each manifest."""
        firsts = self.line_starts[np.cumsum([0, *(manifest.rows for manifest in self.manifests.each[:-1])])]
        return np.diff(np.searchsorted(positions, firsts), append=len(positions)).tolist()

    @property
    def balance(self) -> tuple[int, int]:
        """The numbers of accepted examples that are marked good, and of those that are marked bad."""
        thumbs = self.thumbs[self.examples.rows]
        return int((thumbs > 0).sum()), int((thumbs < 0).sum())

    def row_at(self, row: int) -> Row:
        """Reads and parses one manifest row. Rows count from 0, across the split's manifests."""
        return next(self.rows_at([row]))

    def rows_at(self, rows: Iterable[int]) -> Iterator[Row]:
        """Reads and parses the manifest rows with these numbers."""
        return self.manifests.parsed(rows)

    def example_at(self, position: int, tokenizer: RowTokenizer) -> Example:
        """Reads and tokenises the example that is at `position` in the token tables."""
        row = self.row_of(position)
        [token_rows] = encode_rows([self.row_at(row)], tokenizer)
        return example_of(token_rows[position - self.line_starts[row]])

    def row_of(self, position: int) -> int:
        """Returns the manifest row that the example at `position` in the token tables came from."""
        return int(np.searchsorted(self.line_starts, position, side="right")) - 1

    def where(self, position: int) -> str:
        """Returns the file and line of the example at `position` in the token tables, for an error message."""
        return self.manifests.where(self.row_of(position))


def build_index(manifests: Manifests, tables: Iterable[pa.Table], data: Data) -> SplitIndex:
    """Builds and checks a split's index from the token tables of its chunks, given in file order."""
    table = pa.concat_tables(table.select(INDEX_SCHEMA.names) for table in tables)
    lengths = table["length"].to_numpy().astype(np.int64)
    line_starts = np.flatnonzero(table["starts_line"].to_numpy())
    marks = telling(_as_bytes_array(table["marks"]).view("<u4").reshape(len(table), -1))
    for end in reversed(manifests.stage_ends):  # so that a later stage can't change the packs of an earlier one
        if end < len(manifests.each):
            earlier = marks[: line_starts[sum(manifest.rows for manifest in manifests.each[:end])]]
            earlier[:, telling(earlier).shape[1] :] = 0
    every = ExampleIndex(
        rows=np.arange(len(table)),
        lengths=lengths,
        supervised=table["supervised_count"].fill_null(0).to_numpy().astype(np.int64),
        marks=marks,
        other_lengths=table["other_length"].fill_null(0).to_numpy(),
        rejected=table["rejected_count"].fill_null(0).to_numpy(),
        content=_as_bytes_array(table["content"]).view("<u8").reshape(-1, 2),
        first_image=table["first_image"].fill_null(0).to_numpy(),
    )
    is_accepted = (lengths > 0) & (lengths <= data.max_seq_len)
    id_hashes, prompt_hashes, example_hashes = (_as_bytes_array(table[name])[line_starts] for name in HASHES)
    index = SplitIndex(
        manifests,
        every.take(is_accepted),
        [KINDS[kind] for kind in np.unique(table["kind"].drop_null().to_numpy())],
        table["rejection"].drop_null().to_pylist(),
        line_starts,
        id_hashes,
        prompt_hashes,
        example_hashes,
        table["question"].filter(is_accepted).drop_null(),
        np.flatnonzero((lengths == 0) & (manifests.split == "train")),
        _distinct_images(table["images"]),
        2 * table["good"].fill_null(False).to_numpy().astype(np.int8) - table["good"].is_valid().to_numpy(),
    )
    _refuse_repeated_ids(index)
    if not lengths.any():
        raise ManifestError(f"{manifests}: every row has been forgotten. Name a manifest that has some.")
    if index.rejections and (data.overlength == "error" or not index.examples):
        row = int(np.argmax(lengths > data.max_seq_len))
        other_fix = ", or set data.overlength to exclude" if index.examples else ""
        raise ManifestError(
            f"{index.where(row)}: the row is {lengths[row]:,} tokens, over data.max_seq_len "
            f"({data.max_seq_len}); {len(index.rejections):,} of {len(line_starts):,} rows are overlength. "
            f"Raise data.max_seq_len to {lengths.max()}{other_fix}."
        )
    return index


def _distinct_images(column: pa.ChunkedArray) -> list[tuple[ExampleImage, int]]:
    found: dict[tuple[str, str], tuple[ExampleImage, int]] = {}
    for position in np.flatnonzero(column.is_valid().to_numpy()).tolist():
        for image in images_of(column[position].as_py()):
            found.setdefault((image.sha256, image.path), (image, position))
    return list(found.values())


def refuse_leaks(train: SplitIndex, val: SplitIndex) -> None:
    """Raises ManifestError if a validation row has the id or the whole content of a training row."""
    for what, in_train, in_val in (
        ("id", train.id_hashes, val.id_hashes),
        ("example", train.example_hashes, val.example_hashes),
    ):
        leaked = np.flatnonzero(np.isin(in_val, in_train) & (in_val != b""))  # a placeholder's hashes are zeros
        if len(leaked):
            row = int(leaked[0])
            other = int(np.argmax(in_train == in_val[row]))
            found = val.row_at(row)
            thing = f"id {quote(found.id)} is" if what == "id" else _content_in_words(found)
            raise ManifestError(
                f"{val.manifests.where(row)}: {thing} also in {train.manifests.where(other)} "
                f"({len(leaked):,} such in all). Keep each {what} in one manifest only."
            )


def _content_in_words(row: Row) -> str:
    """Returns the subject and verb for a message about a row's content, such as "the conversation is"."""
    if row.is_prompt:
        return "the prompt is"
    if row.rejected:
        return "the prompt and both answers are"
    if row.conversation:
        return "the conversation is"
    return "the text is" if row.prompt is None else "the prompt and target are"


def without_seen_prompts(val: SplitIndex, prompts: np.ndarray) -> tuple[SplitIndex, int]:
    """Returns the validation split without the rows whose prompt hash is in `prompts`, and the number left out."""
    lines = np.searchsorted(val.line_starts, val.examples.rows, side="right") - 1
    is_seen = np.isin(val.prompt_hashes, prompts)[lines]
    return replace(val, examples=val.examples.take(~is_seen)), len(np.unique(lines[is_seen]))


def prompts_by_id(index: SplitIndex) -> Callable[[str], Hashable]:
    """Returns a function from an example's id to a key that is equal for examples with the same prompt.

    Plain text has no prompts, so each of its windows gets a key of its own.
    """
    if index.kinds == [TEXT]:
        return str
    prompts = dict(zip(index.id_hashes.tolist(), index.prompt_hashes.tolist(), strict=True))

    def prompt_of(example: str) -> Hashable:
        rows = (example, example.rpartition("#")[0])  # a row's later examples are id#2 and so on
        hashes = (id_hash(row).rstrip(b"\0") for row in rows)  # the arrays drop a hash's trailing zero bytes
        return next((prompts[each] for each in hashes if each in prompts), example)

    return prompt_of


def _as_bytes_array(column: pa.ChunkedArray) -> np.ndarray:
    """Returns a column of fixed-size binary values as a NumPy array of byte strings."""
    array = column.combine_chunks()
    width = column.type.byte_width
    return np.frombuffer(array.buffers()[1], f"S{width}", len(array), width * array.offset)


def _refuse_repeated_ids(index: SplitIndex) -> None:
    _, firsts, groups = np.unique(index.id_hashes, return_index=True, return_inverse=True)
    repeats = np.flatnonzero((firsts[groups] != np.arange(len(groups))) & (index.id_hashes != b""))
    if len(repeats):
        row = int(repeats[0])
        manifest, _ = index.manifests.locate(row)
        first_manifest, line = index.manifests.locate(int(firsts[groups[row]]))
        earlier = fix = ""
        if manifest is not first_manifest:
            earlier = f" of {first_manifest.path}"
            fix = ", as `data import --id-prefix` does"
        raise ManifestError(
            f"{index.manifests.where(row)}: id {quote(index.row_at(row).id)} is already on line {line}{earlier}. "
            f"Give each row its own id{fix}."
        )

"""Indexes a split's examples by length and hash, and checks for overlength rows, repeated ids and leaks."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from truetune.data.examples import Example
from truetune.data.manifest import Manifests
from truetune.data.prefixes import telling
from truetune.data.rows import TEXT, Row, parse_row
from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.data.tokenize.tables import INDEX_SCHEMA, KINDS, encode_rows, example_of, id_hash
from truetune.errors import ManifestError, quote
from truetune.job.schema import Data


@dataclass(frozen=True)
class ExampleIndex:
    """The accepted examples of one split, as parallel arrays in file order."""

    rows: np.ndarray  # each example's position in the token tables
    lengths: np.ndarray
    supervised: np.ndarray
    marks: np.ndarray  # [N, depths]: hashes of each example's prefixes (see prefixes.py)
    other_lengths: np.ndarray  # the tokens of a pair's other answer, or of a group's other answers
    rejected: np.ndarray  # the supervised tokens of a pair's rejected answer

    @property
    def tokens(self) -> np.ndarray:
        """How many tokens each example has, with a pair's prompt counted once."""
        return self.lengths + self.other_lengths

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, positions: np.ndarray) -> "ExampleIndex":
        return ExampleIndex(*(column[positions] for column in vars(self).values()))

    def with_answers(self, count: int, most_tokens: int, context: int | None) -> "ExampleIndex":
        """Returns prompts as they would be with `count` answers each, all as long as they may be."""
        room = np.clip((context or 2**31) + 2 - self.lengths, 1, most_tokens)
        return replace(self, lengths=self.lengths - 1 + room, supervised=count * room, other_lengths=(count - 1) * room)


@dataclass(frozen=True)
class SplitIndex:
    """What the driver knows of one split: its accepted examples, its overlength rows and each row's hashes."""

    manifests: Manifests
    examples: ExampleIndex
    kinds: list[str]  # the schema versions of its rows, where a preference row counts as a pair or a conversation
    rejections: list[str]
    line_starts: np.ndarray  # the position of each line's first example in the token tables
    id_hashes: np.ndarray  # this and the next two, for each line
    prompt_hashes: np.ndarray
    example_hashes: np.ndarray
    questions: pa.ChunkedArray  # each prompt's `Question` as JSON, where the model writes its own answers

    @property
    def counts(self) -> list[int]:
        """The number of accepted examples in each manifest."""
        firsts = self.line_starts[np.cumsum([0, *(manifest.rows for manifest in self.manifests.each[:-1])])]
        return np.diff(np.searchsorted(self.examples.rows, firsts), append=len(self.examples)).tolist()

    def row_at(self, row: int) -> Row:
        return next(self.rows_at([row]))

    def rows_at(self, rows: Iterable[int]) -> Iterator[Row]:
        return (parse_row(line, self.manifests.split) for line in self.manifests.lines(rows))

    def example_at(self, position: int, tokenizer: RowTokenizer) -> Example:
        """Reads and tokenises the example that is at `position` in the token tables."""
        row = self.row_of(position)
        [token_rows] = encode_rows([self.row_at(row)], tokenizer)
        return example_of(token_rows[position - self.line_starts[row]])

    def row_of(self, position: int) -> int:
        """Returns the manifest row that the example at `position` in the token tables came from."""
        return int(np.searchsorted(self.line_starts, position, side="right")) - 1

    def where(self, position: int) -> str:
        return self.manifests.where(self.row_of(position))


def build_index(manifests: Manifests, tables: Iterable[pa.Table], data: Data) -> SplitIndex:
    """Builds and checks a split's index from the token tables of its chunks, given in file order."""
    table = pa.concat_tables(table.select(INDEX_SCHEMA.names) for table in tables)
    lengths = table["length"].to_numpy().astype(np.int64)
    marks = telling(_as_bytes_array(table["marks"]).view("<u4").reshape(len(table), -1))
    supervised, *of_pairs = (
        table[name].fill_null(0).to_numpy() for name in ("supervised_count", "other_length", "rejected_count")
    )
    every = ExampleIndex(np.arange(len(table)), lengths, supervised.astype(np.int64), marks, *of_pairs)
    line_starts = np.flatnonzero(table["starts_line"].to_numpy())
    id_hashes, prompt_hashes, example_hashes = (
        _as_bytes_array(table[name])[line_starts] for name in ("id_hash", "prompt_hash", "example_hash")
    )
    index = SplitIndex(
        manifests,
        every.take(lengths <= data.max_seq_len),
        [KINDS[kind] for kind in np.unique(table["kind"].to_numpy())],
        table["rejection"].drop_null().to_pylist(),
        line_starts,
        id_hashes,
        prompt_hashes,
        example_hashes,
        table["question"].filter(lengths <= data.max_seq_len).drop_null(),
    )
    _refuse_repeated_ids(index)
    if index.rejections and (data.overlength == "error" or not index.examples):
        row = int(np.argmax(lengths > data.max_seq_len))
        other_fix = ", or set data.overlength to exclude" if index.examples else ""
        raise ManifestError(
            f"{index.where(row)}: the row is {lengths[row]:,} tokens, over data.max_seq_len "
            f"({data.max_seq_len}); {len(index.rejections):,} of {len(line_starts):,} rows are overlength. "
            f"Raise data.max_seq_len to {lengths.max()}{other_fix}."
        )
    return index


def refuse_leaks(train: SplitIndex, val: SplitIndex) -> None:
    for what, ours, theirs in (
        ("id", train.id_hashes, val.id_hashes),
        ("example", train.example_hashes, val.example_hashes),
    ):
        leaked = np.flatnonzero(np.isin(theirs, ours))
        if len(leaked):
            row = int(leaked[0])
            other = int(np.argmax(ours == theirs[row]))
            found = val.row_at(row)
            content = "the text is" if found.prompt is None else "the prompt and target are"
            content = "the conversation is" if found.conversation else content
            content = "the prompt and both answers are" if found.rejected else content
            content = "the prompt is" if found.is_prompt else content
            thing = f"id {quote(found.id)} is" if what == "id" else content
            raise ManifestError(
                f"{val.manifests.where(row)}: {thing} also in {train.manifests.where(other)} "
                f"({len(leaked):,} such in all). Keep each {what} in one manifest only."
            )


def without_seen_prompts(val: SplitIndex, prompts: np.ndarray) -> tuple[SplitIndex, int]:
    """Returns the validation split without the rows whose prompt's hash is in `prompts`, and how many those are."""
    lines = np.searchsorted(val.line_starts, val.examples.rows, side="right") - 1
    is_seen = np.isin(val.prompt_hashes, prompts)[lines]
    return replace(val, examples=val.examples.take(~is_seen)), len(np.unique(lines[is_seen]))


def prompts_by_id(index: SplitIndex) -> Callable[[str], Hashable]:
    """Returns a function from an example's id to its prompt's hash. Each window of a text counts by itself."""
    if index.kinds == [TEXT]:
        return str
    prompts = dict(zip(index.id_hashes.tolist(), index.prompt_hashes.tolist(), strict=True))

    def prompt_of(example: str) -> Hashable:
        rows = (example, example.rpartition("#")[0])  # a row's later examples are id#2 and so on
        hashes = (id_hash(row).rstrip(b"\0") for row in rows)  # as NumPy gives them
        return next((prompts[each] for each in hashes if each in prompts), example)

    return prompt_of


def _as_bytes_array(column: pa.ChunkedArray) -> np.ndarray:
    array, width = column.combine_chunks(), column.type.byte_width
    return np.frombuffer(array.buffers()[1], f"S{width}", len(array), width * array.offset)


def _refuse_repeated_ids(index: SplitIndex) -> None:
    _, firsts, groups = np.unique(index.id_hashes, return_index=True, return_inverse=True)
    repeats = np.flatnonzero(firsts[groups] != np.arange(len(groups)))
    if len(repeats):
        row = int(repeats[0])
        (again, _), (first, line) = map(index.manifests.locate, (row, int(firsts[groups[row]])))
        earlier, fix = ("", "") if again is first else (f" of {first.path}", ", as `data import --id-prefix` does")
        raise ManifestError(
            f"{index.manifests.where(row)}: id {quote(index.row_at(row).id)} is already on line {line}{earlier}. "
            f"Give each row its own id{fix}."
        )

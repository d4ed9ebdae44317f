"""Converts the rows of a user's files to validated manifest rows with stable ids."""

import copy
import hashlib
import io
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any, TextIO

from truetune.data.images.parts import image_parts
from truetune.data.importing.cells import CellOptions, Cells
from truetune.data.importing.fields import MissingField, Template, as_text, key_in, names_in, spread
from truetune.data.importing.images import COLUMNS, ImageFinder, ImageOptions, sources_in, with_images
from truetune.data.importing.joining import joined, separator_for
from truetune.data.importing.labels import LabelCounts
from truetune.data.importing.layouts import AlreadyManifest, Chats, Fields, NamedColumns, Pairs, Prompts
from truetune.data.importing.preferences import Preferences
from truetune.data.importing.readers.formats import format_of, read_source_rows
from truetune.data.importing.recognition import Layout, prompt_template, recognise
from truetune.data.importing.row_marks import RowMarks
from truetune.data.importing.shards import SPLIT_WORDS, says_split, split_named
from truetune.data.importing.source_row import Notes, ReadOptions, SourceFile, SourceRow, Unreadable
from truetune.data.importing.thumbs import as_feedback, known_column, paired
from truetune.data.manifest import MAX_ROW_BYTES
from truetune.data.rows import DERIVED_SPLITS, Row, parse_row
from truetune.data.strict_json import RowError, canonical
from truetune.errors import InputError, quote
from truetune.job.schema import Split

SAMPLE = 100  # how many of a file's first rows decide its layout
ROWS_AHEAD = 50_000  # how far past --limit other labels are looked for


@dataclass(frozen=True)
class ImportOptions:
    reading: ReadOptions = field(default_factory=ReadOptions)
    cells: CellOptions = field(default_factory=CellOptions)
    prompt: str | None = None
    target: str | None = None
    text: str | None = None
    messages: str | None = None
    as_chat: bool = False
    id_prefix: str = ""
    drop_duplicates: bool = False
    limit: int | None = None
    chosen: str | None = None
    rejected: str | None = None
    kept: tuple[str, ...] = ()  # columns that go into the metadata
    separator: str | None = None  # ends each prompt that is text; None adds a line break where one is needed
    images: ImageOptions = field(default_factory=ImageOptions)
    feedback: str | None = None  # the column of thumbs
    pairs: bool = False  # whether good and bad answers to one prompt become preference rows

    @property
    def is_held_out(self) -> bool:
        """Whether --split names a test split, whose rows are for evaluation alone."""
        return split_named(self.reading.split or "") == "test"

    def named_layout(self) -> NamedColumns | Chats | Preferences | Prompts | None:
        """Returns the layout that the flags describe, or None if they name no column."""
        if self.chosen is not None or self.rejected is not None:
            if self.chosen is None or self.rejected is None or self.target or self.text or self.messages:
                raise InputError("--chosen and --rejected go together, with any --prompt. Leave out other columns.")
            answers = Template.parse("--chosen", self.chosen), Template.parse("--rejected", self.rejected)
            return Preferences(Template.parse("--prompt", self.prompt) if self.prompt else None, *answers, self.as_chat)
        is_pair = self.prompt is not None or self.target is not None
        if self.text is not None:
            if is_pair or self.as_chat or self.messages:
                raise InputError("--text makes rows of plain text. Leave out --prompt, --target, --chat and --system.")
            return NamedColumns(None, Template.parse("--text", self.text))
        if self.messages:
            if is_pair:
                raise InputError("--messages names whole conversations. Leave out --prompt and --target.")
            return Chats("conversations", self.messages)
        if not is_pair:
            return None
        if self.prompt is None:
            raise InputError("--prompt and --target go together. Pass both, or --text for plain text.")
        if self.target is None:
            return Prompts(Template.parse("--prompt", self.prompt), self.as_chat)
        prompt, target = Template.parse("--prompt", self.prompt), Template.parse("--target", self.target)
        return NamedColumns(prompt, target, self.as_chat)


class Conversion:
    """A one-pass iterator of the files' manifest rows. An unusable row is listed in `skipped`, or else is an error."""

    def __init__(
        self, files: Sequence[SourceFile], options: ImportOptions, notes: Notes, skipped: TextIO | None
    ) -> None:
        self._files, self._options, self._notes, self._skipped = files, options, notes, skipped
        self._seen, self._own_ids = Counter[bytes](), set[str]()
        self.duplicates = self.left_out = 0
        self.has_preferences = self.has_prompts = self.has_feedback = self._is_full = False
        self.places: dict[str, str] = {}  # where each row is in its file, by its id
        self.is_cut_short = False  # whether --limit left rows out
        self.layouts: dict[SourceFile, Layout] = {}  # of the files that have been read
        self.separators: dict[SourceFile, str | None] = {}  # what their prompts were given
        self.images = ImageFinder(options.images)

    def __iter__(self) -> Iterator[Row]:
        rows = (row for file in self._files for row in self._rows_of(file))
        taken = islice(rows, self._options.limit)
        yield from paired(taken, self._options.id_prefix, self._notes) if self._options.pairs else taken
        self._is_full = True
        try:
            next(rows, None)  # which only finds whether there is more
        except InputError:
            self.is_cut_short = True
        if not self.layouts:
            split = self._options.reading.split
            within = f" of the split {quote(split)}" if split else ""
            raise InputError(f"{self._files[0]}: holds no rows{within}. Check the file.")

    @property
    def prompt_template(self) -> str | None:
        """The text around the first file's prompts, with the columns' names in braces, if there is any."""
        file, layout = next(iter(self.layouts.items()))
        template, separator = prompt_template(layout), self.separators[file]
        if not separator or not isinstance(layout, NamedColumns | Pairs | Preferences | Prompts) or layout.as_chat:
            return template
        return (template or "{prompt}") + separator

    def labels_ahead(self) -> LabelCounts:
        """Counts the labels of the rows up to --limit, and of those that follow."""
        ahead = replace(self._options, limit=(self._options.limit or 0) + ROWS_AHEAD)
        ahead = replace(ahead, images=replace(ahead.images, folder=None, fetches=False))
        return LabelCounts(_until_a_fault(Conversion(self._files, ahead, Notes(), io.StringIO())))

    def _rows_of(self, file: SourceFile) -> Iterator[Row]:
        if self._is_full:
            self.is_cut_short = True
            return
        named = self._options.named_layout()
        source_rows = self._source_rows(file, tuple(named.fields) if named else ())
        if not (sample := list(islice(source_rows, SAMPLE))):
            self._notes.warn("empty", f"{file} holds no rows.")
            return
        layout = self._choose_layout(file, sample, named, self._options.as_chat)
        if image_columns := self._image_columns(file, sample, layout):
            layout = self._choose_layout(file, sample, replace(self._options, as_chat=True).named_layout(), True)
        self.layouts[file] = layout
        thumbs = self._options.feedback
        if not thumbs and isinstance(layout, Chats | Pairs) and (self._options.pairs or not self._skipped):
            thumbs = known_column([each.values for each in sample])  # with --skipped, only the good rows are wanted
        options, first = self._cell_options(file, sample), [item for each in sample for item in _expand(each, layout)]
        marks = RowMarks(str(file), [each.values for each in first], layout, options.ignored)
        separator = self.separators[file] = separator_for(layout, first, options, self._options.separator)
        for source_row in chain(first, (item for each in source_rows for item in _expand(each, layout))):
            if self._is_full:
                self.is_cut_short = True
                return
            try:
                row = self._row(source_row, layout, separator, options, marks, image_columns, thumbs, file)
                if not self._assign_id(row):
                    continue
            except RowError as error:
                fix = " Add it or delete the row." if isinstance(error, MissingField) else ""
                self._refuse(file, source_row, f"{error}{fix}")
                continue
            self.places[row.fields["id"]] = f"{file} {source_row.where}"
            self.has_preferences |= bool(row.rejected) or self._options.pairs
            self.has_feedback |= row.good is not None and not self._options.pairs
            self.has_prompts |= row.is_prompt
            yield row

    def _source_rows(self, file: SourceFile, named: tuple[str, ...]) -> Iterator[SourceRow]:
        """Yields the file's rows without the columns that are ignored, and without those of another split."""
        ignored = self._options.cells.ignored - {name.casefold() for name in self._options.kept}
        wanted = self._options.reading.split
        for each in read_source_rows(file, replace(self._options.reading, named=named), self._notes):
            if ignored:
                kept = {key: value for key, value in each.values.items() if key.strip().casefold() not in ignored}
                each = each._replace(values=kept)
            own = wanted and each.values.get(key_in(each.values, "split") or "")
            if wanted and not own and not _is_of_split(file, each, wanted):
                raise InputError(
                    f"{file} {each.where}: neither the file's name nor a split column says that the row is of "
                    f"{quote(wanted)}. Correct --split, or leave it out."
                )
            if not own or _split_word(own) == _split_word(wanted):
                yield each

    def _cell_options(self, file: SourceFile, sample: list[SourceRow]) -> CellOptions:
        """Decides from a file's first rows whether --system is a column's name or a text."""
        options = self._options.cells
        if not (text := options.system):
            return options
        name = text.removeprefix("{").removesuffix("}").strip().casefold()
        if any(str(key).strip().casefold() == name for each in sample for key in each.values):
            return replace(options, system_is_column=True)
        if len(text.split()) == 1 and not text.startswith("{"):
            self._notes.warn("system word", f"{file} has no column {quote(text)}, so that word is the system prompt.")
        return options

    def _image_columns(self, file: SourceFile, sample: list[SourceRow], layout: Layout) -> list[str]:
        """Returns the columns of --image; or else an image folder's `file_name`, or a known kind of file's own."""
        if self._options.images.columns:
            return list(self._options.images.columns)
        is_known = isinstance(layout, Chats | Pairs) or (isinstance(layout, Preferences) and layout.is_known)
        names = ("file_name", "file_names") if file.name.startswith("metadata.") else COLUMNS if is_known else ()
        return [name for name in names if any(each.values.get(key_in(each.values, name) or "") for each in sample)]

    def _with_images(self, fields: Fields, cells: Cells, columns: list[str], file: SourceFile) -> Fields:
        """Returns the fields with each image as a part whose path is absolute."""
        cells_of = cells.field if self._options.images.columns else cells.get
        sources = [source for name in columns for source in sources_in(cells_of(name))]
        found = [[self.images.part(each, file.path.parent) for each in some] for some in (cells.inline_images, sources)]
        return with_images(fields, *found) if sources or cells.has_image_parts else fields

    def _row(
        self,
        source_row: SourceRow,
        layout: Layout,
        separator: str | None,
        options: CellOptions,
        marks: RowMarks,
        image_columns: list[str],
        thumbs: str | None,
        file: SourceFile,
    ) -> Row:
        if source_row.fault:
            raise RowError(source_row.fault)
        cells = Cells(source_row.values, options, self._notes)
        try:
            fields = layout.row(cells)
        except RowError:
            marks.refuse_withdrawn(cells)
            raise
        if not isinstance(layout, AlreadyManifest):
            fields = self._with_images(fields, cells, image_columns, file)
        fields = joined(fields, separator)
        if thumbs:
            fields = as_feedback(fields, thumbs, cells.field(thumbs))
        read = set(cells.routes)
        kept = {name: cells.field(name) for name in self._options.kept}
        marks.check(cells, fields, read)
        row = _validate(fields, cells, kept, self._options.is_held_out, file)
        self._notes.unused.update(map(str, source_row.values.keys() - cells.read))
        return row

    def _choose_layout(
        self, source: SourceFile, sample: list[SourceRow], named: Layout | None, as_chat: bool
    ) -> Layout:
        readable = [source_row.values for source_row in sample if source_row.values]
        if not readable:
            raise InputError(f"{source} {sample[0].where}: {sample[0].fault or 'the row is empty. Fill it in.'}")
        try:
            layout = named or recognise(readable, as_chat)
        except RowError as error:
            raise InputError(f"{source}: {error}") from None
        causes = [_missing_field(layout, values, self._options.cells) for values in readable] if layout else []
        if layout and not all(causes):
            return layout
        names = list(dict.fromkeys(name for values in readable for name in names_in(values)))
        listed = ", ".join(map(quote, names[:40])) + (", ..." if len(names) > 40 else "")
        is_table = format_of(source, self._options.reading) in ("csv", "tsv", "xlsx")
        hint = " If the header is lower in the file, pass --header-line." if is_table else ""
        raise InputError(
            f"{source}: {causes[0] if causes else 'it is not a kind of file that is known by its columns.'} "
            f"The columns are {listed}. Name them with --prompt and --target, --messages or --text; "
            f"or, for preference pairs, with --prompt, --chosen and --rejected.{hint}"
        )

    def _assign_id(self, row: Row) -> bool:
        """Sets the row's id, and returns whether to keep the row.

        A new id is a hash of the content, so it survives adding or moving rows and saving the file in another format.
        """
        content = {key: value for key, value in row.fields.items() if key not in ("id", "metadata")}
        if row.image_paths:  # which may move too
            for part in image_parts(content := copy.deepcopy(content)):
                del part["path"]
        digest = hashlib.sha256(canonical(content)).digest()[:8]
        self._seen[digest] += 1
        count = self._seen[digest]
        if count > 1:
            self.duplicates += 1
            if self._options.drop_duplicates:
                return False
        if row.id in self._own_ids:
            raise RowError(f"id {quote(row.id)} is on an earlier line. Give each row its own id.")
        if row.id != "?":
            self._own_ids.add(row.id)
            name = row.id
        else:
            name = f"{digest.hex()}-{count}" if count > 1 else digest.hex()
        row.fields["id"] = self._options.id_prefix + name
        return True

    def _refuse(self, file: SourceFile, source_row: SourceRow, cause: str) -> None:
        if self._skipped is None:
            raise InputError(
                f"{file} {source_row.where}: {cause} To leave out and list such rows, pass --skipped FILE."
            )
        self.left_out += 1
        which = {"file": str(file)} if len(self._files) > 1 else {}
        self._skipped.write(json.dumps({"place": source_row.where, "cause": cause} | which) + "\n")


def _until_a_fault(rows: Conversion) -> Iterator[Row]:
    with suppress(InputError):
        yield from rows


def _split_word(name: object) -> str:
    word = str(name).strip().casefold()
    return SPLIT_WORDS.get(word, word)


def _is_of_split(file: SourceFile, row: SourceRow, split: str) -> bool:
    """Returns whether a row with no split column is of `split`. Any rows may be taken for training, or for a test."""
    is_wrapped = row.where.endswith(f" of {quote(split)}")
    if _split_word(split) == "validation" and file.is_loose and not says_split(file.name, "train"):
        return True  # as with eval.jsonl
    return _split_word(split) in ("train", "test") or file.is_listed or is_wrapped or says_split(file.label, split)


def _expand(source_row: SourceRow, layout: Layout) -> list[SourceRow]:
    """Returns one row for each item of an array that a named field passes through, or else just the row itself."""
    if source_row.fault or not isinstance(layout, NamedColumns | Prompts):
        return [source_row]
    try:
        items = list(spread(source_row.values, layout.fields))
    except RowError as error:
        return [source_row._replace(fault=str(error))]
    if len(items) == 1:
        return [SourceRow(source_row.where, items[0])]
    return [SourceRow(f"{source_row.where}, entry {number}", item) for number, item in enumerate(items, 1)]


def _missing_field(layout: Layout, values: dict[str, Any], options: CellOptions) -> str | None:
    """Returns the error message if the row lacks a field that the layout reads."""
    first = _expand(SourceRow("", values), layout)[0]
    try:
        if not first.fault:
            layout.row(Cells(first.values, options, Notes()))
    except RowError as error:
        return str(error) if isinstance(error, MissingField) else None
    return None


def _validate(fields: Fields, cells: Cells, kept: dict[str, Any], is_held_out: bool, file: SourceFile) -> Row:
    """Adds the metadata and parses the result as a manifest row. Its id is "?" unless it brings its own."""
    row = {"schema_version": fields.get("schema_version"), "id": "?"} | fields
    held_out = {"source_split": "test"} if is_held_out else {}
    if metadata := kept | _metadata(cells, has_own_id="id" in fields) | held_out:
        row["metadata"] = metadata
    line = json.dumps(row, ensure_ascii=False, default=_text_of).encode(errors="backslashreplace")
    if len(line) > MAX_ROW_BYTES - 1024:
        raise RowError(f"the row is over {MAX_ROW_BYTES // 2**20} MiB, the limit. Shorten it.")
    derived = str(metadata.get("derived_split")).strip().casefold()
    split: Split | None = None if is_held_out else "val" if derived in DERIVED_SPLITS["val"] else "train"
    parsed = parse_row(line, split, file.path.parent)
    for part in image_parts(parsed.fields):  # those of a manifest that is imported again start at its own folder
        part["path"] = parsed.image_paths[part["sha256"]]
    return parsed


def _text_of(value: object) -> str:
    if isinstance(value, Unreadable):
        raise RowError(value.cause)
    return str(value)


def _metadata(cells: Cells, has_own_id: bool) -> dict[str, Any]:
    """Returns the row's metadata plus its original id and split, so that held-out rows can still be refused."""
    own = cells.get("metadata") if isinstance(cells.values.get("metadata"), dict) else {}
    taken = {"source_split": "split"} | ({} if has_own_id else {"source_id": "id"})
    found = {key: cells.get(column) for key, column in taken.items()}
    texts = {key: as_text(key, value) for key, value in found.items() if isinstance(value, str | int | float)}
    return {key: text for key, text in texts.items() if text} | own

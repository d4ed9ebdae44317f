"""Runs `truetune data import --add-to JOB`: checks new rows against a job's own, and adds their manifests to it."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from truetune.data.importing.source_row import Notes
from truetune.data.importing.writing import prompt_key
from truetune.data.manifest import open_manifest
from truetune.data.rows import Row, parse_row
from truetune.data.strict_json import RowError
from truetune.errors import InputError, quote
from truetune.job.additions import with_manifest, with_max_seq_len
from truetune.job.base_model import find_model
from truetune.job.document import read_text
from truetune.job.file import load_job
from truetune.job.pins import with_pin
from truetune.job.schema import ManifestPin, Split
from truetune.storage.location import locate


class GrowingJob:
    """A job that manifests are being added to. `outputs` are their paths, by the split that each is to join."""

    def __init__(self, path: Path, outputs: Mapping[Split, str], notes: Notes) -> None:
        self._path, self._outputs, self._notes = path, outputs, notes
        self._job, self._text = load_job(path), read_text(path)
        self._keys: dict[Split, str] = {}  # of the outputs that the job already names
        self._ids: dict[str, str] = {}  # the manifest of each of the job's rows
        self._kinds = set[str]()
        self.sides: dict[bytes, str] = {}  # the split of each of the job's prompts
        places = {locate(name).resolve(): split for split, name in outputs.items()}
        for split, pins in self._job.data.splits.items():
            for key, pin in pins.items():
                if (joins := places.get(locate(pin.path).resolve())) is None:
                    self._read(split, pin, key)
                elif joins == split:
                    self._keys[split] = key
                else:
                    raise InputError(f"--add-to: {pin.path} is already {key} in {path}. Choose another name.")

    def _read(self, split: Split, pin: ManifestPin, key: str) -> None:
        for chunk in open_manifest(split, pin, self._path, key).chunks:
            for number, line in enumerate(chunk.lines(), chunk.first_line):
                try:
                    row = parse_row(line, split)
                except RowError as error:
                    raise InputError(f"{pin.path} line {number}: {error}") from None
                if row.is_forgotten:
                    continue
                self._ids[row.id] = pin.path
                self._kinds.add(_kind(row))
                self.sides.setdefault(prompt_key(row), split)

    def checked(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yields the new rows, and refuses one that the job couldn't take beside its own."""
        for row in rows:
            if self._kinds and _kind(row) not in self._kinds:
                raise InputError(
                    f"--add-to: the new rows are {_kind(row)}, but those of {self._path} are {min(self._kinds)}. "
                    "Give them a job of their own."
                )
            if (id := row.fields["id"]) in self._ids:
                raise InputError(
                    f"--add-to: a row with the id {quote(id)} is already in {self._ids[id]}. "
                    "Check that this is another file; to keep both rows, pass --id-prefix TEXT."
                )
            side = self.sides.get(prompt_key(row))
            if side and side not in self._outputs and self._job.data.seen_prompts == "exclude":
                self._notes.warn(
                    "seen",
                    f"Some of the new prompts are in data.{side} too. The job won't validate on a prompt that it "
                    "trains on, and `truetune check` counts those.",
                )
            yield row

    def text(self, drafts: Mapping[Split, Path], hashes: Mapping[str, str], template: str | None) -> str:
        """Returns the job file with the manifests that are, for now, at `drafts`, and with room for their rows."""
        from truetune.preflight.model_info import read_model_info
        from truetune.preflight.starter import longest_row

        data, text = self._job.data, self._text
        pins = {split: ManifestPin(path=name, sha256=hashes[split]) for split, name in self._outputs.items()}
        for split, pin in pins.items():
            if not (key := self._keys.get(split)):
                text = with_manifest(text, self._path, split, pin)
            elif data.pins[key].sha256 != pin.sha256:
                text = with_pin(text, (*key.split("."), "sha256"), hashes[split], self._path)
        info = read_model_info(find_model(self._job.model), data.max_seq_len, self._job.lora, self._job.model.config)
        longest = longest_row(info.for_job(self._job), pins, drafts)
        if longest > data.max_seq_len and data.overlength == "error":
            if info.context and longest > info.context:
                advice = "That is more than the model was made for: set data.overlength to exclude."
            else:
                text, advice = with_max_seq_len(text, self._path, longest), "data.max_seq_len was raised to that."
            self._notes.warn("length", f"The longest new row is {longest:,} tokens. {advice}")
        if data.prompt_template not in (None, template):
            self._notes.warn(
                "template",
                f"The new prompts weren't made with the job's data.prompt_template, {quote(data.prompt_template)}, "
                "which is how the model will be asked.",
            )
        return text


def _kind(row: Row) -> str:
    return "preference pairs" if row.rejected else "prompts alone" if row.is_prompt else "examples to learn"

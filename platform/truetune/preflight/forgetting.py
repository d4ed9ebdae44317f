"""Writes the manifests and the job of a run that never saw some of another run's rows.

Each such row becomes one placeholder, whatever it held. Nothing that followed from the rows is carried over: the
defaults that the data decided are left out of the job again.
"""

import io
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from truetune.data.images.parts import moved
from truetune.data.manifest import Manifest, Manifests, open_manifests
from truetune.data.mixture import short_names
from truetune.data.origins import origins_of, remember_origins
from truetune.data.rows import PLACEHOLDER, Row, parse_row
from truetune.data.strict_json import canonical
from truetune.data.tokenize.tables import prompt_hash
from truetune.errors import InputError, counted, quote, refusing
from truetune.job.file import validated_job
from truetune.job.hashes import hash_file
from truetune.job.schema import Job
from truetune.preflight.candidates import rows_of
from truetune.runs.departures import refuse_departed
from truetune.runs.folder import RunFolder
from truetune.runs.record import RunRecord, earlier_record, read_record
from truetune.runs.verification import recorded_job
from truetune.storage.location import Location


@dataclass(frozen=True)
class Forgetting:
    """The job of the new run, and what its user should know."""

    job: Job
    holders: list[Location]  # the old run's manifests that have the rows
    same_prompt: list[str]  # the ids of rows that stay, and that have a forgotten row's prompt


def write_without(source: RunFolder, ids: Collection[str], output: RunFolder, keeps_copies: bool = False) -> Forgetting:
    """Writes `data/` and job.yaml into `output`. It may hold them already, from the same command.

    Unless it `keeps_copies`, it raises if a row that would stay is an exact copy of one to forget.
    """
    record = read_record(source)
    refuse_departed(source, record, "Run that program again without the rows, and with another output.")
    old, new = source.path.resolve(), output.path.resolve()
    if new.parts[: len(old.parts)] == old.parts and type(new) is type(old):
        raise InputError(f"--output: {output.path} is the old run, or is inside it. Name another folder.")
    output.path.check_writable("--output")
    job = recorded_job(record, source)
    with refusing(f"{source.path}: its data can't be read", "Restore the manifests that it trained on.", InputError):
        splits = open_manifests(job.data, source.record)
    manifests = [manifest for split in splits.values() for manifest in split.each]
    removed = _find(manifests, set(ids), source)
    gone = [row for rows in removed.values() for row in rows]
    prompts = set(map(prompt_hash, gone))
    staying = (row for manifest in manifests for _, row in rows_of(manifest.chunks) if row.id not in ids)
    same_prompt = [row for row in staying if prompt_hash(row) in prompts]
    if not keeps_copies:
        _refuse_copies(gone, same_prompt)

    values = _job_values(job, record, output)
    with output.lock(keep_if=output.job.name), output.scratch("forget").scratch_folder() as drafts:
        files: dict[Location, Path] = {}
        for name, split in splits.items():
            paths = []
            for place, manifest in enumerate(split.each):
                paths.append(output.manifests / _file_name(job, split, place))
                files[paths[-1]] = drafts / f"{name}-{place}"
                _write_manifest(manifest, set(ids), files[paths[-1]], paths[-1].parent)
            hashes = [hash_file(files[path]) for path in paths]
            for manifest, sha256 in zip(split.each, hashes, strict=True):
                if origins := origins_of(manifest.sha256):
                    remember_origins([sha256], {name: place for name, place in origins.items() if name not in ids})
            pins = [
                pin.model_dump() | {"path": str(paths[split.places[key]]), "sha256": hashes[split.places[key]]}
                for key, pin in job.data.splits[name].items()
            ]
            values["data"][name] = pins if isinstance(values["data"][name], list) else pins[0]
        YAML().dump(values, text := io.StringIO())
        files[output.job] = drafts / output.job.name
        files[output.job].write_text(text.getvalue(), "utf-8")
        _store(files, output)

    return Forgetting(validated_job(values, (), str(output.job)), list(removed), [row.id for row in same_prompt])


def _file_name(job: Job, split: Manifests, place: int) -> str:
    """Returns a new manifest's name. Several validation manifests keep the names that their metrics have."""
    if len(split.each) == 1:
        return f"{split.split}.jsonl"
    return f"train-{place + 1}.jsonl" if split.split == "train" else f"val/{short_names(job.data, 'val')[place]}.jsonl"


def _find(manifests: Sequence[Manifest], ids: set[str], source: RunFolder) -> dict[Location, list[Row]]:
    """Returns the rows with these ids, by their files. Raises if some id is in none."""
    found: dict[Location, list[Row]] = {}
    for manifest in manifests:
        if rows := [row for _, row in rows_of(manifest.chunks) if row.id in ids]:
            found[manifest.file] = rows
    if missing := sorted(ids - {row.id for rows in found.values() for row in rows}):
        others = f", nor {counted(len(missing) - 1, 'other')}" if len(missing) > 1 else ""
        raise InputError(
            f"--id: no row of {source.path} has the id {quote(missing[0])}{others}. Give each row's `id` as its "
            "manifest has it, without the #2 that marks a row's later examples."
        )
    return found


def _refuse_copies(gone: Sequence[Row], staying: Sequence[Row]) -> None:
    """Raises if a row that stays has all of a forgotten row's text, which the new run would then hold and learn."""

    def text_of(row: Row) -> bytes:
        return canonical({name: value for name, value in row.fields.items() if name not in ("id", "metadata")})

    texts = set(map(text_of, gone))
    if copies := [quote(row.id) for row in staying if text_of(row) in texts]:
        raise InputError(f"--id: other rows are exact copies of those to forget: {', '.join(copies)}. Name them too.")


def _write_manifest(manifest: Manifest, ids: set[str], draft: Path, folder: Location) -> None:
    """Writes a copy for `folder` with placeholders. Images stay where they are, so their rows get new paths."""
    with draft.open("wb") as file:
        for chunk in manifest.chunks:
            for line in chunk.lines():
                row = parse_row(line, None)
                if row.id in ids:
                    line = json.dumps(PLACEHOLDER).encode()
                elif row.image_paths:
                    line = json.dumps(moved(row.fields, chunk.folder, folder), ensure_ascii=False).encode()
                file.write(line + b"\n")


def _job_values(job: Job, record: RunRecord, output: RunFolder) -> dict[str, Any]:
    """Returns the old run's job as a job file's values, with the new run's name and output."""
    values = {name: section for name, section in job.model_dump(mode="json").items() if section is not None}
    values |= {"name": output.path.name[:200], "output": str(output.path)}
    left_open = record.left_open
    if left_open is None:  # an earlier release's record shows only the defaults that the data has changed
        settled = job.identity()
        keys = ("train.epochs", "train.learning_rate", "train.packs_per_step")
        left_open = [key for key in keys if record.identity.get(key) != settled.get(key)]
    for key in left_open:
        section, name = key.split(".")
        del values[section][name]
    return values


def _store(files: dict[Location, Path], output: RunFolder) -> None:
    """Uploads the drafts. Raises, before any is, if one would replace other content or join another job's run."""
    is_taken = earlier_record(output) and not output.job.exists()
    if is_taken or any(path.exists() and hash_file(path) != hash_file(draft) for path, draft in files.items()):
        raise InputError(f"--output: {output.path} holds another run, or other data. Name a new folder.")
    for path, draft in files.items():
        path.upload(draft)

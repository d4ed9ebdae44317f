"""`truetune data import`: its outputs, which appear together or not at all, and what it says."""

import json
import re
import shlex
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import PurePath
from typing import TextIO

from truetune.data.importing.conversion import Conversion, Request
from truetune.data.importing.record import Record
from truetune.data.importing.sources import format_of
from truetune.data.importing.writing import Written, write_manifests
from truetune.data.rows import HELD_OUT
from truetune.errors import InputError, first_line, quote
from truetune.job.base_model import find_model
from truetune.job.schema import ManifestPin, Source, Split
from truetune.storage.location import Location, locate

# How a file that we wrote begins. Another is replaced only on request.
_MANIFEST = rb'\{"schema_version": "(barun-sft-example|truetune-chat|truetune-text)-v1", "id": '
OURS = {"--output": _MANIFEST, "--val-output": _MANIFEST, "--skipped": rb'\{"place": "(line|row) [^"]*", "cause": '}
SPLITS: dict[Split, str] = {"train": "--output", "val": "--val-output"}


@dataclass(frozen=True)
class Outputs:
    names: dict[str, str]  # by their flags
    val_fraction: float
    model: str
    overwrite: bool


def import_file(request: Request, outputs: Outputs) -> None:
    places = {flag: locate(name) for flag, name in outputs.names.items()}
    _refuse_losses(request.source, places, outputs.overwrite)
    base = find_model(Source(name=outputs.model)) if "--job" in places else None
    try:
        with ExitStack() as stack:
            drafts = {flag: stack.enter_context(path.resolve().new_file()) for flag, path in places.items()}
            report = (
                stack.enter_context(drafts["--skipped"].open("w", encoding="utf-8")) if "--skipped" in drafts else None
            )
            conversion = Conversion(request, (lambda record, cause: _report(report, record, cause)) if report else None)
            files = {split: drafts[flag] for split, flag in SPLITS.items() if flag in drafts}
            written = write_manifests(conversion, files, outputs.val_fraction)
            if not written["train"].rows:
                raise InputError(f"{request.source}: no row can be used. Run without --skipped to see why.")
            notes: list[str] = []
            if base:
                from truetune.preflight.starter import starter_job

                pins = {
                    s: ManifestPin(path=outputs.names[SPLITS[s]], sha256=each.sha256) for s, each in written.items()
                }
                text, notes = starter_job(PurePath(places["--job"].name).stem, outputs.model, base, pins, files)
                if not outputs.overwrite and places["--job"].exists() and places["--job"].read_bytes() != text.encode():
                    raise InputError(
                        f"--job: {places['--job']} is already there. Pass --overwrite to replace it; or leave out "
                        "--job, and run `truetune pin` on it."
                    )
                drafts["--job"].write_bytes(text.encode())
    except OSError as error:
        where, cause = error.filename or places["--output"], error.strerror or first_line(error)
        raise InputError(f"{where}: can't be written ({cause}). Choose another place.") from None
    print(_describe(request, outputs, conversion, written))
    if any(
        word in request.source.name.lower() for word in (f"{word}{end}" for word in HELD_OUT for end in (".", "set"))
    ):
        notes.append(f"By its name, {request.source} is held-out data. If so, don't train on it.")
    for note in notes:
        print(f"Warning: {note}", file=sys.stderr)


def _refuse_losses(source: Location, places: dict[str, Location], overwrite: bool) -> None:
    taken = {source.resolve(): "the input"}
    for flag, path in places.items():
        if (other := taken.setdefault(path.resolve(), flag)) != flag:
            raise InputError(f"{flag}: {path} is also {other}. Choose another name.")
        if path.exists() and not path.is_file():
            raise InputError(f"{flag}: {path} is a folder or a device. Name a file.")
        if path.name.lower().endswith(".gz"):
            raise InputError(f"{flag}: {path} would be plain text, whatever its name. Leave out the .gz.")
        if flag in OURS and path.exists() and not overwrite:
            with path.open("rb") as file:
                if (start := file.read(200)) and not re.match(OURS[flag], start):
                    raise InputError(f"{flag}: {path} holds something else. Choose another name, or pass --overwrite.")


def _report(file: TextIO, record: Record, cause: str) -> None:
    file.write(json.dumps({"place": record.place, "cause": cause}) + "\n")


def _describe(request: Request, outputs: Outputs, conversion: Conversion, written: dict[Split, Written]) -> str:
    names = outputs.names
    lines = [f"Read {request.source} ({format_of(request.source, request.reading)}) as {conversion.layout.name}."]
    if conversion.unused:
        lines.append(f"Not used: {', '.join(map(quote, sorted(conversion.unused)[:40]))}.")
    if conversion.duplicates:
        fate = "dropped" if request.drop_duplicates else "kept (--drop-duplicates drops them)"
        lines.append(f"{conversion.duplicates} duplicate rows were {fate}.")
    if "--skipped" in names:
        lines.append(f"{conversion.left_out} rows were left out, and are listed in {names['--skipped']}.")
    lines += [f"{names[SPLITS[split]]}: {each.rows} rows, sha256 {each.sha256}" for split, each in written.items()]
    if "--job" in names:
        lines.append(f"Next: truetune check {shlex.quote(names['--job'])}")
    return "\n".join(lines)

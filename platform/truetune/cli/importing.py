"""Runs `truetune data import`. Its output files appear together or not at all."""

import re
import shlex
import sys
from contextlib import ExitStack
from pathlib import PurePath

from truetune.data.importing.conversion import Conversion, ImportOptions
from truetune.data.importing.layouts import prompt_template
from truetune.data.importing.sources import format_of
from truetune.data.importing.writing import write_manifests
from truetune.data.rows import HELD_OUT
from truetune.errors import InputError, first_line, quote
from truetune.job.base_model import find_model
from truetune.job.hashes import hash_file
from truetune.job.schema import ManifestPin, Source, Split
from truetune.storage.location import Location, locate

# How a file that we wrote begins. Another is replaced only with --overwrite.
_MANIFEST = rb'\{"schema_version": "(barun-sft-example|truetune-chat|truetune-text)-v1", "id": '
STARTS = {"--output": _MANIFEST, "--val-output": _MANIFEST, "--skipped": rb'\{"place": "(line|row) [^"]*", "cause": '}
SPLITS: dict[Split, str] = {"train": "--output", "val": "--val-output"}


def import_file(
    options: ImportOptions, names: dict[str, str], val_fraction: float, model: str, overwrite: bool
) -> None:
    """Imports a file and prints a summary. `names` maps each output's flag, such as --job, to its path."""
    locations = {flag: locate(name) for flag, name in names.items()}
    _check_outputs(options.source, locations, overwrite)
    base = find_model(Source(name=model)) if "--job" in locations else None
    try:
        with ExitStack() as stack:
            drafts = {flag: stack.enter_context(path.resolve().new_file()) for flag, path in locations.items()}
            skipped = None
            if "--skipped" in drafts:
                skipped = stack.enter_context(drafts["--skipped"].open("w", encoding="utf-8"))
            conversion = Conversion(options, skipped)
            files = {split: drafts[flag] for split, flag in SPLITS.items() if flag in drafts}
            counts = write_manifests(conversion, files, val_fraction)
            if not counts["train"]:
                raise InputError(f"{options.source}: no row can be used. Run without --skipped to see why.")
            hashes = {split: hash_file(file) for split, file in files.items()}
            notes: list[str] = []
            if base:
                from truetune.preflight.starter import starter_job

                pins = {split: ManifestPin(path=names[SPLITS[split]], sha256=hashes[split]) for split in files}
                name, template = PurePath(locations["--job"].name).stem, prompt_template(conversion.layout)
                text, notes = starter_job(name, model, base, pins, files, template)
                if not overwrite and locations["--job"].exists() and locations["--job"].read_bytes() != text.encode():
                    raise InputError(
                        f"--job: {locations['--job']} is already there. Pass --overwrite to replace it; or leave out "
                        "--job, and run `truetune pin` on it."
                    )
                drafts["--job"].write_bytes(text.encode())
    except OSError as error:
        where, cause = error.filename or locations["--output"], error.strerror or first_line(error)
        raise InputError(f"{where}: can't be written ({cause}). Choose another place.") from None
    _print_summary(options, conversion, names.get("--skipped"))
    for split in files:
        print(f"{names[SPLITS[split]]}: {counts[split]} rows, sha256 {hashes[split]}")
    if "--job" in names:
        print(f"Next: truetune check {shlex.quote(names['--job'])}")
    if any(word + end in options.source.name.lower() for word in HELD_OUT for end in (".", "set")):
        notes.append(f"By its name, {options.source} is held-out data. If so, don't train on it.")
    for note in notes:
        print(f"Warning: {note}", file=sys.stderr)


def _check_outputs(source: Location, locations: dict[str, Location], overwrite: bool) -> None:
    """Raises if an output isn't a plain file, or would replace the input, another output or an unrelated file."""
    taken = {source.resolve(): "the input"}
    for flag, path in locations.items():
        if (other := taken.setdefault(path.resolve(), flag)) != flag:
            raise InputError(f"{flag}: {path} is also {other}. Choose another name.")
        if path.exists() and not path.is_file():
            raise InputError(f"{flag}: {path} is a folder or a device. Name a file.")
        if path.name.lower().endswith(".gz"):
            raise InputError(f"{flag}: {path} would be plain text, whatever its name. Leave out the .gz.")
        if flag in STARTS and path.exists() and not overwrite:
            with path.open("rb") as file:
                if (start := file.read(200)) and not re.match(STARTS[flag], start):
                    raise InputError(f"{flag}: {path} holds something else. Choose another name, or pass --overwrite.")


def _print_summary(options: ImportOptions, conversion: Conversion, skipped: str | None) -> None:
    print(f"Read {options.source} ({format_of(options.source, options.reading)}) as {conversion.layout.name}.")
    if conversion.unused:
        print(f"Not used: {', '.join(map(quote, sorted(conversion.unused)[:40]))}.")
    if conversion.duplicates:
        fate = "dropped" if options.drop_duplicates else "kept (--drop-duplicates drops them)"
        print(f"{conversion.duplicates} duplicate rows were {fate}.")
    if skipped is not None:
        print(f"{conversion.left_out} rows were left out, and are listed in {skipped}.")

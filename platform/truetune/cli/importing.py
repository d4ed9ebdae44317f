"""Runs `truetune data import`. Its output files appear together or not at all."""

import os
import shlex
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import get_args

from truetune.data.importing.conversion import Conversion, ImportOptions
from truetune.data.importing.inputs import Sources, source_files
from truetune.data.importing.readers.formats import PACKINGS, format_of
from truetune.data.importing.recognition import prompt_template
from truetune.data.importing.shards import SPLIT_WORDS, split_named
from truetune.data.importing.source_row import Notes, SourceFile
from truetune.data.importing.writing import write_manifests
from truetune.errors import InputError, first_line, quote
from truetune.job.base_model import find_model
from truetune.job.hashes import hash_file
from truetune.job.model_files import ModelFiles
from truetune.job.schema import ManifestPin, Source, Split
from truetune.storage.location import locate
from truetune.storage.outputs import Output, check_places, drafting

SPLITS = {"train": "--output", "val": "--val-output", "test": "--test-output"}
# How each file will begin, so that one of another kind is refused before any row is read.
STARTS = dict.fromkeys(SPLITS.values(), b'{"schema_version": "') | {"--skipped": b'{"place": "'}


@dataclass(frozen=True)
class Outputs:
    names: dict[str, str]  # each output's path by its flag, such as --job
    fractions: dict[str, float]  # of the rows, for val and test
    model: str  # of the job
    overwrite: bool


def import_files(sources: Sources, options: ImportOptions, outputs: Outputs) -> None:
    """Imports the files, and prints a summary."""
    names, notes = outputs.names, Notes()
    targets = [Output(flag, locate(name), outputs.overwrite) for flag, name in names.items()]
    options.named_layout()  # refuses a mistake in the flags before any download
    try:
        with ExitStack() as stack:
            inputs = stack.enter_context(source_files(sources, options.reading, notes))
            _check_outputs(targets, inputs, reads_stdin="-" in sources.names)
            base = find_model(Source(name=outputs.model)) if "--job" in names else None
            drafts = dict(zip(names, stack.enter_context(drafting(targets)), strict=True))
            skipped = None
            if "--skipped" in drafts:
                skipped = stack.enter_context(drafts["--skipped"].open("w", encoding="utf-8"))
            conversion = Conversion(inputs, options, notes, skipped)
            files = {split: drafts[flag] for split, flag in SPLITS.items() if flag in drafts}
            counts = write_manifests(conversion, files, outputs.fractions)
            if not counts["train"]:
                raise InputError(f"{inputs[0]}: no row can be used. Run without --skipped to see why.")
            hashes = {split: hash_file(file) for split, file in files.items()}
            if base and conversion.has_prompts:
                raise InputError(
                    "--job: the rows are prompts alone, and a job for those needs a teacher or a reward. Add --target; "
                    "or leave out --job, and copy jobs/grpo.yaml or jobs/on-policy.yaml from `truetune init`."
                )
            if base:
                drafts["--job"].write_bytes(_job(base, outputs, conversion, files, hashes, notes))
    except OSError as error:
        where, cause = error.filename or names["--output"], error.strerror or first_line(error)
        raise InputError(f"{where}: can't be written ({cause}). Choose another place.") from None
    _print_summary(options, conversion, notes, names.get("--skipped"))
    for split in files:
        print(f"{names[SPLITS[split]]}: {counts[split]} rows, sha256 {hashes[split]}")
    if "--job" in names:
        print(f"Next: truetune check {shlex.quote(names['--job'])}")
    for file in conversion.layouts:
        folder = PurePath(file.label).parent.name.casefold()
        if (split_named(file.name) or SPLIT_WORDS.get(folder)) == "test" and not options.is_held_out:
            notes.warn("test", f"By its name, {file} is held-out data. If so, --split test keeps it out of training.")
    for warning in notes.warnings.values():
        print(f"Warning: {warning}", file=sys.stderr)


def _job(
    base: ModelFiles,
    outputs: Outputs,
    conversion: Conversion,
    files: dict[str, Path],
    hashes: dict[str, str],
    notes: Notes,
) -> bytes:
    """Returns the job file for manifests that are, for now, at `files`."""
    from truetune.preflight.starter import starter_job

    path, splits = locate(outputs.names["--job"]), [split for split in get_args(Split) if split in files]
    pins = {split: ManifestPin(path=outputs.names[SPLITS[split]], sha256=hashes[split]) for split in splits}
    template = prompt_template(next(iter(conversion.layouts.values())))
    drafts = {split: files[split] for split in splits}
    text, warnings = starter_job(
        PurePath(path.name).stem, outputs.model, base, pins, drafts, template, conversion.has_preferences
    )
    notes.warnings |= {warning: warning for warning in warnings}
    return text.encode()


def _check_outputs(targets: list[Output], inputs: list[SourceFile], reads_stdin: bool) -> None:
    """Refuses the outputs that can be refused before any row is read."""
    check_places(targets, {file.path: "the input" if len(inputs) == 1 else "an input" for file in inputs})
    for target in targets:
        flag, path = target.flag, target.path
        if reads_stdin and isinstance(path, Path) and _is_stdin(path):
            raise InputError(f"{flag}: {path} is also the input. Choose another name.")
        if (suffix := PurePath(path.name.lower()).suffix) in PACKINGS:
            raise InputError(f"{flag}: {path} would be plain text, whatever its name. Leave out the {suffix}.")
        target.require_start(STARTS.get(flag, b""))


def _is_stdin(path: Path) -> bool:
    """Returns whether the shell opened this file as standard input."""
    with suppress(OSError):
        return os.path.samestat(path.stat(), os.fstat(sys.stdin.fileno()))
    return False


def _print_summary(options: ImportOptions, conversion: Conversion, notes: Notes, skipped: str | None) -> None:
    kinds: dict[str, list[SourceFile]] = {}
    for file, layout in conversion.layouts.items():
        kinds.setdefault(f"({format_of(file, options.reading)}) as {layout.name}", []).append(file)
    for kind, files in kinds.items():
        print(f"Read {files[0] if len(files) == 1 else f'{len(files)} files, {files[0]} to {files[-1]},'} {kind}.")
    if notes.unused:
        print(f"Not used: {', '.join(map(quote, sorted(notes.unused)[:40]))}.")
    if conversion.has_prompts:
        print("They have no target, so they are for `truetune data generate`, distill.on_policy and grpo.")
    if conversion.duplicates:
        fate = "dropped" if options.drop_duplicates else "kept (--drop-duplicates drops them)"
        print(f"{conversion.duplicates} duplicate rows were {fate}.")
    if skipped is not None:
        print(f"{conversion.left_out} rows were left out, and are listed in {skipped}.")

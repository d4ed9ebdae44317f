"""Runs `truetune data import`. Its output files appear together or not at all."""

import os
import shlex
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any, get_args

from truetune.cli.data.import_adding import GrowingJob
from truetune.cli.data.import_summary import note_limit, print_summary, print_taken
from truetune.data.importing.conversion import Conversion, ImportOptions
from truetune.data.importing.inputs import Sources, source_files
from truetune.data.importing.named_splits import split_to_read
from truetune.data.importing.readers.formats import PACKINGS
from truetune.data.importing.shards import SPLIT_WORDS
from truetune.data.importing.source_row import Notes, SourceFile
from truetune.data.importing.writing import Division, Written, write_manifests
from truetune.data.origins import remember_origins
from truetune.errors import InputError, first_line
from truetune.job.base_model import find_model
from truetune.job.hashes import hash_file
from truetune.job.model_files import ModelFiles
from truetune.job.schema import ManifestPin, Source, Split
from truetune.storage.location import locate
from truetune.storage.outputs import Output, check_places, drafting, refusal

SPLITS = {"train": "--output", "val": "--val-output", "test": "--test-output"}
# How each file will begin, so that one of another kind is refused before any row is read.
STARTS = dict.fromkeys(SPLITS.values(), b'{"schema_version": "') | {"--skipped": b'{"place": "'}


@dataclass(frozen=True)
class Outputs:
    names: dict[str, str]  # each output's path by its flag, such as --job
    division: Division
    model: str | None  # of the job
    overwrite: bool


def import_files(sources: Sources, options: ImportOptions, outputs: Outputs) -> None:
    """Imports the files, and prints a summary."""
    names, notes = outputs.names, Notes()
    targets = [Output(flag, locate(name), outputs.overwrite or flag == "--add-to") for flag, name in names.items()]
    options.named_layout()  # refuses a mistake in the flags before any download
    try:
        with ExitStack() as stack:
            inputs = stack.enter_context(source_files(sources, options.reading, notes))
            _check_outputs(targets, inputs, reads_stdin="-" in sources.names)
            is_for_training = bool(names.keys() & {"--job", "--add-to", "--val-output", "--test-output"})
            split = split_to_read(inputs, options.reading.split, is_for_training, notes)
            options = replace(options, reading=replace(options.reading, split=split))
            joining = _joining(names, split)
            growing, division = None, outputs.division
            if "--add-to" in names:
                growing = GrowingJob(
                    Path(names["--add-to"]), {to: names[SPLITS[of]] for to, of in joining.items()}, notes
                )
                division = replace(division, settled=growing.sides)
            base = find_model(Source(name=outputs.model)) if outputs.model else None
            drafts = dict(zip(names, stack.enter_context(drafting(targets)), strict=True))
            skipped = None
            if "--skipped" in drafts:
                skipped = stack.enter_context(drafts["--skipped"].open("w", encoding="utf-8"))
            conversion = Conversion(inputs, options, notes, skipped)
            files = {split: drafts[flag] for split, flag in SPLITS.items() if flag in drafts}
            folders = {split: locate(names[SPLITS[split]]).resolve().parent for split in files}
            written = write_manifests(growing.checked(conversion) if growing else conversion, files, division, folders)
            if written.read and not written.counts["train"].total():
                raise InputError("--add-to: the job already validates on all of these prompts. Import other rows.")
            if not written.read:
                raise InputError(f"{inputs[0]}: no row can be used. Run without --skipped to see why.")
            hashes = {split: hash_file(file) for split, file in files.items()}
            if "--job" in names and conversion.has_prompts:
                raise InputError(
                    "--job: the rows are prompts alone, and a job for those needs a teacher or a reward. Add --target; "
                    "or leave out --job, and copy jobs/grpo.yaml or jobs/on-policy.yaml from `truetune init`."
                )
            if "--job" in names:
                drafts["--job"].write_bytes(_job(base, outputs, conversion, written, files, hashes, notes))
                _refuse_another_job(next(each for each in targets if each.flag == "--job"), drafts["--job"])
            if growing:
                added = {to: files[of] for to, of in joining.items()}
                text = growing.text(added, {to: hashes[of] for to, of in joining.items()}, conversion.prompt_template)
                drafts["--add-to"].write_bytes(text.encode())
            note_limit(conversion, written, notes)
    except OSError as error:
        where, cause = error.filename or names["--output"], error.strerror or first_line(error)
        raise InputError(f"{where}: can't be written ({cause}). Choose another place.") from None
    remember_origins(hashes.values(), conversion.places)
    print_summary(options, conversion, notes, names.get("--skipped"))
    print_taken(written, division)
    for split, counts in written.counts.items():
        print(f"{names[SPLITS[split]]}: {counts.total()} rows, sha256 {hashes[split]}")
    if "--job" in names and written.labels.are_labels and not conversion.images.count:
        print("The targets are labels. To train a classifier, uncomment `classify: {}` in the job.")
    if job := names.get("--job") or names.get("--add-to"):
        print(f"Next: truetune check {shlex.quote(job)}")
    for warning in notes.warnings.values():
        print(f"Warning: {warning}", file=sys.stderr)


def _joining(names: dict[str, str], split: str | None) -> dict[Split, str]:
    """Returns, for each of a job's splits, which of this import's manifests would be added to it."""
    if "--val-output" in names:
        return {"train": "train", "val": "val"}
    return {"val" if SPLIT_WORDS.get((split or "").casefold()) == "validation" else "train": "train"}


def _job(
    base: ModelFiles | None,
    outputs: Outputs,
    conversion: Conversion,
    written: Written,
    files: dict[str, Path],
    hashes: dict[str, str],
    notes: Notes,
) -> bytes:
    """Returns the job file for manifests that are, for now, at `files`."""
    from truetune.preflight.starter import StarterData, starter_job, usual_model

    path, splits = locate(outputs.names["--job"]), [split for split in get_args(Split) if split in files]
    pins = {split: ManifestPin(path=outputs.names[SPLITS[split]], sha256=hashes[split]) for split in splits}
    drafts = {split: files[split] for split in splits}
    kinds = {
        "preferences": conversion.has_preferences,
        "feedback": conversion.has_feedback,
        "labels": written.labels.are_labels,
    }
    suits: Any = next(filter(kinds.get, kinds), "targets")
    data = StarterData(pins, drafts, conversion.prompt_template, suits, conversion.images.longest_side)
    model = outputs.model or usual_model(data)
    text, warnings = starter_job(PurePath(path.name).stem, model, base or find_model(Source(name=model)), data)
    notes.warnings |= {warning: warning for warning in warnings}
    return text.encode()


def _refuse_another_job(target: Output, draft: Path) -> None:
    if target.would_lose_content(draft):
        raise InputError(
            f"{refusal(target)} To add these rows to that job, pass --add-to {shlex.quote(str(target.path))} "
            "in place of --job and --model."
        )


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

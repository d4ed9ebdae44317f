"""Finds the models and adapters that a command's arguments name."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import ValidationError

from truetune.errors import InputError, StorageError
from truetune.export.floats import SHORT_NAMES
from truetune.export.merge.adapters import CONFIG, Adapter, read_adapter
from truetune.job.base_model import fetch_adapter, fetch_weights, find_model, hash_model, is_hub_adapter
from truetune.job.hashes import mismatches
from truetune.job.model_files import ModelFiles
from truetune.job.model_head import saved_head
from truetune.job.schema import Source
from truetune.runs.folder import RunFolder
from truetune.runs.record import RunRecord, finished_record, read_record
from truetune.runs.sweeps import run_named
from truetune.storage.location import locate


def run_folder_of(name: str) -> RunFolder | None:
    """Returns the folder of the run that `name` points to, directly or by its model/ or adapter/; otherwise None."""
    path = locate(name)
    runs = [run_named(path)]
    if path.name in ("model", "adapter"):
        runs.append(RunFolder(path.parent))
    return next((run for run in runs if run.record.is_file()), None)


def run_of(name: str) -> RunRecord | None:
    """Returns the record of the run that `name` points to, or None if it points to no run.

    Raises if `name` is the run's own folder, and the run hasn't finished.
    """
    if not (run := run_folder_of(name)):
        return None
    return read_record(run) if run.path == locate(name).parent else finished_record(run)


def find_named(name: str, trust_remote_code: bool, copies: ExitStack, revision: str | None = None) -> ModelFiles:
    """Returns the files of a MODEL argument. An adapter is merged into a folder that lasts as long as `copies`."""
    path = locate(name)
    dtype: str | None = "F32"
    if (run := run_named(path)).record.is_file():
        record = finished_record(run)
        path = run.model if "model" in record.outputs else run.adapter  # a sweep merges only its best trial
        name = str(path)
        dtype = SHORT_NAMES.get(record.saved_dtype or "")
    if (path / CONFIG).is_file() or (path.is_local and not path.exists() and is_hub_adapter(name)):
        from truetune.export.merge.merging import check_merge
        from truetune.export.merge.writing import write_merge

        adapter = find_adapter(name, copies)
        if not (made_for := adapter.settings.base_model_name_or_path):
            raise InputError(
                f"{name}: doesn't name its base model. Give it one with `truetune merge`, and try the result."
            )
        base = find_base(made_for, adapter.settings.revision, trust_remote_code, f"The base of {name}")
        refuse_another_base(base, [name])
        name = copies.enter_context(TemporaryDirectory(prefix=".truetune-"))
        write_merge(check_merge(base, [adapter], dtype), Path(name))
    files = find_base(name, revision, trust_remote_code, "MODEL")
    return replace(files, head=saved_head(files.folder))


def refuse_another_base(base: ModelFiles, adapters: Sequence[str]) -> None:
    """Raises if a run trained one of the adapters on a model whose files differ from those of `base`.

    An adapter may also have been trained on the merged model of a run that is earlier in `adapters`.
    """
    records = {name: record for name in adapters if (record := run_of(name))}
    allowed_bases = [hash_model(base)] if records else []
    for name, record in records.items():
        differences = [_first_difference(record.pins.model.files, files) for files in allowed_bases]
        if all(differences):
            raise InputError(
                f"{name}: was trained on {record.pins.model.name}, whose {differences[0]} is not that of "
                f"{base.name}. Name the base that it was trained on; or, to put it on another, copy its adapter out "
                "of the run."
            )
        if "model" in record.outputs:
            allowed_bases.append(record.outputs["model"])


def _first_difference(recorded: dict[str, str], found: dict[str, str]) -> str | None:
    """Returns the name of the first file whose recorded hash isn't the one found, or None if all agree.

    A missing file is a difference only if it holds weights: a copy of a model may lack a small file.
    """
    compared = (name for name in recorded if name in found or name.endswith(".safetensors"))
    return next((name for name in compared if found.get(name) != recorded[name]), None)


def find_base(name: str, revision: str | None, trust_remote_code: bool, argument: str) -> ModelFiles:
    """Returns a base model's files, with its weights fetched. `argument` is what errors call the model's name."""
    try:
        source = Source(name=name, revision=revision, trust_remote_code=trust_remote_code)
        base = find_model(source, "base", name_setting=argument, revision_setting="--revision")
        fetch_weights(base)
    except ValidationError as errors:
        first = errors.errors()[0]
        problem = first.get("ctx", {}).get("error", first["msg"])  # our validator's own error, or else pydantic's
        raise InputError(f"{argument}: {problem}.") from None
    except StorageError as error:
        raise InputError(str(error)) from None
    return base


def find_adapter(name: str, copies: ExitStack) -> Adapter:
    """Reads the adapter in a folder, a finished run or a Hub repository. `copies` keeps any temporary copy of it."""
    folder = locate(name)
    run = run_named(folder)
    if run.record.is_file():
        folder = run.adapter
        recorded = finished_record(run).outputs.get("adapter")
        if not recorded:
            raise InputError(
                f"{name}: the run trained every weight, so it has no adapter. Its model is in {run.model}."
            )
        if faults := mismatches(folder, recorded):
            raise InputError(f"{run.adapter}: {faults[0]} since the run ended. Restore it, or name that folder itself.")
    if folder.is_local and not folder.exists():
        return read_adapter(name, fetch_adapter(name))
    return read_adapter(name, copies.enter_context(folder.local_copy()))

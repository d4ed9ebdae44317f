"""Finds the models and adapters that a command's arguments name."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import ValidationError

from truetune.errors import InputError, StorageError
from truetune.export.floats import SHORT_NAMES
from truetune.export.merge.adapters import CONFIG, Adapter, read_adapter
from truetune.job.base_model import fetch_adapter, fetch_weights, find_model, hash_model, is_hub_adapter
from truetune.job.hashes import mismatches
from truetune.job.model_files import ModelFiles
from truetune.job.schema import Source
from truetune.runs.folder import RunFolder
from truetune.runs.record import RunRecord, finished_record, read_record
from truetune.runs.sweeps import run_named
from truetune.storage.location import locate


def run_folder_of(name: str) -> RunFolder | None:
    """Returns the run that a name is, or whose model or adapter it is."""
    path = locate(name)
    places = [run_named(path), *([RunFolder(path.parent)] if path.name in ("model", "adapter") else [])]
    return next((run for run in places if run.record.is_file()), None)


def run_of(name: str) -> RunRecord | None:
    """Returns that run's record. A run that is named itself must be finished."""
    if not (run := run_folder_of(name)):
        return None
    return read_record(run) if run.path == locate(name).parent else finished_record(run)


def find_named(name: str, trust_remote_code: bool, copies: ExitStack, revision: str | None = None) -> ModelFiles:
    """Returns the files of a MODEL argument. An adapter is merged into a folder that lasts as long as `copies`."""
    path = locate(name)
    dtype: str | None = "F32"
    if (run := run_named(path)).record.is_file():
        record = finished_record(run)
        path = run.model if "model" in record.outputs else run.adapter  # as of a sweep's other trials
        name, dtype = str(path), SHORT_NAMES.get(record.saved_dtype or "")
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
    return find_base(name, revision, trust_remote_code, "MODEL")


def refuse_another_base(base: ModelFiles, adapters: Sequence[str]) -> None:
    """Raises if one of the adapters is a run's, and that run trained on other files than the base's.

    A later adapter may also have been trained on the model of an earlier one's run.
    """
    records = {name: record for name in adapters if (record := run_of(name))}
    known = [hash_model(base)] if records else []
    for name, record in records.items():
        faults = [_first_difference(record.pins.model.files, files) for files in known]
        if all(faults):
            raise InputError(
                f"{name}: was trained on {record.pins.model.name}, whose {faults[0]} is not that of {base.name}. "
                "Name the base that it was trained on; or, to put it on another, copy its adapter out of the run."
            )
        known += [record.outputs["model"]] if "model" in record.outputs else []


def _first_difference(recorded: dict[str, str], found: dict[str, str]) -> str | None:
    """Returns a file that differs. A copy of a model may lack a small file that the original had, but no weights."""
    telling = (name for name in recorded if name in found or name.endswith(".safetensors"))
    return next((name for name in telling if found.get(name) != recorded[name]), None)


def find_base(name: str, revision: str | None, trust_remote_code: bool, argument: str) -> ModelFiles:
    """Returns a base model's files, with its weights fetched. An error names the command's `argument`."""
    try:
        base = find_model(Source(name=name, revision=revision, trust_remote_code=trust_remote_code), "base")
        fetch_weights(base)
    except ValidationError as errors:
        raise InputError(f"{argument}: {errors.errors()[0]['msg'].removeprefix('Value error, ')}.") from None
    except (InputError, StorageError) as error:  # it names a job file's keys, and not the command's arguments
        message = str(error).replace("base.name", argument, 1).replace("base.revision", "--revision", 1)
        raise InputError(message) from None
    return base


def find_adapter(name: str, copies: ExitStack) -> Adapter:
    """Reads the adapter in a folder, a finished run or a Hub repository. `copies` keeps any temporary copy of it."""
    folder = locate(name)
    run = run_named(folder)
    if run.record.is_file():
        folder, recorded = run.adapter, finished_record(run).outputs.get("adapter")
        if not recorded:
            raise InputError(
                f"{name}: the run trained every weight, so it has no adapter. Its model is in {run.model}."
            )
        if faults := mismatches(folder, recorded):
            raise InputError(f"{run.adapter}: {faults[0]} since the run ended. Restore it, or name that folder itself.")
    if folder.is_local and not folder.exists():
        return read_adapter(name, fetch_adapter(name))
    return read_adapter(name, copies.enter_context(folder.local_copy()))

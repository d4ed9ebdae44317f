"""Finds the models and adapters that a command's arguments name."""

from contextlib import ExitStack

from pydantic import ValidationError

from truetune.errors import InputError, StorageError
from truetune.export.merge.adapters import Adapter, read_adapter
from truetune.job.base_model import fetch_adapter, fetch_weights, find_model
from truetune.job.hashes import mismatches
from truetune.job.model_files import ModelFiles
from truetune.job.schema import Source
from truetune.runs.folder import RunFolder
from truetune.runs.record import finished_record
from truetune.storage.location import locate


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
    run = RunFolder(folder)
    if run.record.is_file():
        folder, recorded = run.adapter, finished_record(run)["outputs"].get("adapter")
        if not recorded:
            raise InputError(
                f"{name}: the run trained every weight, so it has no adapter. Its model is in {run.model}."
            )
        if faults := mismatches(folder, recorded):
            raise InputError(f"{run.adapter}: {faults[0]} since the run ended. Restore it, or name that folder itself.")
    if folder.is_local and not folder.exists():
        return read_adapter(name, fetch_adapter(name))
    return read_adapter(name, copies.enter_context(folder.local_copy()))

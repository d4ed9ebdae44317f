"""`truetune push`: uploads one of a run's outputs, or a merged model, to the Hugging Face hub in one commit."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from truetune.errors import InputError, TruetuneError, first_line, quote
from truetune.export.merge.writing import METADATA
from truetune.job.hashes import mismatches
from truetune.runs.folder import RunFolder, read_json
from truetune.runs.outputs.files import require_whole
from truetune.runs.record import finished_record
from truetune.runs.results.card import CARD
from truetune.runs.sweeps import run_named
from truetune.storage.location import Location, locate

OUTPUTS = ("model", "adapter", "gguf")
HUBS_OWN = ".gitattributes"
# Left from an earlier upload, these would be loaded in place of the new files, or together with them.
STALE = (".safetensors", ".safetensors.index.json", ".bin", "adapter_config.json", "config.json", ".jinja")


@dataclass(frozen=True)
class Parcel:
    files: dict[str, Location]  # by their names in the repository
    stands_alone: bool = True  # a GGUF file may lie beside a model


def push_model(model: str, repo: str, is_public: bool, overwrite: bool) -> None:
    from huggingface_hub import HfApi, errors, get_token
    from huggingface_hub.utils import httpx

    parcel = parcel_of(model)
    if not get_token():
        raise InputError("There is no token for the hub. Run `hf auth login`, or set HF_TOKEN.")
    try:
        address = _upload(HfApi(), parcel, repo, is_public, overwrite)
    except errors.HFValidationError:
        raise InputError(f"REPO: {quote(repo)} is no repository's name. Write it as owner/name.") from None
    except errors.OfflineModeIsEnabled:
        raise InputError("HF_HUB_OFFLINE is set, so nothing can be uploaded. Unset it.") from None
    except (errors.HfHubHTTPError, httpx.HTTPError, OSError, RuntimeError) as error:
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            raise InputError(
                f"REPO: the hub lets you write no {quote(repo)}. Set HF_TOKEN to a token that may."
            ) from None
        raise TruetuneError(
            f"The upload to {repo} failed ({first_line(error)}). Check the network, and try again."
        ) from None
    print(f"{len(parcel.files)} files are at {address}, in {'public' if is_public else 'private'}.")


def parcel_of(model: str) -> Parcel:
    """Returns the files to send, after checking their hashes. Whatever else lies in their folder stays here."""
    path = locate(model)
    is_output = path.name in OUTPUTS and RunFolder(path.parent).record.is_file()
    run = RunFolder(path.parent) if is_output else run_named(path)
    if run.record.is_file():
        outputs = finished_record(run).outputs
        name = path.name if is_output else next((each for each in OUTPUTS if each in outputs), "model")
        if name not in outputs:
            raise InputError(f"MODEL: the run made no {name}/. Name one of these in it: {', '.join(outputs)}.")
        require_whole(run, name)
        files = {file: run.path / name / file for file in outputs[name]}
        if name == "gguf" and (run.model / CARD).is_file():
            files[CARD] = run.model / CARD
        return Parcel({file: at for file, at in files.items() if at.is_file()}, name != "gguf")
    if (path / METADATA).is_file():
        recorded = {
            name: sha256 for name, sha256 in read_json(path / METADATA)["output_sha256"].items() if name != CARD
        }
        if faults := mismatches(path, recorded):
            raise InputError(f"MODEL: {path} is not what was merged, since {faults[0]}. Merge it again.")
        return Parcel({name: path / name for name in (*recorded, CARD) if (path / name).is_file()})
    raise InputError(
        f"MODEL: {quote(model, 300)} has no recorded hashes. Name a finished run, its model/, adapter/ or gguf/, or "
        "the output of `truetune merge`. The job's export.gguf makes a gguf/. For any other file there is `hf upload`."
    )


def _upload(hub: Any, parcel: Parcel, repo: str, is_public: bool, overwrite: bool) -> str:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete

    address = hub.create_repo(repo, private=not is_public, exist_ok=True)
    found = hub.repo_info(address.repo_id)
    if bool(found.private) == is_public:
        fix = "Leave out --public, or change that on the hub" if is_public else "Pass --public, or name another"
        raise InputError(f"REPO: {repo} is already there, in {'private' if is_public else 'public'}. {fix}.")
    held = {each.rfilename for each in found.siblings or ()} - {HUBS_OWN}
    files = {name: at for name, at in parcel.files.items() if parcel.stands_alone or name != CARD or name not in held}
    stale = _stale(held, files) if parcel.stands_alone else []
    if (lost := sorted({*stale, *(held & files.keys())})) and not overwrite:
        raise InputError(f"REPO: {repo} already has {quote(lost[0])}. Name another, or pass --overwrite.")
    with ExitStack() as copies:
        operations = [CommitOperationAdd(name, copies.enter_context(at.local_copy())) for name, at in files.items()]
        changes = [*operations, *map(CommitOperationDelete, stale)]
        hub.create_commit(address.repo_id, changes, commit_message="Upload with Truetune", parent_commit=found.sha)
    return str(address)


def _stale(held: Collection[str], sent: Collection[str]) -> list[str]:
    return sorted(name for name in held if name not in sent and "/" not in name and name.endswith(STALE))

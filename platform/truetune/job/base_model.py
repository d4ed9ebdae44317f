"""Finds the base model, in a folder, at a URI or on the hub, and says exactly which one it is."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from truetune.errors import InputError, StorageError, first_line, quote
from truetune.job.hashes import hash_files
from truetune.job.model_cache import fetch_missing, local_folder
from truetune.job.model_files import SMALL_FILES, WEIGHT_FILES, ModelFiles
from truetune.job.named_template import names_a_model, read_template, template_in
from truetune.job.schema import Model, Source
from truetune.job.submission import left_out
from truetune.storage.location import AnyPath, locate


def find_model(model: Source, section: str = "model") -> ModelFiles:
    """Resolves the revision and fetches everything but the weights."""
    base = ModelFiles(model.name, model.revision, Path(), model.trust_remote_code, section)
    if isinstance(model, Model):
        template = model.chat_template and _find_template(model.chat_template)
        base = replace(base, has_weights=not model.from_scratch, new_tokens=tuple(model.new_tokens), dtype=model.dtype)
        base = replace(base, chat_template=template, chat_template_kwargs=model.chat_template_kwargs or {})
    folder = locate(model.name)
    if "://" in model.name or folder.is_dir():
        if not (folder / "config.json").is_file():
            raise InputError(
                f"{section}.name: the folder {folder} has no config.json. Name a folder that transformers' "
                "save_pretrained wrote, such as a run's model/."
            )
        if base.has_weights:
            _require_weights(base, folder)
        here = local_folder(folder, base.patterns)
        fetch_missing(folder, SMALL_FILES, here)
        return replace(base, name=str(folder.resolve()), revision=None, folder=here)
    from huggingface_hub import hf_hub_download

    with _hub_errors(base):
        revision = Path(hf_hub_download(model.name, "config.json", revision=model.revision)).parent.name
    base = replace(base, revision=revision)
    return replace(base, folder=_fetch(base, SMALL_FILES))


def _find_template(name: str) -> str:
    """Returns the source of a built-in template, of a file, or of the model of this name."""
    if not names_a_model(name):
        return read_template(name)
    try:
        lender = find_model(Model(name=name, from_scratch=True))  # which needs no weights
    except InputError as error:
        raise InputError(
            f"{error} Or name chatml, plain or a .jinja file.".replace("model.name", "model.chat_template", 1)
        ) from None
    if not (template := template_in(lender.folder)):
        raise InputError(f"model.chat_template: {quote(name, 300)} has no chat template. Name a model that has one.")
    return template


def fetch_weights(base: ModelFiles) -> None:
    if not base.has_weights:
        return
    if base.revision:
        _require_weights(base, _fetch(base, WEIGHT_FILES))
    else:
        fetch_missing(locate(base.name), WEIGHT_FILES, base.folder)


def fetch_adapter(name: str) -> Path:
    """Downloads an adapter from the hub, and returns its folder."""
    adapter = ModelFiles(name, None, Path(), section="adapter")
    try:
        return _fetch(adapter, [*SMALL_FILES, "adapter_model.safetensors"])
    except InputError as error:
        raise InputError(str(error).replace("adapter.name", "--adapters", 1)) from None


def is_hub_adapter(name: str) -> bool:
    from huggingface_hub import hf_hub_download

    with suppress(InputError), _hub_errors(ModelFiles(name, None, Path())):
        return bool(hf_hub_download(name, "adapter_config.json"))
    return False


def hash_model(base: ModelFiles) -> dict[str, str]:
    """Fetches the weights, and returns the SHA-256 of each file that can affect training."""
    fetch_weights(base)
    return hash_files(base.folder, base.patterns)


def folder_pin(files: dict[str, str]) -> str:
    """Returns one SHA-256 over the result of `hash_model`: for a folder, what the commit is for a hub model."""
    return hashlib.sha256("".join(f"{sha256}  {name}\n" for name, sha256 in files.items()).encode()).hexdigest()


def _fetch(base: ModelFiles, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    with _hub_errors(base):
        return Path(
            snapshot_download(base.name, revision=base.revision, allow_patterns=patterns, ignore_patterns="*/*")
        )


def _require_weights(base: ModelFiles, folder: AnyPath) -> None:
    if not any(folder.glob(WEIGHT_FILES[0])):
        anew = " To train it from its config, set model.from_scratch to true." if base.section == "model" else ""
        raise InputError(
            f"{base.section}.name: {base.name} has no model.safetensors, and pickled weights aren't loaded. "
            f"Save it again with transformers' save_pretrained and name that folder.{anew}"
        )


@contextmanager
def _hub_errors(base: ModelFiles) -> Iterator[None]:
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx  # the library that this release of the hub uses

    name, revision = base.name, base.revision
    where = f"{base.section}.name: {quote(name, 300)}"
    # Under `ray job submit`, what looks like a hub id may be a folder that stayed behind.
    as_folder = f" As a folder, it {cause}" if (cause := left_out(Path(name))) else ""
    try:
        yield
    except errors.GatedRepoError:
        raise InputError(f"{where} is gated. Accept its terms on the hub, and set HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        raise InputError(
            f"{base.section}.revision: {name} has no revision {quote(revision)}. Correct it or leave it out."
        ) from None
    except (errors.HFValidationError, errors.RepositoryNotFoundError):
        raise InputError(
            f"{where} is neither a folder nor a model on the hub. "
            f"Check the spelling; for a private model, set HF_TOKEN.{as_folder}"
        ) from None
    except errors.LocalEntryNotFoundError:
        at = f" at revision {quote(revision)}" if revision else ""
        raise InputError(
            f"{where} is not a folder, is not whole in the cache{at}, and the hub didn't supply it. "
            f"Check the spelling and the network, and that HF_HUB_OFFLINE is unset.{as_folder}"
        ) from None
    except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
        raise InputError(f"{where}: the hub answered: {first_line(error)}. Check the name.") from None
    except httpx.TransportError as error:
        raise StorageError(
            f"{where} didn't arrive from the hub ({first_line(error)}). Check the network and any proxy."
        ) from None

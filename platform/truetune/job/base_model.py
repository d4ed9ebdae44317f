"""Finds the base model, in a folder, at a URI or on the hub, and says exactly which one it is."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from truetune.errors import InputError, StorageError, quote
from truetune.job.hashes import hash_files
from truetune.job.hub import download_file, download_if_possible, download_matching, has_file
from truetune.job.model_cache import fetch_missing, local_folder
from truetune.job.model_files import LICENCE_FILES, SMALL_FILES, WEIGHT_FILES, ModelFiles
from truetune.job.named_template import names_a_model, read_template, template_in
from truetune.job.schema import Model, Source
from truetune.storage.location import AnyPath, locate


def find_model(
    model: Source, section: str = "model", *, name_setting: str | None = None, revision_setting: str | None = None
) -> ModelFiles:
    """Resolves a model's revision and fetches everything but its weights.

    Errors name the `section`'s keys, such as `model.name` and `model.revision`. If the user gave the model in another
    way, `name_setting` and `revision_setting` say what to call those instead, such as `--base-model`.
    """
    base = ModelFiles(model.name, model.revision, Path(), model.trust_remote_code, section)
    base = replace(base, quantize=model.quantize, quantize_experts=model.quantize_experts)
    base = replace(
        base, name_setting=name_setting or f"{section}.name", revision_setting=revision_setting or f"{section}.revision"
    )
    if isinstance(model, Model):
        template = model.chat_template and _find_template(model.chat_template)
        base = replace(base, has_weights=not model.from_scratch, new_tokens=tuple(model.new_tokens), dtype=model.dtype)
        base = replace(base, chat_template=template, chat_template_kwargs=model.chat_template_kwargs or {})
        base = replace(base, processor_kwargs=model.processor_kwargs or {}, train_vision=model.train_vision)
    folder = locate(model.name)
    if "://" in model.name or folder.is_dir():
        if not (folder / "config.json").is_file():
            raise InputError(
                f"{base.name_setting}: the folder {folder} has no config.json. Name a folder that transformers' "
                "save_pretrained wrote, such as a run's model/."
            )
        if base.has_weights:
            _require_weights(base, folder)
        here = local_folder(folder, base.patterns)
        fetch_missing(folder, SMALL_FILES, here)
        return replace(base, name=str(folder.resolve()), revision=None, folder=here)
    base = replace(base, revision=download_file(base, "config.json").parent.name)
    return replace(base, folder=download_matching(base, SMALL_FILES))


def _find_template(name: str) -> str:
    """Returns the source of a built-in template, of a file, or of the model of this name."""
    if not names_a_model(name):
        return read_template(name)
    try:
        # With from_scratch, the model needs no weights.
        lender = find_model(Model(name=name, from_scratch=True), name_setting="model.chat_template")
    except (InputError, StorageError) as error:
        raise type(error)(f"{error} Or name chatml, plain or a .jinja file.") from None
    if not (template := template_in(lender.folder)):
        raise InputError(f"model.chat_template: {quote(name, 300)} has no chat template. Name a model that has one.")
    return template


def fetch_weights(base: ModelFiles) -> None:
    """Downloads the weights into `base.folder`, and beside them any licence files that can be had."""
    if not base.has_weights:
        return
    if base.revision:
        _require_weights(base, download_matching(base, WEIGHT_FILES))
        download_if_possible(base, LICENCE_FILES)
    else:
        fetch_missing(locate(base.name), WEIGHT_FILES, base.folder)
        with suppress(StorageError, OSError):
            fetch_missing(locate(base.name), LICENCE_FILES, base.folder)


def fetch_adapter(name: str) -> Path:
    """Downloads an adapter from the hub, and returns its folder."""
    adapter = ModelFiles(name, None, Path(), section="adapter", name_setting="--adapters")
    return download_matching(adapter, [*SMALL_FILES, "adapter_model.safetensors"])


def is_hub_adapter(name: str) -> bool:
    """Returns whether the hub, or its cache, has an adapter of this name."""
    return has_file(ModelFiles(name, None, Path()), "adapter_config.json")


def hash_model(base: ModelFiles) -> dict[str, str]:
    """Fetches the weights, and returns the SHA-256 of each file that can affect training."""
    fetch_weights(base)
    return hash_files(base.folder, base.patterns)


def folder_pin(files: dict[str, str]) -> str:
    """Returns one SHA-256 over the result of `hash_model`: for a folder, what the commit is for a hub model."""
    return hashlib.sha256("".join(f"{sha256}  {name}\n" for name, sha256 in files.items()).encode()).hexdigest()


def _require_weights(base: ModelFiles, folder: AnyPath) -> None:
    if not any(folder.glob(WEIGHT_FILES[0])):
        anew = " To train it from its config, set model.from_scratch to true." if base.section == "model" else ""
        raise InputError(
            f"{base.name_setting}: {base.name} has no model.safetensors, and pickled weights aren't loaded. "
            f"Save it again with transformers' save_pretrained and name that folder.{anew}"
        )


def fetch_pinned(name: str, revision: str | None, section: str, name_setting: str) -> tuple[ModelFiles, str]:
    """Returns a model's files on this machine, with its weights, and their pin: the hub's commit, or their hash."""
    files = find_model(Source(name=name, revision=revision), section, name_setting=name_setting)
    fetch_weights(files)
    return files, files.revision or folder_pin(hash_model(files))

"""Chooses a merged model's configs, tokenizer, chat template and prompting from among its adapters' and its base's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from truetune.data.prompting import prompting_in
from truetune.errors import InputError
from truetune.export.assets import (
    GENERATION,
    PROCESSOR,
    TEMPLATE,
    TEMPLATES,
    TOKENIZER_FILES,
    VOCABULARIES,
    ModelAssets,
    inherited,
    with_pad_token,
    with_prompting,
)
from truetune.export.merge.adapters import Adapter
from truetune.job.model_files import ModelFiles
from truetune.job.named_template import template_in
from truetune.storage.json_objects import read_object


def merged_assets(
    base: ModelFiles, adapters: Sequence[Adapter], changes: dict[str, Any]
) -> tuple[ModelAssets, Adapter | None]:
    """Returns the assets, and the adapter that the tokenizer is from, if any.

    Each file comes from the last adapter that has it, or else from the base. Of the adapters' tokenizers, the one with
    the most tokens is taken.
    """
    owners = [adapter for adapter in reversed(adapters) if ModelAssets.of(adapter.folder, VOCABULARIES).files]
    owner = max(owners, key=lambda adapter: token_count(adapter.folder), default=None)
    source = owner.folder if owner else base.folder
    if not ModelAssets.of(source, VOCABULARIES).files:
        raise InputError(
            f"{base.name}: has no tokenizer, and no adapter has one. Save the model's tokenizer beside it."
        )
    assets = inherited(base, changes) | with_pad_token(ModelAssets.of(source, TOKENIZER_FILES), source, base)
    sentencepiece = ModelAssets.of(base.folder, ["*.model"])  # its own file, which PEFT's users lose
    if sentencepiece.files and token_count(source) == token_count(base.folder):
        assets = sentencepiece | assets
    folders = [*(adapter.folder for adapter in reversed(adapters)), base.folder]
    if not template_in(source):
        for folder in folders:
            if template := template_in(folder):
                assets |= ModelAssets(ModelAssets.of(folder, TEMPLATES[1:]).files, {TEMPLATE: template})
                break
    for adapter in adapters:
        assets |= ModelAssets.of(adapter.folder, [GENERATION, PROCESSOR])
    prompting = next(filter(None, (prompting_in(adapter.folder) for adapter in reversed(adapters))), None)
    return with_prompting(assets, prompting) if prompting else assets, owner


def token_count(folder: Path) -> int:
    """Returns the size of a folder's tokenizer, or 0 if it has no tokenizer.json."""
    if not (path := folder / VOCABULARIES[0]).is_file():
        return 0
    spec = read_object(path)
    return max(
        [len(spec.get("model", {}).get("vocab", ())), *(token["id"] + 1 for token in spec.get("added_tokens", ()))]
    )

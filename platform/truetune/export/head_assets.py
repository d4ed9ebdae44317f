"""What a saved model with a head for labels or scores has in its config and its tokenizer's."""

import json
from typing import Any

from truetune.data.tokenize.loading import load_tokenizer, stop_ids
from truetune.export.assets import SETTINGS, ModelAssets
from truetune.job.model_files import ModelFiles
from truetune.job.model_head import IN_ADAPTER

FORMAT_VERSION = 1


def head_changes(model: Any, base: ModelFiles) -> dict[str, Any]:
    """Returns the changes to the base's config, which are none if the model writes text."""
    if not base.head:
        return {}
    tokenizer = load_tokenizer(base)
    pad = _pad_token(tokenizer)
    ids = {"pad_token_id": pad and tokenizer.convert_tokens_to_ids(pad)}
    return {"architectures": model.config.architectures} | base.head.config | ids


def as_adapters_file(changes: dict[str, Any]) -> ModelAssets:
    return ModelAssets(texts={IN_ADAPTER: json.dumps({"format_version": FORMAT_VERSION, "config": changes}, indent=2)})


def with_own_pad_token(assets: ModelAssets, tokenizer: Any) -> ModelAssets:
    """Returns the tokenizer's files with the pad token that `head_changes` has named."""
    if pad := _pad_token(tokenizer):
        for name in (name for name in SETTINGS if assets.read(name)):
            assets = assets.with_json(name, assets.read(name) | {"pad_token": pad})
    return assets


def _pad_token(tokenizer: Any) -> str | None:
    """Returns a special token that ends no input, if there is one.

    transformers' head reads the last token that isn't the pad token, so a stop token in that role would be passed over.
    """
    special = [each.content for _, each in sorted(tokenizer.added_tokens_decoder.items()) if each.special]
    stops = tokenizer.convert_ids_to_tokens(stop_ids(tokenizer))
    unfit = (*stops, *(token for token in special if token in str(tokenizer.chat_template)), tokenizer.unk_token, None)
    return next((token for token in (tokenizer.pad_token, *reversed(special)) if token not in unfit), None)

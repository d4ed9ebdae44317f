"""The tokenizer, the processor and the generation config that a run trained with, as changes to the base's files."""

import json
from typing import Any

from truetune.data.images.processor import processor_files
from truetune.data.tokenize.loading import load_tokenizer, stop_ids
from truetune.export.assets import (
    GENERATION,
    PROCESSOR,
    TEMPLATE,
    TEMPLATES,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    ModelAssets,
    greedy,
    inherited,
    with_pad_token,
)
from truetune.export.head_assets import with_own_pad_token
from truetune.job.model_files import ModelFiles

BACKEND = "tokenizer.json"


def trained_assets(base: ModelFiles) -> ModelAssets:
    """Returns the tokenizer with the job's template and tokens, and a greedy generation config with its stop tokens."""
    tokenizer = load_tokenizer(base)
    assets = ModelAssets.of(base.folder, TOKENIZER_FILES)
    if base.chat_template or base.chat_template_kwargs:
        assets = _with_template(assets, base, tokenizer.chat_template)
    elif tokenizer.chat_template and not (TEMPLATE in assets.files or "chat_template" in assets.read(TOKENIZER_CONFIG)):
        assets |= ModelAssets(texts={TEMPLATE: tokenizer.chat_template})  # only the processor had it
    if base.new_tokens:
        assets = _with_tokens(assets, json.loads(tokenizer.backend_tokenizer.to_str()))
    if "tokenizer_class" not in (settings := assets.read(TOKENIZER_CONFIG)):  # an adapter has no config.json to tell it
        kind = type(tokenizer).__name__.replace("TokenizersBackend", "PreTrainedTokenizerFast")  # as 4.57 knows it too
        assets = assets.with_json(TOKENIZER_CONFIG, settings | {"tokenizer_class": kind})
    assets |= ModelAssets.of(base.folder, [PROCESSOR])
    if base.processor_kwargs:
        assets |= ModelAssets(texts=processor_files(base.folder, base.processor_kwargs))
    generation = greedy(inherited(base, {}).read(GENERATION))
    stops = generation.get("eos_token_id")
    if not isinstance(stops, list):
        stops = [] if stops is None else [stops]
    if more := [stop for stop in stop_ids(tokenizer) if stop not in stops]:
        generation["eos_token_id"] = [*stops, *more]
    assets |= ModelAssets.of(base.folder, [GENERATION])
    assets = with_pad_token(assets.with_json(GENERATION, generation), base.folder, base)
    return with_own_pad_token(assets, tokenizer) if base.head else assets


def _with_template(assets: ModelAssets, base: ModelFiles, template: Any) -> ModelAssets:
    """Writes the template, and leaves none of the base's for some loader to prefer."""
    own = ModelAssets.of(base.folder, TEMPLATES).files
    sources = template if isinstance(template, dict) else {"default": template}
    texts = {
        TEMPLATE if name == "default" else f"additional_chat_templates/{name}.jinja": sources[name] for name in sources
    }
    assets = ModelAssets({name: path for name, path in assets.files.items() if name not in own}, texts)
    settings = assets.read(TOKENIZER_CONFIG)
    settings.pop("chat_template", None)
    return assets.with_json(TOKENIZER_CONFIG, settings)


def _with_tokens(assets: ModelAssets, backend: dict[str, Any]) -> ModelAssets:
    """Returns the assets with the added tokens of `backend`, the content of a tokenizer.json."""
    added = backend["added_tokens"]
    settings = assets.read(TOKENIZER_CONFIG)
    if "added_tokens_decoder" in settings:  # which transformers then goes by
        listed = {str(token["id"]): {key: token[key] for key in token if key != "id"} for token in added}
        assets = assets.with_json(TOKENIZER_CONFIG, settings | {"added_tokens_decoder": listed})
    return assets.with_json(BACKEND, (assets.read(BACKEND) or backend) | {"added_tokens": added})

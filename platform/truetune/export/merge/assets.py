"""Chooses a merged model's configs, tokenizer and chat template from among its adapters' and its base's."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from truetune.errors import InputError, refusing_model
from truetune.export.merge.adapters import Adapter
from truetune.export.stored import read_object
from truetune.export.writer import GENERATION, ModelAssets, files_matching, inherited_files
from truetune.job.model_files import ModelFiles
from truetune.job.named_template import template_in

VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken")
SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
TOKENIZER_FILES = (
    *VOCABULARIES,
    *SETTINGS,
    "merges.txt",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)


def merged_assets(
    base: ModelFiles, config: dict[str, Any], adapters: Sequence[Adapter], changes: dict[str, Any]
) -> tuple[ModelAssets, Adapter | None]:
    """Returns the assets, and the adapter that the tokenizer is from, if any.

    Each is that of the last adapter that has one, or else the base's. But a tokenizer with more tokens wins.
    """
    owners = [adapter for adapter in reversed(adapters) if files_matching(adapter.folder, VOCABULARIES)]
    owner = max(owners, key=lambda adapter: token_count(adapter.folder), default=None)
    source = owner.folder if owner else base.folder
    if not files_matching(source, VOCABULARIES):
        raise InputError(
            f"{base.name}: has no tokenizer, and no adapter has one. Save the model's tokenizer beside it."
        )
    files = inherited_files(base, config)
    tokenizer = None
    if any(read_object(path).get("pad_token") for path in files_matching(source, SETTINGS).values()):
        files |= files_matching(source, TOKENIZER_FILES)
    else:
        tokenizer = _padded(source, base)
    texts: dict[str, str] = {}
    folders = [*(adapter.folder for adapter in reversed(adapters)), base.folder]
    for folder in folders if not template_in(source) else ():
        if template := template_in(folder):
            files |= files_matching(folder, ["additional_chat_templates/*.jinja"])
            texts["chat_template.jinja"] = template
            break
    generation = next((read_object(folder / GENERATION) for folder in folders if (folder / GENERATION).is_file()), None)
    if generation is None:
        ids = (config.get("text_config") or {}) | config
        generation = {
            key: ids[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if ids.get(key) is not None
        }
    for name, document in (("config.json", _changed(config, changes)), (GENERATION, generation)):
        texts[name] = json.dumps(document, indent=2, sort_keys=True) + "\n"
    return ModelAssets(files, texts, tokenizer), owner


def token_count(folder: Path) -> int:
    """Returns the size of a folder's tokenizer, or 0 if it has no tokenizer.json."""
    if not (path := folder / VOCABULARIES[0]).is_file():
        return 0
    spec = read_object(path)
    return max(
        [len(spec.get("model", {}).get("vocab", ())), *(token["id"] + 1 for token in spec.get("added_tokens", ()))]
    )


def _padded(folder: Path, base: ModelFiles) -> Any:
    """Loads a tokenizer and gives it a pad token. Its class may have one, or an EOS, that its files don't name."""
    from transformers import AutoTokenizer

    with refusing_model(f"{folder}:", f"{folder}: the tokenizer can't be loaded", "Save it again."):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=base.trust_remote_code)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def _changed(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Returns the config with `changes`, also in the text_config of a model of several parts."""
    changed = config | changes
    if "dtype" in changes and "torch_dtype" in config:  # its name in older releases
        changed["torch_dtype"] = changes["dtype"]
    if isinstance(text := config.get("text_config"), dict):
        changed["text_config"] = _changed(text, changes)
        if "vocab_size" not in config:
            changed.pop("vocab_size", None)
    return changed

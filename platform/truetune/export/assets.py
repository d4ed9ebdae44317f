"""All that a merged model needs beside its weights: configs, the tokenizer and its chat template."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truetune.errors import InputError, first_line
from truetune.export.merge.adapters import Adapter
from truetune.export.stored import read_object
from truetune.job.base_model import ModelFiles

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
MODEL_FILES = ("*processor_config.json", "LICENSE*", "NOTICE*")
GENERATION = "generation_config.json"


@dataclass(frozen=True)
class ModelAssets:
    files: dict[str, Path]  # to copy
    texts: dict[str, str]  # to write
    tokenizer: Any  # if it is to be saved anew
    tokenizer_from: Adapter | None

    def write(self, folder: Path) -> None:
        for name, path in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)
        for name, text in self.texts.items():
            (folder / name).write_text(text, "utf-8")


def merged_assets(
    base: ModelFiles, config: dict[str, Any], adapters: Sequence[Adapter], changes: dict[str, Any]
) -> ModelAssets:
    """Each is that of the last adapter that has one, or else the base's. But a tokenizer with more tokens wins."""
    owners = [adapter for adapter in reversed(adapters) if _files(adapter.folder, VOCABULARIES)]
    owner = max(owners, key=lambda adapter: token_count(adapter.folder), default=None)
    source = owner.folder if owner else base.folder
    if not _files(source, VOCABULARIES):
        raise InputError(
            f"{base.name}: has no tokenizer, and no adapter has one. Save the model's tokenizer beside it."
        )
    files = _files(base.folder, [*MODEL_FILES, *["*.py"] * ("auto_map" in config or base.trust_remote_code)])
    tokenizer = None
    if any(read_object(path).get("pad_token") for path in _files(source, SETTINGS).values()):
        files |= _files(source, TOKENIZER_FILES)
    else:
        tokenizer = _padded(source, base)
    texts: dict[str, str] = {}
    folders = [*(adapter.folder for adapter in reversed(adapters)), base.folder]
    for folder in folders if not _template(source) else ():
        if template := _template(folder):
            files |= _files(folder, ["additional_chat_templates/*.jinja"])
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
    return ModelAssets(files, texts, tokenizer, owner)


def token_count(folder: Path) -> int:
    """0 where there is no tokenizer.json to say."""
    if not (path := folder / VOCABULARIES[0]).is_file():
        return 0
    spec = read_object(path)
    return max(
        [len(spec.get("model", {}).get("vocab", ())), *(token["id"] + 1 for token in spec.get("added_tokens", ()))]
    )


def _template(folder: Path) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text("utf-8", "replace")
    named = read_object(folder / SETTINGS[0]).get("chat_template") if (folder / SETTINGS[0]).is_file() else None
    if isinstance(named, list):
        return next((each.get("template") for each in named if each.get("name") == "default"), None)
    return named


def _padded(folder: Path, base: ModelFiles) -> Any:
    """Its class may have a pad token or an EOS that its files don't name."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=base.trust_remote_code)
    except Exception as error:  # transformers has no error of its own for a file that it can't use
        fix = "Read its code, then pass --trust-remote-code" if "trust_remote_code" in str(error) else "Save it again"
        raise InputError(f"{folder}: the tokenizer can't be loaded ({first_line(error)}). {fix}.") from None
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def _changed(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A model of several parts keeps its language model's settings in text_config, and some at the top too."""
    changed = config | changes
    if "dtype" in changes and "torch_dtype" in config:  # its name in older releases
        changed["torch_dtype"] = changes["dtype"]
    if isinstance(text := config.get("text_config"), dict):
        changed["text_config"] = _changed(text, changes)
        if "vocab_size" not in config:
            changed.pop("vocab_size", None)
    return changed


def _files(folder: Path, patterns: Sequence[str]) -> dict[str, Path]:
    return {
        str(path.relative_to(folder)): path
        for pattern in patterns
        for path in sorted(folder.glob(pattern))
        if path.is_file()
    }

"""The files beside a model's weights. They are the base's, byte for byte, but for what training changed."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from shutil import copyfile
from typing import Any

from truetune.data.prompting import PROMPTING, Prompting
from truetune.errors import refusing_model
from truetune.job.model_files import LICENCE_FILES, ModelFiles
from truetune.storage.json_objects import read_object

CONFIG = "config.json"
GENERATION = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken")
SETTINGS = (TOKENIZER_CONFIG, "special_tokens_map.json")
TEMPLATES = ("chat_template.*", "additional_chat_templates/*.jinja")
TOKENIZER_FILES = (*VOCABULARIES, *SETTINGS, *TEMPLATES, "merges.txt", "added_tokens.json", "tekken.json")
PROCESSOR = "*processor*.json"
INHERITED = (CONFIG, GENERATION, PROCESSOR, *LICENCE_FILES)
# The keys of a generation config that name special tokens, or have no say in which token comes next.
NOT_DECODING = re.compile(
    r"(bos|eos|pad|decoder_start)_token_id|_.*|transformers_version|output_.*|.*cache.*|.*compile.*"
)


@dataclass(frozen=True)
class ModelAssets:
    files: dict[str, Path] = field(default_factory=dict)  # to copy
    texts: dict[str, str] = field(default_factory=dict)  # to write, over those

    @staticmethod
    def of(folder: Path, patterns: Iterable[str]) -> "ModelAssets":
        paths = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
        return ModelAssets({str(path.relative_to(folder)): path for path in paths if path.is_file()})

    def __or__(self, other: "ModelAssets") -> "ModelAssets":
        kept = {name: text for name, text in self.texts.items() if name not in other.files}
        return ModelAssets(self.files | other.files, kept | other.texts)

    def read(self, name: str) -> dict[str, Any]:
        """Returns a JSON file's object, which is empty if there is no such file."""
        if name in self.texts:
            return json.loads(self.texts[name])
        return read_object(self.files[name]) if name in self.files else {}

    def with_json(self, name: str, value: dict[str, Any]) -> "ModelAssets":
        """Returns the assets with this as a file's object. A file that holds it already stays as it is."""
        if value == self.read(name):
            return self
        return replace(self, texts=self.texts | {name: json.dumps(value, indent=2, ensure_ascii=False) + "\n"})

    def write(self, folder: Path) -> None:
        for name, path in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            copyfile(path, folder / name)
        for name, text in self.texts.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text, "utf-8")


def inherited(base: ModelFiles, changes: dict[str, Any]) -> ModelAssets:
    """Returns the base's configs with `changes`, its processor's files, its licence and any code of its own."""
    config = read_object(base.folder / CONFIG)
    code = ["*.py"] if "auto_map" in config or base.trust_remote_code else []
    assets = ModelAssets.of(base.folder, [*INHERITED, *code])
    config.pop("transformers_weights", None)  # ours have the usual names
    if GENERATION not in assets.files:
        ids = (config.get("text_config") or {}) | config
        keys = ("bos_token_id", "eos_token_id", "pad_token_id")
        assets |= ModelAssets(
            texts={GENERATION: json.dumps({key: ids[key] for key in keys if ids.get(key) is not None})}
        )
    return assets.with_json(CONFIG, _changed(config, changes))


def greedy(generation: dict[str, Any]) -> dict[str, Any]:
    """Returns a generation config with no sampling, penalty, beams, banned token or limit: evaluation uses none."""
    kept = {key: value for key, value in generation.items() if NOT_DECODING.fullmatch(key)}
    return kept if kept == generation else kept | {"do_sample": False}


def with_prompting(assets: ModelAssets, prompting: Prompting) -> ModelAssets:
    """Returns the assets of a model that is to be asked in this way, and decoded greedily."""
    assets |= ModelAssets(texts={PROMPTING: prompting.to_json()})
    return assets.with_json(GENERATION, greedy(assets.read(GENERATION)))


def with_pad_token(assets: ModelAssets, folder: Path, base: ModelFiles) -> ModelAssets:
    """Names EOS as the pad token of the tokenizer in `folder`, if it has none."""
    if any(assets.read(name).get("pad_token") for name in SETTINGS):
        return assets
    from transformers import AutoTokenizer  # its class may have one, or an EOS, that its files don't name

    with refusing_model(f"{folder}:", f"{folder}: the tokenizer can't be loaded", "Save it again."):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=base.trust_remote_code)
    pad = {"pad_token": tokenizer.pad_token or tokenizer.eos_token}
    for name in SETTINGS:
        if name == TOKENIZER_CONFIG or "pad_token" in assets.read(name):
            assets = assets.with_json(name, assets.read(name) | pad)
    return assets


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


def own_stops(base: ModelFiles, config: Any = None) -> tuple[int, ...]:
    """Returns the ids that the model's own files say it stops on. A loaded `config` adds its class's defaults."""
    generation = read_object(path) if (path := base.folder / GENERATION).is_file() else {}
    if config is None:
        stored = read_object(base.folder / CONFIG)
        named = [each.get("eos_token_id") for each in (generation, stored, stored.get("text_config") or {})]
    else:
        configs = (config, config.get_text_config())
        named = [generation.get("eos_token_id"), *(getattr(each, "eos_token_id", None) for each in configs)]
    return tuple(stop for each in named for stop in (each if isinstance(each, list) else [each]) if stop is not None)

"""Gives a model a head over labels, or for one score, and chooses the weights that the head starts from."""

import functools
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn

from truetune.distributed.shards import fill
from truetune.errors import InputError
from truetune.job.model_files import WEIGHT_FILES, ModelFiles
from truetune.job.model_head import CLASS_ENDING, LAYER, ModelHead, saved_head
from truetune.storage.tensor_files import TOKEN_HEAD

EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|word_embeddings|embed_in)\.weight")


def with_head(config: Any, base: ModelFiles) -> Any:
    """Returns the config, changed in place to describe the head that `base` asks for, if it asks for one."""
    if not base.head:
        return config
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise InputError(
            f"{base.name_setting}: transformers has no class that gives {base.name} a head for labels or scores. "
            "Name another model."
        )
    kind: Any = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    config.architectures = [kind.__name__]
    described = base.head.config
    config.update(described | {"id2label": dict(enumerate(described["id2label"].values()))})
    return config


def has_head(model: Any) -> bool:
    config = getattr(model, "config", None)
    return (getattr(config, "architectures", None) or [""])[0].endswith(CLASS_ENDING)


def use_as_output_layer(model: Any, base: ModelFiles) -> None:
    """Has a model with such a head give it as its output layer, so that all else treats it as it would any head."""
    if not has_head(model):
        return
    if type(getattr(model, LAYER, None)) is not nn.Linear:
        raise InputError(f"{base.name_setting}: {base.name} has no head on its last token. Name a decoder model.")
    model.get_output_embeddings = functools.partial(getattr, model, LAYER)


def is_new(base: ModelFiles) -> bool:
    """Returns whether the model is to have a head that its files lack."""
    return base.head is not None and base.head != saved_head(base.folder)


@torch.no_grad()
def start_head(model: Any, base: ModelFiles) -> None:
    """Fills a new head: with zeros for a score, and for labels with what the model would write their words by."""
    if not (base.head and is_new(base)):
        return
    layer = getattr(model, LAYER)
    rows = _label_rows(base, base.head) if base.head.labels and base.has_weights else None
    fill(layer.weight, torch.zeros(layer.weight.shape) if rows is None else rows - rows.mean(0))
    if layer.bias is not None:
        fill(layer.bias, torch.zeros(layer.bias.shape))


def _label_rows(base: ModelFiles, head: ModelHead) -> Tensor | None:
    """Returns, for each label, the mean of the output rows of its tokens. Only those rows are read from the files."""
    from truetune.data.tokenize.loading import load_tokenizer

    tokenizer, found = load_tokenizer(base), dict[str, Path]()
    for file in sorted(base.folder.glob(WEIGHT_FILES[0])):
        with safe_open(file, "pt") as opened:
            found |= dict.fromkeys(opened.keys(), file)
    names = [*filter(TOKEN_HEAD.fullmatch, found), *filter(EMBEDDING.fullmatch, found)]  # a tied head isn't stored
    if not (name := next((each for each in names if each.endswith("weight")), None)):
        return None
    words = [" " + re.sub(r"[_\-./]+", " ", label).strip() for label in head.labels]
    with safe_open(found[name], "pt") as opened:
        matrix = opened.get_slice(name)
        tokens = tokenizer(words, add_special_tokens=False).input_ids
        return torch.stack([torch.cat([matrix[id : id + 1] for id in some]).float().mean(0) for some in tokens])

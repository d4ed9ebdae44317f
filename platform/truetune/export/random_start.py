"""A model with seeded random weights, from a config."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from truetune.data.randomness import key
from truetune.data.tokenize.loading import load_tokenizer
from truetune.distributed.placement import Placement
from truetune.errors import InputError, first_line, nearest, quote
from truetune.export.trained import export_trained
from truetune.job.model_files import ModelFiles
from truetune.model.weights.architecture import auto_class
from truetune.model.weights.loading import LoadedModel
from truetune.model.weights.token_rows import make_room


def reshape(config: Any, base: ModelFiles, changes: dict[str, Any] | None) -> Any:
    """Returns the config with `changes`, made anew so that derived values, such as a head's width, follow."""
    if not changes:
        return config
    known = sorted(name for name in config.to_dict() if name[0] != "_" and name != "model_type")
    if unknown := changes.keys() - known:
        name = min(unknown)
        match = config.attribute_map.get(name) or nearest(name, known)
        fix = f"Did you mean {match}?" if match else "Use the keys of its config.json."
        raise InputError(f"model.config: {base.name} has no setting {quote(name)}. {fix}")
    try:
        return type(config).from_dict(config.get_config_dict(base.folder)[0] | changes)
    except Exception as error:  # transformers has no error of its own for values that don't fit
        raise _misfit(error.__cause__ or error) from None


def save_start(config: Any, base: ModelFiles, seed: int, folder: Path) -> None:
    """Writes a model in fp32, initialised as its own class does it, with the base's tokenizer."""
    torch.manual_seed(key("start", seed))
    model = auto_class(config).from_config(config, dtype=torch.float32, trust_remote_code=base.trust_remote_code)
    make_room(model, tuple(load_tokenizer(base).convert_tokens_to_ids(list(base.new_tokens))))
    try:
        with torch.no_grad():
            model(input_ids=torch.zeros((1, 2), dtype=torch.int64), use_cache=False)
    except (RuntimeError, ValueError, IndexError) as error:
        raise _misfit(error) from None
    export_trained(LoadedModel(model, Placement(model)), replace(base, dtype=None), folder)


def _misfit(error: BaseException) -> InputError:
    return InputError(
        f"model.config: the settings don't make a working model ({first_line(error)}). "
        "Check their types, and that the widths and the numbers of heads divide each other."
    )

"""A trained adapter or model, in the files that PEFT and transformers load."""

import copy
from pathlib import Path

import torch
from peft import PeftModel
from safetensors import safe_open
from transformers import AutoConfig, PreTrainedModel

from truetune.data.tokenize.loading import load_tokenizer, stop_ids
from truetune.job.base_model import WEIGHT_FILES, ModelFiles


def save_adapter(
    adapter: PeftModel, base: ModelFiles, folder: Path, gathered: dict[str, torch.Tensor] | None = None
) -> None:
    """`gathered` are a sharded network's trained weights, whole."""
    config = adapter.peft_config["default"]
    config.base_model_name_or_path, config.revision = base.name, base.revision
    config.target_modules = sorted(config.target_modules)  # type: ignore[attr-defined]
    weights = gathered and {f"base_model.model.{name}": weight for name, weight in gathered.items()}
    adapter.save_pretrained(str(folder), save_embedding_layers=False, state_dict=weights)
    # Whoever merges it then gets the job's chat template, and a model that stops where it was taught to.
    save_trimmings(adapter.get_base_model(), base, folder)  # type: ignore[arg-type]


def save_model(model: PreTrainedModel, base: ModelFiles, folder: Path) -> None:
    """A standalone model in the base's dtype, with its tokenizer. It casts `model` in place."""
    torch.nn.Module.to(model, base_dtype(base))
    model.save_pretrained(folder)
    save_trimmings(model, base, folder)


def save_trimmings(model: PreTrainedModel, base: ModelFiles, folder: Path) -> None:
    """The tokenizer, and a generation config that stops where the tokenizer does."""
    tokenizer = load_tokenizer(base)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    if (generation := copy.copy(getattr(model, "generation_config", None))) is not None:
        stops = generation.eos_token_id
        stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
        if more := [end for end in stop_ids(tokenizer) if end not in stops]:
            generation.eos_token_id = [*stops, *more]
        # Once it is changed, its own `save_pretrained` refuses settings that many released models have.
        (folder / "generation_config.json").write_text(generation.to_json_string(use_diff=True))


def base_dtype(base: ModelFiles) -> torch.dtype:
    config = AutoConfig.from_pretrained(base.folder, trust_remote_code=base.trust_remote_code)
    if config.dtype is not None:
        return config.dtype
    with safe_open(min(base.folder.glob(WEIGHT_FILES[0])), "pt") as file:
        tensors = map(file.get_tensor, file.keys())
        return next(tensor.dtype for tensor in tensors if tensor.is_floating_point())

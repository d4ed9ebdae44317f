"""Reads and checks a PEFT LoRA adapter's folder: its config, and the role of each of its tensors."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, PositiveInt, ValidationError

from truetune.errors import InputError, quote
from truetune.export.stored import Stored, blocks, tensors_in
from truetune.storage.json_objects import read_object

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."  # of each tensor's name
PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")  # which leave the base as it is
UNMERGEABLE = {
    "alora_invocation_tokens": "an aLoRA adapter acts only after its invocation tokens, which no fixed weights can do",
    "arrow_config": "Arrow chooses among adapters for each token, which no fixed weights can do",
    "layer_replication": "it adds layers to the base, which Truetune doesn't do",
}
HARMLESS = ("use_rslora", "use_dora", "eva_config", "runtime_config", "loftq_config", "corda_config")
_PART = re.compile(
    r"(?P<module>.+?)(?P<nesting>(?:\.base_layer)*)\.(?P<part>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]"
    r"|lora_magnitude_vector|token_adapter\.trainable_tokens_delta)(?:(?<=vector)\.weight)?"
)
_WRAPPERS = re.compile(r"\.(?:base_layer|token_adapter|original_module|modules_to_save(?:\.default)?)(?=\.)")
OrEmpty = BeforeValidator(lambda value: value or {})


class Settings(BaseModel):
    """The keys of PEFT's LoraConfig that affect the merged weights, with PEFT's defaults."""

    model_config = ConfigDict(allow_inf_nan=False)

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: int | float = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: Annotated[dict[str, PositiveInt], OrEmpty] = {}
    alpha_pattern: Annotated[dict[str, int | float], OrEmpty] = {}
    target_modules: list[str] | str | None = None
    exclude_modules: Any = None
    layers_to_transform: Any = None
    target_parameters: list[str] | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = _by_pattern(self.rank_pattern, module, self.r)
        alpha = _by_pattern(self.alpha_pattern, module, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _by_pattern(patterns: dict[str, Any], module: str, default: Any) -> Any:
    return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)


@dataclass(frozen=True)
class Adapter:
    name: str  # as the user gave it
    folder: Path
    settings: Settings
    # By module and, where several of its parameters are adapted, by how deep PEFT nests them; then by part.
    factors: dict[tuple[str, int], dict[str, Stored]] = field(default_factory=dict)
    tokens: dict[str, Stored] = field(default_factory=dict)  # new rows, by module
    in_place: dict[str, Stored] = field(default_factory=dict)  # whole tensors that PEFT loads into the base's own
    copies: dict[str, Stored] = field(default_factory=dict)  # and those of modules_to_save, which it copies first

    @property
    def parameters(self) -> set[str]:
        """The names of the base model's parameters that the adapter changes. A module counts as its `weight`."""
        modules = [*(module for module, _ in self.factors), *self.tokens]
        return {*(f"{module}.weight" for module in modules), *self.in_place, *self.copies}

    def error(self, message: str) -> InputError:
        return InputError(f"{self.name}: {message}")


def read_adapter(name: str, folder: Path) -> Adapter:
    if not (folder / CONFIG).is_file():
        raise InputError(f"{name}: has no {CONFIG}. Name a folder that PEFT's save_pretrained wrote, or a LoRA run.")
    adapter = Adapter(name, folder, _read_settings(folder / CONFIG))
    if not (folder / WEIGHTS).is_file():
        raise adapter.error(
            f"has no {WEIGHTS}, and a pickle such as adapter_model.bin is never loaded. "
            "If you trust it, load it with PEFT and save it again."
        )
    if not (tensors := tensors_in(folder / WEIGHTS)):
        raise adapter.error(f"{WEIGHTS} holds no tensors. Save the adapter again.")
    for key, tensor in sorted(tensors.items()):
        if tensor.is_float and not all(np.isfinite(tensor.read(rows)).all() for rows in blocks(tensor.shape)):
            raise adapter.error(f"{quote(key, 200)} holds NaN or infinity. Use an earlier checkpoint, or train again.")
        _add_tensor(adapter, key.removeprefix(PREFIX), tensor)
    return adapter


def _add_tensor(adapter: Adapter, key: str, tensor: Stored) -> None:
    """Adds a tensor to the adapter's `factors`, `tokens`, `in_place` or `copies`, according to its key."""
    found = _PART.fullmatch(key)
    if not found:
        parameter = _WRAPPERS.sub("", key)
        owners = [parameter[:index] for index, char in enumerate(parameter) if char == "."]
        saved_modules = tuple(adapter.settings.modules_to_save or ())
        if key == parameter and any(owner.endswith(saved_modules) for owner in owners):
            adapter.copies[parameter] = tensor  # of its two names, PEFT loads this one
        else:
            (adapter.copies if ".modules_to_save." in key else adapter.in_place).setdefault(parameter, tensor)
    elif not tensor.is_float:
        raise adapter.error(f"{quote(key, 200)} is of the type {tensor.dtype}. Save the adapter in a float type.")
    elif found["part"].startswith("token_adapter"):
        adapter.tokens[found["module"]] = tensor
    else:
        adapter.factors.setdefault((found["module"], found["nesting"].count(".")), {})[found["part"]] = tensor


def _read_settings(path: Path) -> Settings:
    config = read_object(path)
    kind, init = config.get("peft_type"), config.get("init_lora_weights")
    if kind is None and config.keys() & {"lora_parameters", "fine_tune_type"}:
        raise InputError(
            f"{path}: is an MLX adapter, whose tensors PEFT can't read. Make a model of it with `mlx_lm.fuse`, adding "
            "--dequantize for a quantised base, and name that model."
        )
    if kind != "LORA":
        raise InputError(f"{path}: peft_type is {quote(kind)}, and only LoRA adapters are merged. Use PEFT for it.")
    if init not in PLAIN_INITS:
        raise InputError(
            f"{path}: init_lora_weights is {quote(init)}. Like PiSSA, OLoRA, LoftQ and CorDA, such an adapter was "
            "trained on a changed base. Save it as plain LoRA with PEFT's path_initial_model_for_weight_conversion; "
            "or, if --base-model is that changed base, set init_lora_weights to true."
        )
    for key, value in config.items():
        if not value or key in HARMLESS:
            continue
        if key in UNMERGEABLE:
            raise InputError(f"{path}: {key} is set: {UNMERGEABLE[key]}. Keep it as an adapter.")
        if key.startswith("use_") or key.endswith("_config"):
            raise InputError(f"{path}: {quote(key)} is set, a variant of LoRA that isn't merged here. Use PEFT for it.")
    try:
        settings = Settings.model_validate(config)
        targets = [settings.target_modules] if isinstance(settings.target_modules, str) else []
        for pattern in (*settings.rank_pattern, *settings.alpha_pattern, *targets):
            re.compile(rf"(.*\.)?({pattern})")
    except ValidationError as errors:
        error = errors.errors()[0]
        raise InputError(f"{path}: {error['loc'][0]} is {quote(error['input'])}. {error['msg']}.") from None
    except re.error as error:
        raise InputError(f"{path}: {quote(pattern)} is no regular expression ({error.msg}). Correct it.") from None
    return settings

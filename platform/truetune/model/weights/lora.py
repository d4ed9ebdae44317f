"""Adds LoRA to a model, using PEFT."""

import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners import lora as peft_lora
from torch import nn

from truetune import compat
from truetune.data.randomness import key
from truetune.errors import InputError, refusing
from truetune.job.model_files import ModelFiles
from truetune.model.weights import lora_targets
from truetune.model.weights.architecture import carried_weights
from truetune.model.weights.score_head import has_head

if TYPE_CHECKING:
    from truetune.job.schema import Lora


def add_lora(model: Any, lora: "Lora | None", base: ModelFiles, seed: int = 0) -> PeftModel | None:
    """Adds LoRA layers to the model in place, and returns PEFT's wrapper. If `lora` is None, it returns None.

    `seed` decides the layers' initial values.
    """
    if lora is None:
        return None
    torch.manual_seed(key("start", seed))
    stacks: list[str] = []  # the stacked weights of experts that get LoRA
    if base.peft_targets:
        modules: Any = base.peft_targets
    else:
        modules, stacks = lora_targets.targets(model, lora, base)
    saved = [
        weight
        for each in lora_targets.saved_modules(model, lora, base).values()
        for weight in each.parameters(recurse=False)
    ]
    config = LoraConfig(
        r=lora.r,
        lora_alpha=int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,  # type: ignore[arg-type]
        lora_dropout=0 if stacks else lora.dropout,  # PEFT refuses any dropout if experts are adapted; see below
        target_modules=modules,
        target_parameters=stacks or None,
        exclude_modules=lora_targets.towers(model) if base.peft_targets else None,
        trainable_token_indices=_token_rows(model, base, modules, set(saved)),
        use_rslora=lora.use_rslora,
        use_dora=lora.use_dora,
        task_type=None if has_head(model) else "CAUSAL_LM",  # under SEQ_CLS, PEFT would wrap a copy of the head
    )
    fix = "Name linear or embedding layers in lora.target_modules."
    # PEFT warns of transposed and tied layers, both of which we handle.
    quiet = warnings.catch_warnings(action="ignore", category=UserWarning)
    with refusing(f"lora: PEFT can't adapt {base.name}", fix, ValueError), quiet, compat.peft_without_bitsandbytes():
        adapter = get_peft_model(model, config)
    assert isinstance(adapter, PeftModel)
    if not base.peft_targets:
        # Restore our list. PEFT shortens a long one to suffixes, which would also match experts when it is loaded.
        adapter.peft_config["default"].target_modules = modules  # type: ignore[attr-defined]
    if stacks and lora.dropout:  # give the ordinary layers the dropout that PEFT refused
        for layer in model.modules():
            if type(layer) is peft_lora.Linear:
                layer.lora_dropout["default"] = nn.Dropout(lora.dropout)
    # Train `modules_to_save` in place. PEFT would wrap copies of them, which would untie them and lose the fast path.
    for weight in saved:
        weight.data = weight.data.float()
        weight.requires_grad_()
    return adapter


def stored_name(name: str) -> str:
    """Returns the name that a parameter of the model has in PEFT's adapter file."""
    return "base_model.model." + name.replace(".default", "").replace("magnitude_vector.weight", "magnitude_vector")


def whole_weights(model: Any) -> dict[str, nn.Parameter]:
    """Returns the weights that `modules_to_save` trains, tied ones under each of their names."""
    weights = model.named_parameters(remove_duplicate=False)
    return {name: weight for name, weight in weights if weight.requires_grad and ".default" not in name}


def vision_modules(model: Any) -> list[str]:
    """Returns the names of the outermost modules that model.train_vision trains. PEFT can't wrap a list of modules."""
    trained = {weight for weight in carried_weights(model) if weight.requires_grad}
    names: list[str] = []
    for name, module in model.named_modules():
        is_whole = (own := set(module.parameters())) and own <= trained and not isinstance(module, nn.ModuleList)
        if is_whole and not any(name.startswith(f"{outer}.") for outer in names):
            names.append(name)
    return names


def _token_rows(
    model: Any, base: ModelFiles, targets: Iterable[str], saved: set[nn.Parameter]
) -> dict[str, list[int]] | None:
    """Returns PEFT's `trainable_token_indices`, which trains the rows of new tokens, or None if it isn't needed.

    It names the embedding, and the head unless the two are tied. A matrix in `saved` is already trained whole, and is
    left out.
    """
    if not base.trained_tokens:
        return None
    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if any(lora_targets.matches(names[module], list(targets)) for module in (embedding, head)):
        raise InputError(
            "lora.target_modules: PEFT can't adapt the embedding or the head and also train the rows of "
            "model.new_tokens. Leave those two out, or leave out lora."
        )
    ends = [embedding] if head.weight is embedding.weight else [embedding, head]
    return {names[module]: list(base.trained_tokens) for module in ends if module.weight not in saved} or None

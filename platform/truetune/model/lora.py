"""Chooses the layers that LoRA adapts, and has PEFT adapt them."""

import re
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners import lora as peft_lora
from torch import nn
from transformers.pytorch_utils import Conv1D

from truetune.data.randomness import key
from truetune.errors import InputError, nearest, quote, refusing
from truetune.job.model_files import ModelFiles
from truetune.model.architecture import carried_weights, expert_stacks

if TYPE_CHECKING:
    from truetune.job.schema import Lora

ROUTER = re.compile(r"\.(router|gate|\w*expert_gate)(\.|$)")
READ_NOT_CALLED = ("out_proj", "dt_proj")  # a state-space layer hands their weights to its kernel, past any adapter


def add_lora(model: Any, lora: "Lora | None", base: ModelFiles, seed: int = 0) -> PeftModel | None:
    """Puts LoRA layers into the model, with a start that follows the seed, and returns PEFT's wrapper."""
    if lora is None:
        return None
    torch.manual_seed(key("start", seed))
    modules, stacks = (lora.target_modules, []) if base.rules == 1 else _targets(model, lora, base)
    config = LoraConfig(
        r=lora.r,
        lora_alpha=int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,  # type: ignore[arg-type]
        lora_dropout=0 if stacks else lora.dropout,  # PEFT has none for experts, and then refuses it for all
        target_modules=modules,
        target_parameters=stacks or None,
        exclude_modules=_towers(model) if base.rules == 1 else None,
        trainable_token_indices=_token_rows(model, base, modules),
        task_type="CAUSAL_LM",
    )
    fix = "Name linear or embedding layers in lora.target_modules."
    quiet = warnings.catch_warnings(action="ignore", category=UserWarning)  # of transposed and tied layers: we cope
    with refusing(f"lora: PEFT can't adapt {base.name}", fix, ValueError), quiet:
        adapter = get_peft_model(model, config)
    assert isinstance(adapter, PeftModel)
    if base.rules > 1:  # PEFT shortens a long list, to names that on loading it would take for the experts' too
        adapter.peft_config["default"].target_modules = modules  # type: ignore[attr-defined]
    for layer in model.modules() if stacks and lora.dropout else ():
        if type(layer) is peft_lora.Linear:
            layer.lora_dropout["default"] = nn.Dropout(lora.dropout)
    return adapter


def _targets(model: Any, lora: "Lora", base: ModelFiles) -> tuple[list[str], list[str]]:
    """Returns PEFT's `target_modules` and `target_parameters`, which match nothing outside the text model."""
    carried = carried_weights(model)
    text = {name: each for name, each in model.named_modules() if name and not carried & set(each.parameters())}
    stacks = [name for name, weight in expert_stacks(model) if weight not in carried]
    if lora.experts and not stacks:
        raise InputError(f"lora.experts: {base.name} has no stacked experts. Set it to false.")
    if lora.target_modules == "all-linear":
        has_experts = any("experts" in name for name in text)
        chosen = [name for name in text if _is_adapted(model, name) and not (has_experts and ROUTER.search(name))]
    else:
        chosen = [name for name in text if _matches(name, lora.target_modules)]
        # PEFT ignores a name that matches nothing as long as another matches.
        for target in (each for each in lora.target_modules if not any(_matches(name, [each]) for name in chosen)):
            match = nearest(target, {name.rpartition(".")[2] for name in text})
            fix = f"Did you mean {match}?" if match else "Use all-linear."
            fix += " To adapt its experts, set lora.experts to true." * bool(stacks)
            raise InputError(f"lora.target_modules: the text model of {base.name} has no module {quote(target)}. {fix}")
    # PEFT also knows a stack by the names that its parts had in transformers 4.
    former = [name.replace("gate_up_proj", part) for name in stacks for part in ("gate_proj", "up_proj")]
    others = {*dict(model.named_modules()), *stacks, *former} - set(chosen)
    return _suffixes(chosen, others), _suffixes(stacks, others - set(stacks), least=2) * lora.experts


def _towers(model: Any) -> str | None:
    """Returns a pattern for the modules outside the text model, if there are any."""
    carried = carried_weights(model)
    names = {name for name, each in model.named_modules() if (own := set(each.parameters())) and own <= carried}
    outermost = sorted(name for name in names if name.rpartition(".")[0] not in names)
    return rf"({'|'.join(map(re.escape, outermost))})(\..*)?" if outermost else None


def _is_adapted(model: Any, name: str) -> bool:
    """Returns whether `all-linear` takes this module, routers aside."""
    parent, _, own = name.rpartition(".")
    module, is_state_space = model.get_submodule(name), {"A_log", "D"} <= set(dir(model.get_submodule(parent)))
    is_linear = isinstance(module, nn.Linear | Conv1D) and module is not model.get_output_embeddings()
    return is_linear and not (is_state_space and own in READ_NOT_CALLED)


def _suffixes(names: list[str], others: Iterable[str], least: int = 1) -> list[str]:
    """Returns the shortest endings, of `least` parts or more, that match the `names` and none of the `others`."""

    def endings(name: str) -> list[str]:
        parts = name.split(".")
        return [".".join(parts[-count:]) for count in range(least, len(parts) + 1)]

    taken = {ending for other in others for ending in endings(other)}
    return sorted({next((each for each in endings(name) if each not in taken), name) for name in names})


def _matches(name: str, suffixes: Iterable[str]) -> bool:
    return any(f".{name}".endswith(f".{suffix}") for suffix in suffixes)


def _token_rows(model: Any, base: ModelFiles, targets: Iterable[str]) -> dict[str, list[int]] | None:
    """Returns PEFT's `trainable_token_indices`: for the embedding, and for the head unless it is tied to that."""
    if not base.trained_tokens:
        return None
    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if any(_matches(names[module], targets) for module in (embedding, head)):
        raise InputError(
            "lora.target_modules: PEFT can't adapt the embedding or the head and also train the rows of "
            "model.new_tokens. Leave those two out, or leave out lora."
        )
    ends = [embedding] if head.weight is embedding.weight else [embedding, head]
    return {names[module]: list(base.trained_tokens) for module in ends}

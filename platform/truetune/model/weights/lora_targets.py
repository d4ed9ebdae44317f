"""Chooses the modules that LoRA adapts, and those that are trained whole beside it."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from truetune.errors import InputError, nearest, quote
from truetune.job.model_files import ModelFiles
from truetune.model.weights.architecture import carried_weights, expert_stacks

if TYPE_CHECKING:
    from truetune.job.schema import Lora

ROUTER = re.compile(r"\.(router|gate|\w*expert_gate)(\.|$)")
READ_NOT_CALLED = ("out_proj", "dt_proj")  # a state-space layer hands their weights to its kernel, past any adapter


def targets(model: Any, lora: "Lora", base: ModelFiles) -> tuple[list[str], list[str]]:
    """Returns PEFT's `target_modules` and `target_parameters`, which match nothing outside the text model."""
    text, carried = _text_modules(model), carried_weights(model)
    stacks = [name for name, weight in expert_stacks(model) if weight not in carried]
    if lora.experts and not stacks:
        raise InputError(f"lora.experts: {base.name} has no stacked experts. Set it to false.")
    chosen = _named_targets(model, lora, base, bool(stacks))
    adapted = chosen + stacks * lora.experts
    left_out = _excluded(adapted, lora, base) | saved_modules(model, lora, base).keys()
    chosen, kept_stacks = ([name for name in names if name not in left_out] for names in (chosen, stacks))
    if not chosen and not (lora.experts and kept_stacks):
        raise InputError("lora: exclude_modules and modules_to_save leave nothing to adapt. Name fewer modules there.")
    for name in (name for name in chosen if lora.use_dora and not isinstance(text[name], nn.Linear | Conv1D)):
        raise InputError(f"lora.use_dora: {name} is no linear layer. Name it in lora.modules_to_save instead.")
    # PEFT also knows a stack by the names that its parts had in transformers 4.
    former = [name.replace("gate_up_proj", part) for name in stacks for part in ("gate_proj", "up_proj")]
    others = {*dict(model.named_modules()), *stacks, *former} - set(chosen)
    return _suffixes(chosen, others), _suffixes(kept_stacks, others - set(kept_stacks), least=2) * lora.experts


def linear_layers(model: Any) -> list[str]:
    """Returns the modules that `all-linear` stands for."""
    text = _text_modules(model)
    has_experts = any("experts" in name for name in text)
    return [name for name in text if _is_adapted(model, name) and not (has_experts and ROUTER.search(name))]


def saved_modules(model: Any, lora: "Lora", base: ModelFiles) -> dict[str, nn.Module]:
    """Returns the modules whose own weights `modules_to_save` trains, with any that are tied to them."""
    if not lora.modules_to_save:
        return {}
    text, weights = _text_modules(model), set[nn.Parameter]()
    for ending in lora.modules_to_save:  # as in PEFT, `norm` takes `input_layernorm` too
        found = {weight for name, each in text.items() if name.endswith(ending) for weight in each.parameters()}
        if not found:
            raise _no_module("modules_to_save", ending, text, base, "Name one that has weights, such as lm_head.")
        weights |= found
    return {name: each for name, each in text.items() if weights & set(each.parameters(recurse=False))}


def towers(model: Any) -> str | None:
    """Returns a pattern for the modules outside the text model, if there are any."""
    carried = carried_weights(model)
    names = {name for name, each in model.named_modules() if (own := set(each.parameters())) and own <= carried}
    outermost = sorted(name for name in names if name.rpartition(".")[0] not in names)
    return rf"({'|'.join(map(re.escape, outermost))})(\..*)?" if outermost else None


def matches(name: str, wanted: str | Iterable[str]) -> bool:
    """Returns whether a regular expression matches the whole name, or any of a list its last parts, as in PEFT."""
    if isinstance(wanted, str):
        return bool(re.fullmatch(wanted, name))
    return any(f".{name}".endswith(f".{suffix}") for suffix in wanted)


def _text_modules(model: Any) -> dict[str, nn.Module]:
    carried = carried_weights(model)
    return {name: each for name, each in model.named_modules() if name and not carried & set(each.parameters())}


def _named_targets(model: Any, lora: "Lora", base: ModelFiles, has_stacks: bool) -> list[str]:
    if lora.target_modules == "all-linear":
        return linear_layers(model)
    text, wanted = _text_modules(model), lora.target_modules
    chosen = [name for name in text if matches(name, wanted)]
    if isinstance(wanted, str):
        layers = [name for name in text if isinstance(text[name], nn.Linear | Conv1D | nn.Embedding)]
        if chosen := [name for name in chosen if name in layers]:
            return chosen
        raise InputError(
            f"lora.target_modules: {quote(wanted)} matches no layer of {base.name}. A regular expression must match "
            f"a whole name, such as {layers[len(layers) // 2]}."
        )
    # PEFT ignores a name that matches nothing as long as another matches.
    for target in (each for each in wanted if not any(matches(name, [each]) for name in chosen)):
        more = " To adapt its experts, set lora.experts to true." * has_stacks
        raise _no_module("target_modules", target, text, base, "Use all-linear.", more)
    return chosen


def _excluded(adapted: list[str], lora: "Lora", base: ModelFiles) -> set[str]:
    """Returns the targets that `exclude_modules` names, or that are inside a module that it names."""
    given, excluded = lora.exclude_modules or [], set[str]()
    for entry in [given] if isinstance(given, str) else [[each] for each in given]:
        found = {
            name
            for name in adapted
            if any(matches(name.rsplit(".", depth)[0], entry) for depth in range(name.count(".") + 1))
        }
        if not found:
            raise InputError(
                f"lora.exclude_modules: {quote(entry if isinstance(entry, str) else entry[0])} matches none of the "
                f"targets in {base.name}, such as {adapted[0]}. Correct it, or leave it out."
            )
        excluded |= found
    return excluded


def _no_module(key: str, name: str, known: Iterable[str], base: ModelFiles, fix: str, more: str = "") -> InputError:
    match = nearest(name, {each.rpartition(".")[2] for each in known} - {name})
    fix = f"Did you mean {match}?" if match else fix
    return InputError(f"lora.{key}: the text model of {base.name} has no module {quote(name)}. {fix}{more}")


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

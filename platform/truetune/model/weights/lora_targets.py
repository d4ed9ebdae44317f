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

ROUTER = re.compile(r"\.(router|gate|\w*expert_gate)(\.|$)")  # the names of a mixture of experts' routers
# A state-space layer passes these modules' weights straight to its kernel, so an adapter on them would never run.
READ_NOT_CALLED = ("out_proj", "dt_proj")


def targets(model: Any, lora: "Lora", base: ModelFiles) -> tuple[list[str], list[str]]:
    """Returns PEFT's `target_modules` and `target_parameters` for the job's `lora` section.

    The first list names layers, and the second the stacked weights of experts. Both hold suffixes of names, and match
    nothing outside the text model.
    """
    text = _text_modules(model)
    carried = carried_weights(model)
    stacks = [name for name, weight in expert_stacks(model) if weight not in carried]
    if lora.experts and not stacks:
        raise InputError(f"lora.experts: {base.name} has no stacked experts. Set it to false.")
    chosen = _named_targets(model, lora, base, bool(stacks))
    adapted = chosen + stacks if lora.experts else chosen
    left_out = _excluded(adapted, lora, base) | saved_modules(model, lora, base).keys()
    chosen = [name for name in chosen if name not in left_out]
    kept_stacks = [name for name in stacks if name not in left_out] if lora.experts else []
    if not chosen and not kept_stacks:
        raise InputError("lora: exclude_modules and modules_to_save leave nothing to adapt. Name fewer modules there.")
    not_linear = [name for name in chosen if not isinstance(text[name], nn.Linear | Conv1D)]
    if lora.use_dora and not_linear:
        raise InputError(f"lora.use_dora: {not_linear[0]} is no linear layer. Name it in lora.modules_to_save instead.")
    # PEFT also matches a stack by the names that its parts had in transformers 4, so the suffixes must avoid those.
    former = [name.replace("gate_up_proj", part) for name in stacks for part in ("gate_proj", "up_proj")]
    others = {*dict(model.named_modules()), *stacks, *former} - set(chosen)
    return _suffixes(chosen, others), _suffixes(kept_stacks, others - set(kept_stacks), least=2)


def linear_layers(model: Any) -> list[str]:
    """Returns the names of the modules that `all-linear` selects: the text model's linear layers, without routers."""
    text = _text_modules(model)
    has_experts = any("experts" in name for name in text)
    return [name for name in text if _is_adapted(model, name) and not (has_experts and ROUTER.search(name))]


def saved_modules(model: Any, lora: "Lora", base: ModelFiles) -> dict[str, nn.Module]:
    """Returns the modules whose own weights `modules_to_save` trains, with any that are tied to them."""
    if not lora.modules_to_save:
        return {}
    text = _text_modules(model)
    weights: set[nn.Parameter] = set()
    for ending in lora.modules_to_save:  # as in PEFT, `norm` matches `input_layernorm` too
        found = {weight for name, each in text.items() if name.endswith(ending) for weight in each.parameters()}
        if not found and any(name.endswith(ending) for name, _ in model.named_modules() if name not in text):
            if base.train_vision != "none":  # as when a job goes on from such an adapter
                continue
            raise InputError(
                f"lora.modules_to_save: the text model of {base.name} has no module {quote(ending)}. To train a part "
                "that sees, set model.train_vision."
            )
        if not found:
            raise _no_module("modules_to_save", ending, text, base, "Name one that has weights, such as lm_head.")
        weights |= found
    return {name: each for name, each in text.items() if weights & set(each.parameters(recurse=False))}


def towers(model: Any) -> str | None:
    """Returns a regular expression for the modules outside the text model, such as a vision tower, or None."""
    carried = carried_weights(model)
    names = {name for name, each in model.named_modules() if (own := set(each.parameters())) and own <= carried}
    outermost = sorted(name for name in names if name.rpartition(".")[0] not in names)
    return rf"({'|'.join(map(re.escape, outermost))})(\..*)?" if outermost else None


def matches(name: str, wanted: str | Iterable[str]) -> bool:
    """Returns whether a module's name matches `wanted`, by PEFT's rules.

    A string is a regular expression for the whole name. A list matches if any entry equals the name's last dotted
    parts.
    """
    if isinstance(wanted, str):
        return bool(re.fullmatch(wanted, name))
    return any(f".{name}".endswith(f".{suffix}") for suffix in wanted)


def _text_modules(model: Any) -> dict[str, nn.Module]:
    """Returns the modules that contain no weight from outside the text model, by name."""
    carried = carried_weights(model)
    return {name: each for name, each in model.named_modules() if name and not carried & set(each.parameters())}


def _named_targets(model: Any, lora: "Lora", base: ModelFiles, has_stacks: bool) -> list[str]:
    """Returns the full names of the modules that `lora.target_modules` selects. Refuses an entry that matches none."""
    if lora.target_modules == "all-linear":
        return linear_layers(model)
    text = _text_modules(model)
    wanted = lora.target_modules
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
    if unmatched := [target for target in wanted if not any(matches(name, [target]) for name in chosen)]:
        more = " To adapt its experts, set lora.experts to true." if has_stacks else ""
        raise _no_module("target_modules", unmatched[0], text, base, "Use all-linear.", more)
    return chosen


def _excluded(adapted: list[str], lora: "Lora", base: ModelFiles) -> set[str]:
    """Returns the targets that `exclude_modules` names, or that are inside a module that it names."""
    given = lora.exclude_modules or []
    # Each entry is matched on its own, so that one that matches nothing can be reported.
    entries: list[str | list[str]] = [given] if isinstance(given, str) else [[each] for each in given]
    excluded: set[str] = set()
    for entry in entries:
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
    """Returns the error for a `name` in `lora.<key>` that matches no module. It suggests a near name, or `fix`."""
    match = nearest(name, {each.rpartition(".")[2] for each in known} - {name})
    fix = f"Did you mean {match}?" if match else fix
    return InputError(f"lora.{key}: the text model of {base.name} has no module {quote(name)}. {fix}{more}")


def _is_adapted(model: Any, name: str) -> bool:
    """Returns whether the module is a linear layer that LoRA can adapt, other than the head."""
    parent, _, own = name.rpartition(".")
    module = model.get_submodule(name)
    is_state_space = {"A_log", "D"} <= set(dir(model.get_submodule(parent)))
    is_linear = isinstance(module, nn.Linear | Conv1D) and module is not model.get_output_embeddings()
    return is_linear and not (is_state_space and own in READ_NOT_CALLED)


def _suffixes(names: list[str], others: Iterable[str], least: int = 1) -> list[str]:
    """Returns, sorted and without repeats, each name's shortest suffix that matches none of the `others`.

    A suffix has at least `least` dotted parts. A name that has no such suffix is kept whole.
    """

    def endings(name: str) -> list[str]:
        parts = name.split(".")
        return [".".join(parts[-count:]) for count in range(least, len(parts) + 1)]

    taken = {ending for other in others for ending in endings(other)}
    return sorted({next((each for each in endings(name) if each not in taken), name) for name in names})

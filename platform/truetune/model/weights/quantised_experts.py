"""A mixture's experts in 4 bits. Each of a layer's stacks is one `Nf4`, which is made dense for each product."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from truetune.job.model_files import ModelFiles
from truetune.model.weights.architecture import carried_weights, is_plain_experts, loaded_as, stored_rows
from truetune.model.weights.lora_targets import saved_modules
from truetune.model.weights.quantised import BLOCK, InFile, Nf4, unfilled
from truetune.storage.tensor_files import Entry, model_entries

if TYPE_CHECKING:
    from truetune.job.schema import Lora

STACKS = "in_4_bits"  # the attribute of a module of experts that holds its QuantisedStacks, by their weights' names


@dataclass(eq=False)
class QuantisedStack:
    """One matrix for each expert, such as their `down_proj`."""

    shape: torch.Size  # of the model's parameter, [E, ., .]
    dtype: torch.dtype
    sources: list[InFile]  # the files' tensors, which end to end are the stack
    held: Nf4 | None = None
    instead: Callable[[], Tensor] | None = None  # makes the weight, once training is over

    @property
    def weight(self) -> Tensor:
        """A new, dense stack."""
        if self.instead:
            return self.instead().to(self.dtype)
        assert self.held
        return self.held.dense(self.dtype).view(self.shape)

    def read(self) -> Tensor:
        """Returns the stack as the model's files have it."""
        return torch.cat([source.read().flatten() for source in self.sources]).view(self.shape)


def empty_stacks(model: Any, lora: "Lora | None", base: ModelFiles, dtype: torch.dtype, has_files: bool) -> None:
    """Takes the experts' weights out of a model that has none yet, so that transformers doesn't load them.

    A stack stays as it is if loading rearranges the files' tensors, since a merge couldn't then repeat the rounding.
    """
    stored = model_entries(base.folder) if has_files else {}
    whole = {parameter: name for name, (parameter, is_cut) in loaded_as(model, stored).items() if not is_cut}
    trained = saved_modules(model, lora, base) if lora else {}
    carried = carried_weights(model)
    for path, experts in model.named_modules():
        if path in trained or not is_plain_experts(experts):
            continue
        stacks = {}
        for name, weight in list(experts.named_parameters(recurse=False)):
            if weight.ndim < 3 or weight in carried:
                continue
            sources = _sources(model, f"{path}.{name}", weight.shape, stored, whole) if has_files else []
            if sources is not None:
                stacks[name] = QuantisedStack(weight.shape, dtype, sources)
                delattr(experts, name)
                setattr(experts, name, unfilled(weight.shape, dtype, torch.device("cpu" if has_files else "meta")))
        setattr(experts, STACKS, stacks)


def _sources(
    model: Any, parameter: str, shape: torch.Size, stored: dict[str, Entry], whole: dict[str, str]
) -> list[InFile] | None:
    """Returns the tensors that are the parameter when laid end to end, each in whole blocks, or None if none are."""
    if (name := whole.get(parameter)) and stored[name].shape == tuple(shape):
        return [InFile(stored[name].file, name, transposed=False)]
    pieces = stored_rows(model, parameter, shape, {name: entry.shape for name, entry in stored.items()}) or {}
    names = sorted(pieces, key=lambda name: int(pieces[name][0]))
    if not names or any(len(rows) * shape[-1] % BLOCK for rows in pieces.values()):
        return None
    is_in_order = (torch.cat([pieces[name] for name in names]).diff() == 1).all()
    return [InFile(stored[name].file, name, transposed=False) for name in names] if is_in_order else None


@contextmanager
def stacks_as_parameters(model: nn.Module) -> Iterator[None]:
    """Shows each stack as a parameter with no memory during the block, since PEFT adapts only parameters."""
    places = [(experts, name) for experts, name, _ in quantised_stacks(model)]
    for experts, name in places:
        setattr(experts, name, nn.Parameter(getattr(experts, name), requires_grad=False))
    try:
        yield
    finally:
        for experts, name in places:
            placeholder = getattr(experts, name).data
            delattr(experts, name)
            setattr(experts, name, placeholder)


def fill_stacks(model: nn.Module, device: torch.device) -> None:
    """Reads and quantises the stacks, one at a time."""
    for experts, name, stack in quantised_stacks(model):
        stack.held = Nf4.of(stack.read().to(device))
        setattr(experts, name, unfilled(stack.shape, stack.dtype, device))


def quantised_stacks(model: nn.Module) -> list[tuple[nn.Module, str, QuantisedStack]]:
    """Returns each stack that is in 4 bits, after its module and the name of its weight there."""
    return [(each, name, stack) for each in model.modules() for name, stack in vars(each).get(STACKS, {}).items()]

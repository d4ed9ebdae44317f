"""The forward pass of a caller's own module: one padded batch at a time, with all of its logits."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from truetune.api.loaders import Batch
from truetune.data.examples import Example
from truetune.errors import InputError
from truetune.model.device import Device
from truetune.model.forward.contract import Forward, ForwardOutput
from truetune.model.forward.head import IdentityHead


class ModuleForward(Forward):
    name = "module"

    def __init__(self, model: nn.Module, device: Device, who: str) -> None:
        self._model, self.device, self._who = model, device, who
        # What torch.compile returns takes anything, whatever the module inside it takes.
        takes = inspect.signature(getattr(model, "_orig_mod", model).forward).parameters
        self._takes_mask = "attention_mask" in takes or any(each.kind is each.VAR_KEYWORD for each in takes.values())
        self._options = {"use_cache": False} if "use_cache" in takes else {}

    def __call__(
        self, examples: Sequence[Example], grad_scale: float | None = None, routers: bool = False
    ) -> ForwardOutput:
        [batch] = examples
        assert isinstance(batch, Batch)
        device, options = self.device.torch_device, dict[str, Any](self._options)
        if self._takes_mask and batch.mask is not None:
            options["attention_mask"] = batch.mask.to(device)
        with torch.set_grad_enabled(grad_scale is not None):
            with self.device.autocast():
                logits = _find_logits(self._model(batch.inputs.to(device), **options))
            self._check(logits, batch)
            logits = logits[torch.from_numpy(batch.supervised[1:]).view(batch.inputs.shape).to(device)]
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        targets = torch.from_numpy(batch.targets).to(device)
        return ForwardOutput(logits, IdentityHead(logits.shape[-1]), targets, self.device, grad_scale)

    def _check(self, logits: Any, batch: Batch) -> None:
        if not (isinstance(logits, Tensor) and logits.ndim == 3 and logits.shape[:2] == batch.inputs.shape):
            found = f"the shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise InputError(
                f"{batch.id}: for inputs of {tuple(batch.inputs.shape)}, the {self._who} gave {found}. Return logits "
                "of [batch, length, vocabulary]: alone, first in a tuple, or as `.logits`."
            )
        if len(strays := batch.targets[(batch.targets < 0) | (batch.targets >= logits.shape[-1])]):
            raise InputError(
                f"{batch.id}: a label is {strays[0]}, but the {self._who}'s logits are for 0 to "
                f"{logits.shape[-1] - 1}. Mark labels that don't count with -100."
            )


def _find_logits(output: Any) -> Any:
    if hasattr(output, "logits"):
        return output.logits
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return output[0] if isinstance(output, tuple | list) and output else output

"""The output head and the loss, in chunks, so that a pack's logits never exist all at once."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from truetune.kernels.cpu import linear
from truetune.losses.objective import LossOutput, Objective, cross_entropy
from truetune.model.device import Device

CHUNK_LOGITS = {"cpu": 2**23, "mps": 2**25, "cuda": 2**27}


def chunk_logits(device_type: str, distils: bool) -> int:
    """Each chunk reads the whole head. Cross-entropy works in place, so it has room for larger ones."""
    return CHUNK_LOGITS[device_type] * (1 if distils else 3)


@dataclass(frozen=True)
class Head:
    layer: nn.Linear
    scale: float
    cap: float | None
    device: Device

    @staticmethod
    def of(model: PreTrainedModel, device: Device) -> "Head":
        """Reads what the model does to its logits from its config. The proof checks the reading."""
        layer = model.get_output_embeddings()
        if type(layer) is not nn.Linear:
            raise NotImplementedError("its output head isn't a plain linear layer")
        config = model.config.get_text_config()

        def factor(name: str) -> float:
            return getattr(config, name, None) or 1.0

        scale = factor("logit_scale") / factor("logits_scaling")  # Cohere's and Granite's
        return Head(layer, scale, getattr(config, "final_logit_softcapping", None), device)

    def finish(self, logits: Tensor) -> Tensor:
        """The model's scale and soft cap, in place."""
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        """Of hidden[S, D], in fp32."""
        return self.finish(linear(self.device.kernel, hidden.to(self.device.dtype), *self._weights()).float())

    @torch.no_grad()
    def score(
        self, hidden: Tensor, targets: Tensor, objective: Objective, loss_weight: float | None
    ) -> tuple[LossOutput, Tensor]:
        """Scores hidden[S, D] against targets[S].

        With a `loss_weight`, it also takes the gradient of that multiple of the summed loss while
        each chunk's logits are at hand: it adds the head's to its `.grad`, and returns `hidden`'s.
        """
        dtype, kernel = self.device.dtype, self.device.kernel
        weight, bias = self._weights()
        chunks = -(-len(targets) * len(weight) // chunk_logits(hidden.device.type, objective is not cross_entropy))
        grad_hidden = torch.empty_like(hidden)
        parts = []
        for rows, wanted, grad_rows in zip(*(t.chunk(chunks) for t in (hidden, targets, grad_hidden)), strict=True):
            rows = rows.to(dtype)
            logits = self.finish(linear(kernel, rows, weight, bias).float())
            slope = None if self.cap is None or loss_weight is None else 1 - (logits / self.cap).square_()
            scores, grad = objective(logits, wanted)
            parts.append(scores)
            if loss_weight is not None:
                grad = (grad if slope is None else grad.mul_(slope)).mul_(loss_weight * self.scale).to(dtype)
                grad_rows.copy_(linear(kernel, grad, weight.T))
                self._add_own_gradient(rows, grad)
        return LossOutput.join(parts), grad_hidden

    def _weights(self) -> tuple[Tensor, Tensor | None]:
        dtype = self.device.dtype
        return self.layer.weight.to(dtype), None if self.layer.bias is None else self.layer.bias.to(dtype)

    def _add_own_gradient(self, rows: Tensor, grad: Tensor) -> None:
        weight, bias = self.layer.weight, self.layer.bias
        if weight.requires_grad and grad.dtype == weight.dtype:
            _grad(weight).addmm_(grad.T, rows)
        elif weight.requires_grad:
            _grad(weight).add_(grad.T @ rows)
        if bias is not None and bias.requires_grad:
            _grad(bias).add_(grad.sum(0))


def _grad(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad

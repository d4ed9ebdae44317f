"""The output head, outside autograd, so that it can run on a few tokens at a time."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from truetune.model.device import Device


class Head:
    """A model's last linear layer, and the scale and soft cap that follow it. Each forward pass makes its own."""

    def __init__(self, model: PreTrainedModel, device: Device) -> None:
        """Reads the scale and the cap from the config. The parity check tests that reading."""
        layer, config = model.get_output_embeddings(), model.config.get_text_config()
        if type(layer) is not nn.Linear:
            raise NotImplementedError("its output head isn't a plain linear layer")
        self.layer, self.device, self.vocabulary = layer, device, layer.out_features
        cohere, granite = (getattr(config, name, None) or 1.0 for name in ("logit_scale", "logits_scaling"))
        self._scale, self._cap = cohere / granite, getattr(config, "final_logit_softcapping", None)

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns the fp32 logits of hidden[S, D]."""
        return self.scale_and_cap(self.device.kernels.linear(hidden.to(self.device.dtype), *self._weights).float())

    def scale_and_cap(self, logits: Tensor) -> Tensor:
        """Applies the model's scale and soft cap, in place."""
        if self._cap is not None:
            return logits.mul_(self._scale / self._cap).tanh_().mul_(self._cap)
        return logits if self._scale == 1 else logits.mul_(self._scale)

    def slope(self, logits: Tensor) -> Tensor | None:
        """Returns the soft cap's derivative at these logits, if there is a cap."""
        return None if self._cap is None else 1 - (logits / self._cap).square_()

    def backward(self, hidden: Tensor, grad: Tensor, grad_scale: float) -> Tensor:
        """From the gradient before the cap, adds the layer's own to its `.grad` and returns that of `hidden`."""
        hidden, grad = hidden.to(self.device.dtype), grad.mul_(grad_scale * self._scale).to(self.device.dtype)
        weight, bias = self.layer.weight, self.layer.bias
        if weight.requires_grad and grad.dtype == weight.dtype:
            _grad(weight).addmm_(grad.T, hidden)
        elif weight.requires_grad:
            _grad(weight).add_(grad.T @ hidden)
        if bias is not None and bias.requires_grad:
            _grad(bias).add_(grad.sum(0))
        return self.device.kernels.linear(grad, self._weights[0].T)

    @functools.cached_property
    def _weights(self) -> tuple[Tensor, Tensor | None]:
        dtype = self.device.dtype
        return self.layer.weight.to(dtype), None if self.layer.bias is None else self.layer.bias.to(dtype)


@dataclass(frozen=True)
class IdentityHead:
    """Stands in for a `Head` where the forward pass has computed the logits itself."""

    vocabulary: int

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden.clone()

    def slope(self, logits: Tensor) -> Tensor | None:
        return None

    def backward(self, hidden: Tensor, grad: Tensor, grad_scale: float) -> Tensor:
        return grad.mul_(grad_scale)


def _grad(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad

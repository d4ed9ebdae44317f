"""The output head, outside autograd, so that it can run on a few tokens at a time."""

import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from truetune.kernels.logits import IDENTITY, LogitTransform
from truetune.model.device import Device


class Head:
    """A model's last linear layer, and the scale and soft cap that follow it. Each forward pass makes its own."""

    def __init__(self, model: PreTrainedModel, device: Device) -> None:
        """Reads the scale and the cap from the config. The parity check tests that reading."""
        layer: Any = model.get_output_embeddings()
        config = model.config.get_text_config()
        self.layer, self.device, self.vocabulary = layer, device, layer.out_features
        cohere, granite = (getattr(config, name, None) or 1.0 for name in ("logit_scale", "logits_scaling"))
        self.transform = LogitTransform(cohere / granite, getattr(config, "final_logit_softcapping", None))

    def __call__(self, hidden: Tensor) -> Tensor:
        """Returns the layer's outputs for hidden[S, D], in the device's precision. `transform` makes them logits."""
        return self.device.kernels.linear(hidden.to(self.device.dtype), *self._weights)

    def backward(self, hidden: Tensor, grad: Tensor) -> Tensor:
        """From the outputs' gradient, adds the layer's own to its `.grad` and returns that of `hidden`."""
        hidden, grad = hidden.to(self.device.dtype), grad.to(self.device.dtype)
        weight, bias = self.layer.weight, self.layer.bias
        if weight.requires_grad and grad.dtype == weight.dtype and weight.grad is not None:
            weight.grad.addmm_(grad.T, hidden)
        elif weight.requires_grad:
            _accumulate(weight, grad.T @ hidden)
        if bias is not None and bias.requires_grad:
            _accumulate(bias, grad.sum(0))
        return self.device.kernels.linear(grad, self._weights[0].T)

    @functools.cached_property
    def _weights(self) -> tuple[Tensor, Tensor | None]:
        dtype = self.device.dtype
        return self.layer.weight.to(dtype), None if self.layer.bias is None else self.layer.bias.to(dtype)


@dataclass(frozen=True)
class IdentityHead:
    """Stands in for a `Head` where the forward pass has computed the logits itself."""

    vocabulary: int
    transform = IDENTITY

    def __call__(self, hidden: Tensor) -> Tensor:
        return hidden.clone()

    def backward(self, hidden: Tensor, grad: Tensor) -> Tensor:
        return grad


def _accumulate(parameter: Tensor, grad: Tensor) -> None:
    parameter.grad = grad.to(parameter.dtype) if parameter.grad is None else parameter.grad.add_(grad)

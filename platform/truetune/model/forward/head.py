"""The model's output head, with a backward pass of its own, so that it can run on a chunk of tokens at a time."""

import functools
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from truetune.kernels import torch_ops
from truetune.kernels.logits import IDENTITY, LogitTransform
from truetune.kernels.prepared import PreparedWeight
from truetune.model.forward.prepared_weights import IS_DECODING, PreparedWeights
from truetune.model.weights.score_head import has_head
from truetune.model.weights.token_rows import TokenRows, frozen_layer


class Head:
    """A model's last linear layer, with the scale and soft cap that follow it, run outside autograd.

    It caches its weights in the device's precision, so each forward pass makes a new Head.
    """

    def __init__(self, model: PreTrainedModel, weights: PreparedWeights) -> None:
        """Reads the logits' scale and soft cap from the model's config. The parity check verifies them."""
        self.module: Any = model.get_output_embeddings()
        self.layer = frozen_layer(self.module)
        self.device = weights.device
        self._all_weights = weights
        self.vocabulary = self.layer.out_features
        config = model.config.get_text_config()
        cohere_factor = getattr(config, "logit_scale", None) or 1.0
        falcon_factor = getattr(config, "lm_head_multiplier", 1.0)
        granite_divisor = getattr(config, "logits_scaling", None) or 1.0
        self.transform = LogitTransform(
            scale=cohere_factor * falcon_factor / granite_divisor, cap=getattr(config, "final_logit_softcapping", None)
        )
        if has_head(model):  # those are for tokens alone
            self.transform = IDENTITY

    def __call__(self, hidden: Tensor) -> Tensor:
        """Returns the layer's outputs for hidden[S, D], in the device's precision. `transform` makes them logits."""
        weight, bias = self._weights
        hidden = hidden.to(self.device.dtype)
        outputs = self.device.kernels.decode_linear(hidden, weight, bias) if IS_DECODING.get() else None
        if outputs is None:
            outputs = self._prepared(hidden, bias)
        if rows := self._rows:
            own_bias = None if bias is None else bias[rows.ids]
            outputs.index_copy_(1, rows.ids, F.linear(hidden, rows.weight.to(hidden.dtype), own_bias))
        return outputs

    def backward(self, hidden: Tensor, grad: Tensor) -> Tensor:
        """Returns the gradient of `hidden`, given the outputs' `grad`. Adds to the `.grad` of any trained weights."""
        hidden, grad = hidden.to(self.device.dtype), grad.to(self.device.dtype)
        weight, bias = self.layer.weight, self.layer.bias
        kernels = self.device.kernels
        adds_in_place = weight.grad is not None and grad.dtype == weight.dtype and not kernels.rounds_to_bf16
        if weight.requires_grad and adds_in_place:
            add_product = kernels.lora_matmul if kernels.has_own("linear") else torch_ops.lora_matmul
            add_product(grad.T, hidden, onto=weight.grad)
        elif weight.requires_grad:
            _accumulate(weight, kernels.linear(grad.T, hidden.T))
        if bias is not None and bias.requires_grad:
            _accumulate(bias, grad.sum(0))
        grad_hidden = self._prepared.transposed(grad)
        if rows := self._rows:
            grad_of_rows = grad.index_select(1, rows.ids)
            _accumulate(rows.weight, grad_of_rows.T @ hidden)
            # The matmul above used the frozen rows of these tokens, so add the trained rows' difference from them.
            grad_hidden.addmm_(grad_of_rows, rows.weight.to(grad.dtype) - self._weights[0][rows.ids])
        return grad_hidden

    @property
    def is_frozen(self) -> bool:
        """Whether no part of the head is trained, not even the rows of new tokens."""
        return not any(weight.requires_grad for weight in self.module.parameters()) and not self._rows

    @functools.cached_property
    def _rows(self) -> TokenRows | None:
        """The trained rows that replace some of the frozen matrix's, if there are any."""
        return TokenRows.of(self.module)

    @functools.cached_property
    def _prepared(self) -> PreparedWeight:
        lasting = self._all_weights.lasting(self.layer)
        return lasting or self.device.kernels.prepared(self._weights[0].detach(), lasts=False)

    @functools.cached_property
    def _weights(self) -> tuple[Tensor, Tensor | None]:
        """The layer's weight and bias, in the device's precision."""
        cast = self._all_weights.cast
        return cast(self.layer.weight), None if self.layer.bias is None else cast(self.layer.bias)


@dataclass(frozen=True)
class IdentityHead:
    """Stands in for a `Head` where the forward pass has computed the logits itself."""

    vocabulary: int
    transform = IDENTITY
    is_frozen = True

    def __call__(self, hidden: Tensor) -> Tensor:
        return hidden.clone()

    def backward(self, hidden: Tensor, grad: Tensor) -> Tensor:
        return grad


def _accumulate(parameter: Tensor, grad: Tensor) -> None:
    parameter.grad = grad.to(parameter.dtype) if parameter.grad is None else parameter.grad.add_(grad)

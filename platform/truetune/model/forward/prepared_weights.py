"""Prepares a model's matrices for their matmul kernel, and keeps the results for as long as they stay right."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from truetune.kernels.prepared import LoraTerm, PreparedWeight, Products, finished
from truetune.model.device import Device
from truetune.model.weights.quantised import QuantisedLinear

IS_DECODING = ContextVar("is_decoding", default=False)  # true while the sampler feeds one token to each row


class _Kept(NamedTuple):
    prepared: PreparedWeight
    made_from: tuple[int, int]  # the weight's address and its count of changes, at the time


class PreparedWeights:
    """The prepared weights of one model's layers.

    On a CPU, a frozen weight is prepared once, and a trained one once for each call of the sampler. A sharded weight
    exists only while its layer computes, so nothing of it is kept.
    """

    def __init__(self, device: Device, is_sharded: bool = False) -> None:
        self.device = device
        self._keeps = device.torch_device.type == "cpu" and not is_sharded
        self._kept: dict[nn.Module, _Kept] = {}
        self._for_decoding: dict[object, Tensor] = {}

    def once_for_decoding(self, key: object, make: Callable[[], Tensor]) -> Tensor:
        """Returns `make()`. While the sampler decodes, the weights don't change, so the result is kept under `key`."""
        if not IS_DECODING.get():
            return make()
        kept = self._for_decoding  # which another thread's sampler may replace
        if key not in kept:
            kept[key] = make()
        return kept[key]

    def cast(self, weight: Tensor) -> Tensor:
        """Returns a parameter in the device's precision."""
        if weight.dtype == self.device.dtype:
            return weight
        return self.once_for_decoding(weight, lambda: weight.to(self.device.dtype))

    def lasting(self, layer: Any) -> PreparedWeight | None:
        """Returns a linear layer's prepared weight, or None if each product has to prepare it anew."""
        if isinstance(layer, QuantisedLinear):
            return QuantisedWeight(layer, self.device.kernels.products)
        weight = layer.weight
        if not self._keeps or (weight.requires_grad and not IS_DECODING.get()):
            return None
        now = weight.data_ptr(), weight._version
        kept = self._kept.get(layer)
        if kept is None or kept.made_from != now:  # saving a model merges into its frozen weights, and rounds them
            prepared = self.device.kernels.prepared(matrix_of(layer, self.cast(weight)).detach(), lasts=True)
            kept = self._kept[layer] = _Kept(prepared, now)
        return kept.prepared

    def forget(self, layer: nn.Module) -> None:
        """Frees a layer's prepared weight, for a change to the weight that torch doesn't count."""
        self._kept.pop(layer, None)

    def forget_trained(self) -> None:
        """Frees what was prepared for the sampler of weights that the next step will change."""
        self._for_decoding = {}
        for layer in list(self._kept):
            if layer.weight.requires_grad:
                self.forget(layer)


def matrix_of(layer: Any, weight: Tensor) -> Tensor:
    """Returns a linear layer's `weight` as [outputs, inputs]. Conv1D stores it transposed."""
    return weight.T if isinstance(layer, Conv1D) else weight


@dataclass(frozen=True)
class QuantisedWeight(PreparedWeight):
    """A weight in 4 bits, of which each product makes a few rows dense at a time."""

    layer: QuantisedLinear
    products: Products
    is_transposed: bool = False

    def times(
        self, x: Tensor, bias: Tensor | None = None, lora: LoraTerm | None = None, onto: Tensor | None = None
    ) -> Tensor:
        product = self.layer.times(x, self.products.linear, backward=self.is_transposed)
        return finished(product, bias, lora, onto, self.products)

    @property
    def transposed(self) -> "QuantisedWeight":
        return QuantisedWeight(self.layer, self.products, not self.is_transposed)

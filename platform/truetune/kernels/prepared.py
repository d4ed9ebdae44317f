"""`PreparedWeight`: a layer's matrix in the form that its matmul kernel wants. Every large product goes through one."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class LoraTerm(NamedTuple):
    """LoRA's share of a product, which is `low[T, R] @ up[R, O]`."""

    low: Tensor
    up: Tensor


class Products(NamedTuple):
    """The kernels that a weight with no form of its own computes with. `torch_ops.py` defines them."""

    linear: Callable[..., Tensor]
    lora_matmul: Callable[..., Tensor]


class PreparedWeight(ABC):
    """A matrix W[O, I], ready to be multiplied with. Its methods run outside autograd."""

    def operand(self, x: Tensor) -> Tensor:
        """Returns x[T, I] as `times` takes it. Weights that one kernel has prepared can share the result."""
        return x

    @abstractmethod
    def times(
        self, x: Tensor, bias: Tensor | None = None, lora: LoraTerm | None = None, onto: Tensor | None = None
    ) -> Tensor:
        """Returns `x @ W.T + bias + lora`, for an `operand` x. Given `onto` in place of a bias, adds it to that."""

    @property
    @abstractmethod
    def transposed(self) -> "PreparedWeight":
        """W.T, for the backward pass. Any work that it takes is done on first use."""

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Returns `x @ W.T + bias`."""
        return self.times(self.operand(x), bias)


@dataclass(frozen=True)
class DenseWeight(PreparedWeight):
    """A weight as it is, for a library that lays it out by itself, such as cuBLAS or MKL."""

    weight: Tensor
    products: Products

    def times(
        self, x: Tensor, bias: Tensor | None = None, lora: LoraTerm | None = None, onto: Tensor | None = None
    ) -> Tensor:
        return finished(self.products.linear(x, self.weight, bias), None, lora, onto, self.products)

    @property
    def transposed(self) -> "DenseWeight":
        return DenseWeight(self.weight.T, self.products)


@dataclass(frozen=True)
class CastWeight(PreparedWeight):
    """A weight in bf16, for torch's own matmul, which is the one that uses Intel's AMX. It takes and gives fp32."""

    weight: Tensor
    products: Products

    def operand(self, x: Tensor) -> Tensor:
        return x.to(torch.bfloat16)

    def times(
        self, x: Tensor, bias: Tensor | None = None, lora: LoraTerm | None = None, onto: Tensor | None = None
    ) -> Tensor:
        return finished(F.linear(x, self.weight).float(), bias, lora, onto, self.products)

    @functools.cached_property
    def transposed(self) -> "CastWeight":
        return CastWeight(self.weight.T, self.products)


def finished(
    product: Tensor, bias: Tensor | None, lora: LoraTerm | None, onto: Tensor | None, products: Products
) -> Tensor:
    """Adds the other terms of `PreparedWeight.times` to `x @ W.T`, in place, and returns the sum."""
    if bias is not None:
        product.add_(bias)
    if onto is not None:
        product = onto.add_(product)
    if lora:
        products.lora_matmul(lora.low, lora.up, onto=product)
    return product


def as_it_is(weight: Tensor, lasts: bool, products: Products) -> PreparedWeight:
    """Prepares nothing. Like every `Kernels.prepare`, it takes W[O, I], and whether the result will be used again."""
    return DenseWeight(weight, products)


def cast_to_bf16(weight: Tensor, lasts: bool, products: Products) -> PreparedWeight:
    return CastWeight(weight.to(torch.bfloat16), products)

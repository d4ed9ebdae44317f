"""Weights that are prepared for our own matmul, in fp32 or in bf16. `c/packed.c` describes the layout."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from truetune.kernels import cpu
from truetune.kernels.compiler import call
from truetune.kernels.memory import large_empty
from truetune.kernels.prepared import LoraTerm, PreparedWeight, Products

FLOATS, HALVES, PAIRS = range(3)  # the formats, as in the C code
PANEL = 16  # columns
MOST_FOLDED_RANK = 576  # the C code's BLOCK_DEPTH


def pack_fp32(weight: Tensor, lasts: bool, products: Products) -> PreparedWeight:
    """Packs a weight that will be used again. One that came from a bf16 file takes half the memory."""
    if not lasts:
        return UnpackedWeight(weight)
    is_dense = weight.is_contiguous() or weight.T.is_contiguous()
    has_even_sides = all(side % 2 == 0 for side in weight.shape)
    is_exact = is_dense and has_even_sides and call("fits_bf16", weight.numel(), weight)
    return PackedWeight(weight, HALVES if is_exact else FLOATS)


def pack_bf16(weight: Tensor, lasts: bool, products: Products) -> PreparedWeight:
    """Packs a weight for products whose inputs are rounded to bf16, and whose sums are fp32."""
    return PackedWeight(weight, PAIRS)


def bf16_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `x @ weight.T + bias` in fp32, with both matrices rounded to bf16 first. Either may be transposed."""
    return PackedWeight(weight, PAIRS)(x, bias)


@dataclass(frozen=True)
class PackedWeight(PreparedWeight):
    """A weight in panels. Each way round is packed when it is first multiplied with."""

    weight: Tensor  # [O, I], in fp32
    format: int

    def operand(self, x: Tensor) -> Tensor:
        if self.format != PAIRS:
            return x.contiguous()
        rows, depth = x.shape
        rounded = torch.empty(rows, (depth + 1) // 2, dtype=torch.int32)
        call("round_rows", rows, depth, x, *x.stride(), rounded)
        return rounded

    def times(
        self, x: Tensor, bias: Tensor | None = None, lora: LoraTerm | None = None, onto: Tensor | None = None
    ) -> Tensor:
        columns, depth = self.weight.shape
        expected = (torch.int32, self._cells) if self.format == PAIRS else (torch.float32, depth)
        assert (x.dtype, x.shape[1]) == expected and x.is_contiguous()
        start = _start(len(x), bias, onto)
        out = large_empty(len(x), columns) if start is None else start
        assert out.shape == (len(x), columns) and out.is_contiguous()
        if not depth:  # the gradient of an expert that got no token
            return out.zero_() if start is None else out
        folded: tuple = (0, None, None, 0, 0)
        is_folded = lora is not None and len(lora.up) <= MOST_FOLDED_RANK
        if lora and is_folded:
            assert lora.low.shape == (len(x), len(lora.up)) and lora.up.shape[1] == columns
            folded = len(lora.up), lora.low.contiguous(), lora.up, *lora.up.stride()
        packed = self._panels, self.format
        call("packed_matmul", len(x), columns, depth, x, x.shape[1], *packed, *folded, out, start is not None)
        return cpu.matmul(lora.low, lora.up, out) if lora and not is_folded else out

    @functools.cached_property
    def transposed(self) -> "PackedWeight":
        return PackedWeight(self.weight.T, self.format)

    @property
    def _cells(self) -> int:
        """How many cells of 32 bits one column takes."""
        depth = self.weight.shape[1]
        return depth if self.format == FLOATS else (depth + 1) // 2

    @functools.cached_property
    def _panels(self) -> Tensor:
        columns, depth = self.weight.shape
        panels = large_empty(self._cells, columns + -columns % PANEL).view(torch.int32)
        call("pack", depth, columns, self.weight, *self.weight.T.stride(), self.format, panels)
        return panels


@dataclass(frozen=True)
class UnpackedWeight(PreparedWeight):
    """A weight that is trained or sharded, and so is packed block by block in each product. The bytes are the same."""

    weight: Tensor

    def operand(self, x: Tensor) -> Tensor:
        return x.contiguous()

    def times(
        self, x: Tensor, bias: Tensor | None = None, lora: LoraTerm | None = None, onto: Tensor | None = None
    ) -> Tensor:
        out = cpu.matmul(x, self.weight.T, _start(len(x), bias, onto))
        return cpu.matmul(lora.low, lora.up, out) if lora else out

    @property
    def transposed(self) -> "UnpackedWeight":
        return UnpackedWeight(self.weight.T)


def _start(rows: int, bias: Tensor | None, onto: Tensor | None) -> Tensor | None:
    """Returns the values that a product is to be added to, if there are any."""
    return onto if bias is None else bias.repeat(rows, 1)

"""The large matmuls, through the best kernel for the kind of processor."""

from typing import Literal

import torch
from torch import Tensor

Kernel = Literal["torch", "onednn"]


def best_kernel() -> Kernel:
    """Chosen by instruction set, never by timing: the kernel is part of what makes the bytes.

    torch sends fp32 matmuls to MKL, which leaves AVX-512 unused on AMD processors. oneDNN ships in
    the same wheel and goes by instruction set alone.
    """
    has_simd = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return "onednn" if has_simd and torch.backends.mkldnn.is_available() else "torch"


def linear(kernel: Kernel, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x[T, I] @ weight[O, I].T + bias[O]`, outside autograd. `weight` may be a transposed view."""
    if kernel == "onednn":
        # A private operator, the only route to oneDNN that doesn't copy its operands.
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return torch.nn.functional.linear(x, weight, bias)

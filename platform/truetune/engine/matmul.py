"""The large matmuls, through the best kernel for the kind of processor."""

from typing import Literal

import torch
from torch import Tensor

Kernel = Literal["torch", "onednn"]


def processor() -> str:
    """Its model and instruction set. The libraries choose their code by both."""
    return f"{torch.cpu.get_capabilities()['cpu_name']} {torch.backends.cpu.get_cpu_capability()}".strip()


def choose_kernel(recorded: Kernel | None = None) -> Kernel:
    """Goes by the kind of processor, never by timing: the kernel is part of what makes the bytes.

    torch sends fp32 matmuls to MKL, which is the faster on Intel's processors and with AVX2, but leaves
    AVX-512 unused on AMD's. oneDNN ships in the same wheel and goes by instruction set alone.
    """
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512") or not torch.backends.mkldnn.is_available():
        return "torch"
    return recorded or ("onednn" if processor().endswith("AVX512") and not processor().startswith("Intel") else "torch")


def linear(kernel: Kernel, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x[T, I] @ weight[O, I].T + bias[O]`, outside autograd. `weight` may be a transposed view."""
    if kernel == "onednn":
        # A private operator, the only route to oneDNN that doesn't copy its operands.
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return torch.nn.functional.linear(x, weight, bias)

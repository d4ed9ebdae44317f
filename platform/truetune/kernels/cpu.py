"""The matmuls, through the best kernel for the kind of processor."""

from typing import Literal

import torch
from torch import Tensor

from truetune.kernels.compiler import call

Kernel = Literal["torch", "onednn", "native"]


def processor() -> str:
    """Its model and instruction set. The libraries choose their code by both."""
    return f"{torch.cpu.get_capabilities()['cpu_name']} {torch.backends.cpu.get_cpu_capability()}".strip()


def choose_kernel(recorded: Kernel | None = None, fused: bool = False) -> Kernel:
    """Goes by the kind of processor, never by timing: the kernel is part of what makes the bytes.

    torch sends fp32 matmuls to MKL, which is the fastest on Intel's processors. On AMD's it leaves AVX-512
    unused, which oneDNN in the same wheel doesn't, and with AVX2 it is a little behind our own.
    """
    vectors = torch.backends.cpu.get_cpu_capability()
    if vectors not in ("AVX2", "AVX512") or not torch.backends.mkldnn.is_available():
        return "torch"
    best: Kernel = "torch" if processor().startswith("Intel") else "onednn" if vectors == "AVX512" else "native"
    kernel = recorded or best
    return "torch" if kernel == "native" and not fused else kernel


def linear(kernel: Kernel, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x[T, I] @ weight[O, I].T + bias[O]`, outside autograd. Either may be a transposed view."""
    if kernel == "onednn":
        # A private operator, the only route to oneDNN that doesn't copy its operands.
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    if kernel == "native" and x.stride(1) == 1:  # MKL is the faster on a weight's gradient
        return _native(x, weight.T, None if bias is None else bias.repeat(len(x), 1))
    return torch.nn.functional.linear(x, weight, bias)


def thin(native: bool, a: Tensor, b: Tensor, onto: Tensor | None = None) -> Tensor:
    """`a @ b`, added to `onto` if given, where one size is LoRA's rank. The libraries are slow at these."""
    if native:
        return _native(a, b, onto)
    return a @ b if onto is None else onto.addmm_(a, b)


def _native(a: Tensor, b: Tensor, onto: Tensor | None) -> Tensor:
    (rows, depth), columns = a.shape, b.shape[1]
    out = a.new_empty(rows, columns) if onto is None else onto
    assert a.dtype == b.dtype == out.dtype == torch.float32 and len(b) == depth
    assert out.shape == (rows, columns) and out.is_contiguous()
    if not depth:  # an expert that got no token
        return out.zero_() if onto is None else out
    call("matmul", rows, columns, depth, a, *a.stride(), b, *b.stride(), out, onto is not None)
    return out

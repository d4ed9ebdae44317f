"""The table of operations, and which version of each a device gets."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from truetune.kernels import cpu, cuda, reference
from truetune.kernels.compiler import library


@dataclass(frozen=True)
class Kernels:
    """One version of each operation, by default the reference's. Each must give the same bytes every time."""

    attention: Callable[..., Tensor] = reference.attention
    rms_norm: Callable[[Tensor, Tensor, float], Tensor] = reference.rms_norm
    rotary: Callable[[Tensor, Tensor, Tensor], Tensor] = reference.rotary
    swiglu: Callable[[Tensor, Tensor], Tensor] = reference.swiglu
    linear: Callable[..., Tensor] = torch.nn.functional.linear  # called outside autograd, on transposed views too
    lora_matmul: Callable[..., Tensor] = reference.lora_matmul
    cross_entropy: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = reference.cross_entropy
    add_fixed_point: Callable[[Tensor, Tensor, float], None] = reference.add_fixed_point
    fuses_layers: bool = False  # whether its norm, rotation and gate should replace a model's own
    matmul: str = "torch"  # this and the next are for a run's record
    compiler: str = "none"


REFERENCE = Kernels()
CUDA = Kernels(attention=cuda.attention)
CPU_LINEARS = {"torch": REFERENCE.linear, "onednn": cpu.onednn_linear, "native": cpu.native_linear}


def cpu_kernels(compiled: bool, recorded_matmul: str | None = None) -> Kernels:
    """Returns a CPU's kernels: with those in C if `compiled`, which may raise NotCompiled."""
    matmul = _choose_matmul(compiled, recorded_matmul)
    kernels = Kernels(linear=CPU_LINEARS[matmul], cross_entropy=cpu.cross_entropy, matmul=matmul)
    if not compiled:
        return kernels
    return replace(
        kernels,
        attention=cpu.attention,
        rms_norm=cpu.RMSNorm.apply,
        rotary=cpu.Rotary.apply,
        swiglu=cpu.SwiGLU.apply,
        lora_matmul=cpu.matmul,
        add_fixed_point=cpu.add_fixed_point,
        fuses_layers=True,
        compiler=library().compiler,
    )


def processor() -> str:
    """Returns the CPU's model and instruction set. The libraries choose their code by both."""
    return f"{torch.cpu.get_capabilities()['cpu_name']} {torch.backends.cpu.get_cpu_capability()}".strip()


def _choose_matmul(compiled: bool, recorded: str | None) -> str:
    """Chooses by the kind of processor, never by timing: the choice is part of what makes the bytes.

    torch sends fp32 matmuls to MKL, which is the fastest on Intel's processors. On AMD's it leaves AVX-512
    unused, which oneDNN in the same wheel doesn't, and with AVX2 it is a little behind our own.
    """
    vectors = torch.backends.cpu.get_cpu_capability()
    if vectors not in ("AVX2", "AVX512") or not torch.backends.mkldnn.is_available():
        return "torch"
    best = "torch" if processor().startswith("Intel") else "onednn" if vectors == "AVX512" else "native"
    matmul = recorded or best
    return "torch" if matmul == "native" and not compiled else matmul

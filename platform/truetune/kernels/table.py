"""The table of operations, and which version of each a device gets."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import distributions

import torch
from torch import Tensor

from truetune.kernels import cpu, cuda, torch_ops
from truetune.kernels.compiler import library

LAYER_KERNELS = ("attention", "rms_norm", "rotary", "swiglu", "lora_matmul")


@dataclass(frozen=True)
class Kernels:
    """One version of each operation, by default the reference's. Each must give the same bytes every time."""

    attention: Callable[..., Tensor] = torch_ops.attention
    decode: Callable[..., Tensor] = torch_ops.decode
    rms_norm: Callable[[Tensor, Tensor, float], Tensor] = torch_ops.rms_norm
    rotary: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] = torch_ops.rotary
    swiglu: Callable[[Tensor, Tensor], Tensor] = torch_ops.swiglu
    linear: Callable[..., Tensor] = torch.nn.functional.linear  # called outside autograd, on transposed views too
    decode_linear: Callable[..., Tensor | None] = torch_ops.decode_linear
    lora_matmul: Callable[..., Tensor] = torch_ops.lora_matmul
    cross_entropy: Callable[..., tuple[Tensor, Tensor]] = torch_ops.cross_entropy
    add_fixed_point: Callable[[Tensor, Tensor, float], None] = torch_ops.add_fixed_point
    from_fixed_point: Callable[[Tensor, float], Tensor] = torch_ops.from_fixed_point
    sums_of_squares: Callable[[Tensor, Tensor], Tensor] = torch_ops.sums_of_squares
    largest_magnitude: Callable[[Sequence[Tensor]], Tensor] = torch_ops.largest_magnitude
    # The rest is for a run's record.
    matmul: str = "torch"
    compiler: str = "none"
    fallbacks: tuple[str, ...] = ()  # the operations that failed a check, and are the reference's

    def has_own(self, name: str) -> bool:
        """Whether this operation is other than the reference's."""
        return getattr(self, name) is not getattr(TORCH_KERNELS, name)

    def without(self, names: Iterable[str]) -> "Kernels":
        """Returns the kernels with these operations fallen back to the reference's."""
        own = {name: getattr(TORCH_KERNELS, name) for name in names if self.has_own(name)}
        return replace(self, **own, fallbacks=tuple(sorted({*self.fallbacks, *own})))


TORCH_KERNELS = Kernels()
CPU_LINEARS = {"torch": TORCH_KERNELS.linear, "onednn": cpu.onednn_linear, "native": cpu.native_linear}


def cuda_kernels(compiled: bool, has_flash: bool) -> Kernels:
    """Returns a GPU's kernels: with those in Triton if `compiled`. The flash kernel needs Ampere or later."""
    kernels = Kernels(cuda.flash_attention if has_flash else torch_ops.attention)
    if not compiled:
        return kernels
    installed = (each for name in ("triton", "liger-kernel") for each in distributions(name=name))
    return replace(
        kernels,
        rms_norm=cuda.rms_norm,
        rotary=cuda.rotary,
        swiglu=cuda.swiglu,
        cross_entropy=cuda.in_triton("cross_entropy"),
        add_fixed_point=cuda.in_triton("add_fixed_point"),
        sums_of_squares=cuda.in_triton("sums_of_squares"),
        largest_magnitude=cuda.largest_magnitude,
        compiler=", ".join(f"{each.name} {each.version}" for each in installed) or "no Triton",
    )


def cpu_kernels(compiled: bool, recorded_matmul: str | None = None) -> Kernels:
    """Returns a CPU's kernels: with those in C if `compiled`, which may raise NotCompiled."""
    matmul = _choose_matmul(compiled, recorded_matmul)
    kernels = Kernels(linear=CPU_LINEARS[matmul], cross_entropy=cpu.torch_cross_entropy, matmul=matmul)
    if not compiled:
        return kernels
    return replace(
        kernels,
        attention=cpu.attention,
        decode=cpu.decode,
        decode_linear=cpu.decode_linear,
        rms_norm=cpu.RMSNorm.apply,
        rotary=cpu.rotary,
        swiglu=cpu.SwiGLU.apply,
        lora_matmul=cpu.matmul,
        cross_entropy=cpu.cross_entropy,
        add_fixed_point=cpu.add_fixed_point,
        from_fixed_point=cpu.from_fixed_point,
        sums_of_squares=cpu.sums_of_squares,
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

"""`Kernels`, the table of operations that the model calls, and the functions that fill it in for a CPU or a GPU."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import distributions

import torch
from torch import Tensor

from truetune.kernels import cpu, cuda, torch_ops
from truetune.kernels.compiler import library

# The kernels inside the model's layers, which the parity check tests and can replace with torch's one by one.
LAYER_KERNELS = ("attention", "rms_norm", "rotary", "swiglu", "lora_matmul")


@dataclass(frozen=True)
class Kernels:
    """The function to call for each operation. The defaults are torch's, and `torch_ops.py` documents them.

    Every version must give the same bytes each time that it gets the same inputs.
    """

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
    # The other fields describe the choice of kernels, which a run records.
    matmul: str = "torch"  # the key of `linear` in CPU_LINEARS
    compiler: str = "none"  # the version of the C compiler, or of Triton and Liger; "none" without compiled kernels
    fallbacks: tuple[str, ...] = ()  # the operations that failed a check, and now use torch's version

    def has_own(self, name: str) -> bool:
        """Returns whether the operation `name` uses a version other than torch's."""
        return getattr(self, name) is not getattr(TORCH_KERNELS, name)

    def without(self, names: Iterable[str]) -> "Kernels":
        """Returns a copy that uses torch's version of the named operations, and lists the changes in `fallbacks`."""
        changed = {name: getattr(TORCH_KERNELS, name) for name in names if self.has_own(name)}
        return replace(self, **changed, fallbacks=tuple(sorted({*self.fallbacks, *changed})))


TORCH_KERNELS = Kernels()
CPU_LINEARS = {"torch": TORCH_KERNELS.linear, "onednn": cpu.onednn_linear, "native": cpu.native_linear}


def cuda_kernels(compiled: bool, has_flash: bool) -> Kernels:
    """Returns the kernels for a CUDA GPU.

    `compiled` adds our Triton kernels and Liger's. `has_flash` says that the GPU can run flash attention, which needs
    Ampere or later.
    """
    kernels = Kernels(attention=cuda.flash_attention if has_flash else torch_ops.attention)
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
    """Returns the kernels for a CPU.

    `compiled` adds the C kernels, and raises NotCompiled if they can't be built. `recorded_matmul` is the matmul that a
    resumed run began with.
    """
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
    """Returns the CPU's model and instruction set. Both decide which code the math libraries run."""
    return f"{torch.cpu.get_capabilities()['cpu_name']} {torch.backends.cpu.get_cpu_capability()}".strip()


def _choose_matmul(compiled: bool, recorded: str | None) -> str:
    """Returns the name of the fp32 matmul to use: the `recorded` one if possible, or the fastest for this processor.

    The choice follows the kind of processor and never a timing, because it changes the trained bytes. torch's default
    is MKL, which is the fastest on Intel's processors. On AMD's, MKL leaves AVX-512 unused, so oneDNN is faster there;
    with only AVX2, our own C is slightly faster than MKL.
    """
    vectors = torch.backends.cpu.get_cpu_capability()
    if vectors not in ("AVX2", "AVX512") or not torch.backends.mkldnn.is_available():
        return "torch"
    if processor().startswith("Intel"):
        best = "torch"
    elif vectors == "AVX512":
        best = "onednn"
    else:
        best = "native"
    matmul = recorded or best
    return "torch" if matmul == "native" and not compiled else matmul

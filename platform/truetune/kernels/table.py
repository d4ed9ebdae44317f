"""`Kernels`, the table of operations that the model calls, and the functions that fill it in for a CPU or a GPU."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import distributions
from typing import Any

import torch
from torch import Tensor

from truetune.kernels import cpu, cuda, packed_weight, torch_ops
from truetune.kernels.compiler import library
from truetune.kernels.prepared import PreparedWeight, Products, as_it_is, cast_to_bf16
from truetune.kernels.recurrent import Convolution, DeltaRule

# The kernels inside the model's layers, which the parity check tests and can replace with torch's one by one.
LAYER_KERNELS = (
    "attention",
    "rms_norm",
    "rotary",
    "swiglu",
    "delta_rule",
    "convolution",
    "prepare",
    "lora_matmul",
    "lora_down",
    "lora_backward",
)


@dataclass(frozen=True)
class Kernels:
    """The function to call for each operation. The defaults are torch's, and `torch_ops.py` documents them.

    Every version must give the same bytes each time that it gets the same inputs.
    """

    attention: Callable[..., Tensor] = torch_ops.attention
    store: Callable[..., None] = torch_ops.store
    decode: Callable[..., Tensor] = torch_ops.decode
    rms_norm: Callable[[Tensor, Tensor, float], Tensor] = torch_ops.rms_norm
    rotary: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] = torch_ops.rotary
    swiglu: Callable[[Tensor, Tensor], Tensor] = torch_ops.swiglu
    delta_rule: Callable[..., Tensor] | None = None  # without this or the next, a model runs its own
    convolution: Callable[[Tensor, Tensor], Tensor] | None = None
    prepare: Callable[[Tensor, bool, Products], PreparedWeight] = as_it_is
    linear: Callable[..., Tensor] = torch.nn.functional.linear  # called outside autograd, on transposed views too
    decode_linear: Callable[..., Tensor | None] = torch_ops.decode_linear
    lora_matmul: Callable[..., Tensor] = torch_ops.lora_matmul
    lora_down: Callable[..., Tensor] = torch_ops.lora_down
    lora_backward: Callable[..., Tensor] = torch_ops.lora_backward
    cross_entropy: Callable[..., tuple[Tensor, Tensor]] = torch_ops.cross_entropy
    distillation: Callable[..., Tensor] = torch_ops.distillation
    store_rounded: Callable[[Tensor, Tensor, int], None] = torch_ops.store_rounded
    add_fixed_point: Callable[[Tensor, Tensor, float], None] = torch_ops.add_fixed_point
    from_fixed_point: Callable[[Tensor, float], Tensor] = torch_ops.from_fixed_point
    sums_of_squares: Callable[[Tensor, Tensor], Tensor] = torch_ops.sums_of_squares
    largest_magnitude: Callable[[Sequence[Tensor]], Tensor] = torch_ops.largest_magnitude
    # The other fields describe the choice of kernels, which a run records.
    matmul: str = "torch"  # the key of `prepare` and `linear` in CPU_MATMULS
    compiler: str = "none"  # the version of the C compiler, or of Triton and Liger; "none" without compiled kernels
    fallbacks: tuple[str, ...] = ()  # the operations that failed a check, and now use torch's version

    @property
    def products(self) -> Products:
        return Products(self.linear, self.lora_matmul)

    def prepared(self, weight: Tensor, lasts: bool) -> PreparedWeight:
        """Returns weight[O, I] as the matmul wants it. `lasts` says that the caller will keep the result."""
        return self.prepare(weight, lasts, self.products)

    @property
    def rounds_to_bf16(self) -> bool:
        """Whether the large matmuls round their fp32 inputs to bf16, as a CPU's do under train.precision: bf16."""
        return self.matmul in BF16_MATMULS

    def has_own(self, name: str) -> bool:
        """Returns whether the operation `name` uses a version other than torch's."""
        return getattr(self, name) is not getattr(TORCH_KERNELS, name)

    def without(self, names: Iterable[str]) -> "Kernels":
        """Returns a copy that uses torch's version of the named operations, and lists the changes in `fallbacks`."""
        changed = {name: getattr(TORCH_KERNELS, name) for name in names if self.has_own(name)}
        return replace(self, **changed, fallbacks=tuple(sorted({*self.fallbacks, *changed})))


TORCH_KERNELS = Kernels()
# Each way for a CPU to multiply large matrices: its `prepare`, and its `linear` for those that are used only once.
CPU_MATMULS: dict[str, tuple[Any, Any]] = {
    "torch": (TORCH_KERNELS.prepare, TORCH_KERNELS.linear),
    "onednn": (TORCH_KERNELS.prepare, cpu.onednn_linear),
    "native": (packed_weight.pack_fp32, cpu.native_linear),
    "native-bf16": (packed_weight.pack_bf16, packed_weight.bf16_linear),
    "torch-bf16": (cast_to_bf16, cpu.torch_bf16_linear),
}
BF16_MATMULS = ("native-bf16", "torch-bf16")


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
        store=cuda.in_triton("decoding:store"),
        decode=cuda.in_triton("decoding:decode"),
        lora_down=cuda.in_triton("lora:lora_down"),
        lora_backward=cuda.in_triton("lora:lora_backward"),
        cross_entropy=cuda.in_triton("losses:cross_entropy"),
        distillation=cuda.in_triton("losses:distillation"),
        store_rounded=cuda.in_triton("sums:store_rounded"),
        add_fixed_point=cuda.in_triton("sums:add_fixed_point"),
        sums_of_squares=cuda.in_triton("sums:sums_of_squares"),
        largest_magnitude=cuda.largest_magnitude,
        compiler=", ".join(f"{each.name} {each.version}" for each in installed) or "no Triton",
    )


def cpu_kernels(compiled: bool, recorded_matmul: str | None = None, bf16: bool = False) -> Kernels:
    """Returns the kernels for a CPU.

    `compiled` adds the C kernels, and raises NotCompiled if they can't be built. `recorded_matmul` is the matmul that a
    resumed run began with. With `bf16` the large matmuls round their inputs, and all else stays fp32.
    """
    matmul = _bf16_matmul(compiled, recorded_matmul) if bf16 else _fp32_matmul(compiled, recorded_matmul)
    prepare, linear = CPU_MATMULS[matmul]
    kernels = Kernels(prepare=prepare, linear=linear, cross_entropy=cpu.torch_cross_entropy, matmul=matmul)
    if not compiled:
        return kernels
    return replace(
        kernels,
        attention=cpu.attention,
        decode=cpu.decode,
        # A packed weight is fast for the sampler's few rows as it is.
        decode_linear=torch_ops.decode_linear if kernels.has_own("prepare") else cpu.decode_linear,
        rms_norm=cpu.RMSNorm.apply,
        rotary=cpu.rotary,
        swiglu=cpu.SwiGLU.apply,
        delta_rule=DeltaRule.apply,
        convolution=Convolution.apply,
        lora_matmul=cpu.matmul,
        lora_down=cpu.lora_down,
        lora_backward=cpu.lora_backward,
        cross_entropy=cpu.cross_entropy,
        distillation=cpu.distillation,
        add_fixed_point=cpu.add_fixed_point,
        from_fixed_point=cpu.from_fixed_point,
        sums_of_squares=cpu.sums_of_squares,
        compiler=library().compiler,
    )


def processor() -> str:
    """Returns the CPU's model and instruction set. Both decide which code the math libraries run."""
    return f"{torch.cpu.get_capabilities()['cpu_name']} {torch.backends.cpu.get_cpu_capability()}".strip()


def has_bf16() -> bool:
    """Returns whether this processor has instructions that multiply in bf16.

    The variable TRUETUNE_CPU_BF16, as 0 or 1, overrules the processor. Without the instructions, bf16 is emulated.
    """
    if (told := os.environ.get("TRUETUNE_CPU_BF16")) in ("0", "1"):
        return told == "1"
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def _fp32_matmul(compiled: bool, recorded: str | None) -> str:
    """Returns the name of the fp32 matmul to use: the `recorded` one if possible, or the fastest for this processor.

    The choice follows the kind of processor and never a timing, because it changes the trained bytes. torch's default
    is MKL, which is the fastest on Intel's processors. On AMD's it leaves AVX-512 unused, so there we use our own, or
    with no compiler oneDNN.
    """
    vectors = torch.backends.cpu.get_cpu_capability()
    if vectors not in ("AVX2", "AVX512") or not torch.backends.mkldnn.is_available():
        return "torch"
    if recorded and recorded not in BF16_MATMULS and (compiled or recorded != "native"):
        return recorded
    if processor().startswith("Intel"):
        return "torch"
    if compiled:
        return "native"
    return "onednn" if vectors == "AVX512" else "torch"


def _bf16_matmul(compiled: bool, recorded: str | None) -> str:
    """Returns the name of the bf16 matmul to use. Intel's AMX is several times as fast as what our own kernel uses."""
    if not compiled:
        return "torch-bf16"
    if recorded in BF16_MATMULS:
        return str(recorded)
    return "torch-bf16" if torch.cpu.get_capabilities().get("amx_bf16") else "native-bf16"

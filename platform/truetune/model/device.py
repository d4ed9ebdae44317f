"""The device, the precision and the kernels that a worker computes with."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch

from truetune.errors import InputError
from truetune.kernels.check import CPU_TRIALS, failing_kernels
from truetune.kernels.compiler import NotCompiled, use_threads
from truetune.kernels.memory import keep_freed_memory
from truetune.kernels.table import TORCH_KERNELS, Kernels, cpu_kernels, cuda_kernels, has_bf16, processor
from truetune.model.gpus import has_bf16_gpu, has_cuda, require_driver
from truetune.threads import cores

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
NO_KERNELS = {"compiler": "none"}  # pass it as `recorded` to `choose_device`, to skip the compiled kernels


@dataclass(frozen=True)
class Device:
    """A torch device, together with the precision and the kernels to compute with on it."""

    torch_device: torch.device
    precision: str = "fp32"  # of the activations, which on a CPU are always fp32
    kernels: Kernels = TORCH_KERNELS

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def matmul_precision(self) -> str:
        """The precision that the inputs of the large matmuls have, which is what train.precision names."""
        return "bf16" if self.kernels.rounds_to_bf16 else self.precision

    def for_eager_model(self) -> "Device":
        """Returns the device as the model's own layers use it: on a CPU, they compute in fp32."""
        if not self.kernels.rounds_to_bf16:
            return self
        kernels = replace(self.kernels, prepare=TORCH_KERNELS.prepare, linear=TORCH_KERNELS.linear, matmul="torch")
        return replace(self, kernels=kernels)

    @property
    def name(self) -> str:
        """The model name of the CUDA GPU, or else of the processor."""
        if self.torch_device.type == "cuda":
            return torch.cuda.get_device_name(self.torch_device)
        return processor()

    @property
    def environment(self) -> dict[str, Any]:
        """The facts about this device that the trained bytes depend on, in the form that a run records."""
        return {
            "type": self.torch_device.type,
            "name": self.name,
            "precision": self.matmul_precision,
            "matmul": self.kernels.matmul,
            "compiler": self.kernels.compiler,
            "fallbacks": " ".join(self.kernels.fallbacks),
            "threads": torch.get_num_threads(),
        }

    def without(self, kernels: Iterable[str]) -> "Device":
        """Returns a copy of the device that uses torch's version of the named kernels."""
        return replace(self, kernels=self.kernels.without(kernels))

    def total_bytes(self) -> int:
        """Returns the size of the CUDA GPU's memory, or else of the machine's."""
        if self.torch_device.type == "cuda":
            return torch.cuda.get_device_properties(self.torch_device).total_memory
        return psutil.virtual_memory().total

    def free_bytes(self) -> float:
        """Returns about how much more memory this worker may take. A CPU's workers share theirs, one to a core."""
        if self.torch_device.type == "cuda":
            cached = torch.cuda.memory_reserved(self.torch_device) - torch.cuda.memory_allocated(self.torch_device)
            return torch.cuda.mem_get_info(self.torch_device)[0] + cached
        return psutil.virtual_memory().available / cores()

    def seed(self, seed: int) -> None:
        """Seeds the generators of the CPU and of this device, and those of no other GPU."""
        torch.default_generator.manual_seed(seed)
        if self.torch_device.type != "cpu":
            torch.get_device_module(self.torch_device).manual_seed(seed)

    def autocast(self) -> torch.autocast:
        """Returns a context that autocasts to the device's precision. In fp32 it turns autocast off."""
        return torch.autocast(self.torch_device.type, self.dtype, enabled=self.precision != "fp32")


def choose_device(
    use_gpu: bool, precision: str, recorded: Mapping[str, Any] | None = None, threads: int = 1
) -> tuple[Device, list[str]]:
    """Returns the device to compute on, with tested kernels, and a list of warnings for the user.

    `precision` is the job's `train.precision`. `recorded` is the `Device.environment` that a resumed run began with,
    whose choice of kernels is repeated where possible. `threads` is how many threads the C kernels use.
    """
    recorded = recorded or {}
    compiled = recorded.get("compiler") != "none"
    fallbacks = recorded.get("fallbacks", "").split()
    if use_gpu and has_cuda():
        # A run that began on a CPU with no C compiler can still use a GPU's compiled kernels.
        compiled = compiled or recorded.get("type") == "cpu"
        device = _cuda_device(precision, compiled, recorded).without(fallbacks)
        failing = failing_kernels(device.kernels, device.torch_device, device.dtype) if compiled else {}
        return device.without(failing), [fallback_warning(kernel, reason) for kernel, reason in failing.items()]
    if use_gpu and not torch.backends.mps.is_available():
        require_driver()
        raise InputError(
            "cluster.gpus_per_worker is 1, but torch finds no GPU. Install a CUDA build of torch, or set it to 0."
        )
    if use_gpu:
        warnings = [] if precision in ("auto", "fp32") else [f"train.precision is {precision}. MPS trains in fp32."]
        return Device(torch.device("mps")), warnings
    keep_freed_memory()
    bf16, warnings = uses_bf16_on_cpu(precision, recorded)
    try:
        if compiled:
            use_threads(threads)
        kernels = cpu_kernels(compiled, recorded.get("matmul"), bf16)
    except NotCompiled as error:
        kernels = cpu_kernels(False, recorded.get("matmul"), bf16)
        warnings.append(
            f"Training is slower without its C kernels, which didn't compile ({error}). Install gcc, or set CC."
        )
    device = Device(torch.device("cpu"), kernels=kernels).without(fallbacks)
    failing = failing_kernels(device.kernels, device.torch_device, torch.float32, CPU_TRIALS)
    warnings += [fallback_warning(kernel, reason) for kernel, reason in failing.items()]
    return device.without(failing), warnings


def inference_device(on_gpu: bool, recorded: Mapping[str, Any] | None = None) -> tuple[Device, list[str]]:
    """Returns `choose_device`'s result for a model that is only asked, outside a run: in bf16 on a GPU that has it.

    Any other GPU keeps to fp32, since a model that overflows fp16 would give wrong answers with no error. So does a
    CPU, where rounding a merged fp32 model's weights to bf16 would erase a small update.
    """
    return choose_device(on_gpu, "bf16" if on_gpu and has_bf16_gpu() else "fp32", recorded)


def uses_bf16_on_cpu(precision: str, recorded: Mapping[str, Any]) -> tuple[bool, list[str]]:
    """Returns whether the matmuls are to be in bf16, and a warning if the job asks for what it doesn't get.

    A run that began on a CPU keeps the precision that it began with, on any processor.
    """
    if precision == "fp16":
        return False, ["train.precision is fp16, which needs CUDA. Training in fp32."]
    if precision == "fp32":
        return False, []
    if recorded.get("type") == "cpu":
        return recorded.get("precision") == "bf16", []
    if precision == "bf16" and not has_bf16():
        return False, [f"train.precision is bf16, which this processor ({processor()}) lacks. Training in fp32."]
    return has_bf16(), []


def _cuda_device(precision: str, compiled: bool, recorded: Mapping[str, Any]) -> Device:
    """Returns the current CUDA GPU.

    The precision "auto" becomes the one that the run began in on a GPU, if this GPU has it. Otherwise it becomes bf16,
    or on an older GPU fp16.
    """
    is_supported = has_bf16_gpu()
    if precision == "bf16" and not is_supported:
        raise InputError(f"train.precision is bf16, which {torch.cuda.get_device_name()} lacks. Use fp16 or fp32.")
    if precision == "auto" and recorded.get("type") == "cuda" and recorded.get("precision") in ("fp16", "fp32"):
        precision = recorded["precision"]
    elif precision == "auto":
        precision = "bf16" if is_supported else "fp16"
    kernels = cuda_kernels(compiled, has_flash=torch.cuda.get_device_capability() >= (8, 0))
    return Device(torch.device("cuda", torch.cuda.current_device()), precision, kernels)


def fallback_warning(kernel: str, reason: str) -> str:
    """Returns the warning that a kernel failed its check, and was replaced with torch's version."""
    return f"The {kernel} kernel failed its check, so torch's slower operators take its place: {reason}."


def configure_torch(device: Device, threads: int, exact: bool) -> None:
    """Sets torch's process-wide options: the number of threads, true fp32 and, with `exact`, determinism.

    The trained bytes depend on the number of threads.
    """
    torch.set_num_threads(threads)
    # oneDNN compiles code for each new shape, and by default caches 1,024 shapes, which takes nearly a gigabyte.
    # A micro-batch needs about a dozen.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "32")
    # TF32 keeps 11 bits of a number, so a matmul that makes rotary angles would round each position past 2,048.
    torch.set_float32_matmul_precision("highest")
    if exact and device.torch_device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # On several CPU threads too, some backward passes add with atomics unless told not to.
    if exact and (device.torch_device.type == "cuda" or threads > 1):
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

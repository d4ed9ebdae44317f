"""Finds this machine's GPUs, and explains a driver that torch can't work with."""

import re
import warnings

import torch

from truetune.errors import InputError, first_line

WHEELS = {12: "cu126", 13: "cu130"}  # by the driver's major version of CUDA, a build of torch that runs on it
WITHOUT_GPUS = "To use the CPU, set CUDA_VISIBLE_DEVICES to nothing, or a job's cluster.gpus_per_worker to 0."


def has_cuda() -> bool:
    """Returns whether torch can compute on a CUDA GPU. `require_driver` says why not, so torch's warning is hidden."""
    with warnings.catch_warnings(action="ignore"):
        return torch.cuda.is_available()


def count_gpus() -> int:
    """Returns the number of CUDA GPUs that torch can use. With none, Apple's MPS counts as 1 if it is available."""
    return torch.cuda.device_count() if has_cuda() else int(torch.backends.mps.is_available())


def uses_gpu(gpus_per_worker: int | None = None) -> bool:
    """Returns whether work is for a GPU: as a job's `cluster.gpus_per_worker` says, or else if this machine has one."""
    if gpus_per_worker is not None:
        return bool(gpus_per_worker)
    require_driver()
    return bool(count_gpus())


def has_bf16_gpu() -> bool:
    """Returns whether the current CUDA GPU multiplies in bf16, as those from Ampere on do."""
    return has_cuda() and torch.cuda.is_bf16_supported(including_emulation=False)


def require_driver() -> None:
    """Raises InputError if this machine has NVIDIA GPUs that torch can't start.

    `device_count` asks the driver's management library, which counts the GPUs even if the driver is too old for torch.
    """
    if has_cuda() or not torch.cuda.device_count():
        return
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise InputError(f"{_driver_fault(error)} {WITHOUT_GPUS}") from None


def _driver_fault(error: RuntimeError) -> str:
    """Returns the cause and the fix, from the error with which CUDA failed to start."""
    too_old = re.search(r"too old \(found version (\d+)\)", str(error))
    if not too_old:
        return f"This machine has GPUs, but CUDA doesn't start ({first_line(error)}). Check that nvidia-smi runs."
    major, minor = divmod(int(too_old[1]), 1000)
    release = torch.__version__.partition("+")[0]
    fix = "Update the driver"
    if wheel := WHEELS.get(major):
        fix += f", or run: pip install torch=={release}+{wheel} --index-url https://download.pytorch.org/whl/{wheel}"
    return (
        f"This machine's NVIDIA driver goes up to CUDA {major}.{minor // 10}, and torch {release} was built for "
        f"CUDA {torch.version.cuda}. {fix}."
    )

"""Keeps a CPU's steps from spending their time in page faults, as each allocates and frees the same few buffers."""

import ctypes
import functools
import platform

import numpy as np
import torch
from torch import Tensor

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's names
LARGEST_REUSED = 2**25  # bytes; glibc hands anything larger straight back to the system
ALIGNMENT = 64  # bytes, as torch's own tensors have


@functools.cache
def keep_freed_memory() -> None:
    """Has glibc's allocator keep what a step frees for the next step, for the rest of this process's life."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, LARGEST_REUSED)
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def large_empty(rows: int, columns: int) -> Tensor:
    """Returns an empty fp32 matrix. One that the allocator won't reuse comes from NumPy, which asks for huge pages."""
    size = 4 * rows * columns
    if size < LARGEST_REUSED:
        return torch.empty(rows, columns, dtype=torch.float32)
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return torch.from_numpy(memory[start : start + size].view(np.float32).reshape(rows, columns))

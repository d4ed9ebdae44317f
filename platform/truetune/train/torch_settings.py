"""Borrows torch's process-wide switches and random state, in a process that is the caller's as well."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from truetune.model.device import Device, configure_torch


@contextmanager
def torch_borrowed(device: Device, threads: int, exact: bool) -> Iterator[None]:
    """Configures torch for training during the block, and then gives the caller its own settings and generators."""
    switches: Any = torch.utils.deterministic
    determinism = torch.get_deterministic_debug_mode()
    gpus = [] if device.torch_device.type == "cpu" else [device.torch_device]
    with ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        undo.callback(torch.set_deterministic_debug_mode, determinism)
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        undo.callback(setattr, switches, "fill_uninitialized_memory", switches.fill_uninitialized_memory)
        undo.enter_context(torch.random.fork_rng(gpus, device_type=device.torch_device.type if gpus else "cuda"))
        undo.enter_context(torch.enable_grad())
        torch.set_default_dtype(torch.float32)
        configure_torch(device, threads, exact)
        yield

"""Chooses the device for a merge's matrix products. The rest is reading and writing, which a GPU can't speed up."""

import re
from pathlib import Path

import numpy as np

from truetune.errors import InputError, quote
from truetune.export.merge.changes import Product


def choose_product(device_map: str) -> Product:
    """Returns a function that multiplies two NumPy matrices on the device that --device-map names."""
    named = re.fullmatch(r"auto|cpu|cuda|(?:cuda:)?([0-9]{1,4})", device_map.lower())
    if not named:
        raise InputError(f"--device-map: {quote(device_map)} is unknown. Use auto, cpu, cuda or one such as cuda:1.")
    # Without NVIDIA's driver, there is no need to import torch and ask.
    if named[0] == "cpu" or (named[0] == "auto" and not Path("/dev/nvidiactl").exists()):
        return np.matmul
    import torch

    index = int(named[1] or 0)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0  # it counts them under an old driver too
    if index < count:
        return torch_product(f"cuda:{index}")
    if named[0] == "auto":
        return np.matmul
    raise InputError(f"--device-map: there is no {device_map}; torch can use {count} CUDA devices. Use cpu or auto.")


def torch_product(device: str) -> Product:
    import torch

    return lambda left, right: (torch.tensor(left, device=device) @ torch.tensor(right, device=device)).cpu().numpy()

"""The GPU if there is one, and else the CPU in a GPU's precision."""

import os
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist

from truetune.model.device import Device, choose_device, configure_torch

HAS_GPU = torch.cuda.is_available()
BACKEND = "cpu:gloo,cuda:nccl" if HAS_GPU else "gloo"
SIZE = {"hidden_size": 128, "head_dim": 64} if HAS_GPU else {}
HAS_LIGER = bool(find_spec("liger_kernel"))
FALLBACKS = ("rms_norm", "rotary", "swiglu") if HAS_GPU and not HAS_LIGER else ()  # that a Llama must expect
needs_liger = pytest.mark.skipif(not HAS_LIGER, reason="needs `pip install --no-deps liger-kernel`")
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA GPU")


def device_of(precision, exact=True):
    """A device as a worker has it."""
    if not HAS_GPU:
        return Device(torch.device("cpu"), precision)
    if precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16")
    device, warnings = choose_device(True, precision)
    print(*warnings, sep="\n")
    configure_torch(device, torch.get_num_threads(), exact)
    return device


@pytest.fixture
def group_of_one():
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(BACKEND, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()

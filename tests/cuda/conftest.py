"""These tests need only torch, transformers, PEFT and pytest. With no GPU, they run its precisions on the CPU."""

import functools
import os

import pytest
import torch

from tests import tiny
from tests.cuda import devices
from tests.cuda.devices import group_of_one  # noqa: F401

os.environ["TRUETUNE_CPU_BF16"] = "0"  # so that `auto` is fp32 on any processor
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # before any test has started cuBLAS
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """A tiny model of a family, whose weights are small enough for half precision to follow fp32."""
    return functools.cache(
        lambda family: tiny.save_model(tmp_path_factory.mktemp(family), family, 0.05, **devices.SIZE)
    )


@pytest.fixture(autouse=True)
def _torchs_switches():
    yield
    if devices.HAS_GPU:
        torch.use_deterministic_algorithms(False)
        torch.set_float32_matmul_precision("highest")

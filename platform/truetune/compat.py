"""Hides the differences between supported releases of torch and transformers, and controls bitsandbytes' import.

The releases are torch 2.11 to 2.13 and transformers 5.18 to 5.27. `make test-oldest` runs the branches for the oldest.
"""

import functools
import importlib
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.metadata import version
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from truetune.errors import private_part, require_extra

reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def varlen_attention(*arguments: Any, scale: float, window_size: tuple[int, int]) -> Tensor:
    """Calls torch's `varlen_attn`, allowing fewer key heads than query heads.

    Newer releases need `enable_gqa` for that. Older ones always allow it, and lack the argument.
    """
    from torch.nn.attention import varlen  # slow to import

    attend: Any = varlen.varlen_attn
    grouped = {"enable_gqa": True} if "enable_gqa" in attend.__kwdefaults__ else {}
    return attend(*arguments, scale=scale, window_size=window_size, **grouped)


def reset_fsdp(root: Any) -> None:
    """Frees what an FSDP2 model has gathered, and forgets any forward pass whose backward pass hasn't come."""
    state = private_part("torch.distributed.fsdp:FSDPModule._get_fsdp_state")(root)
    if not state._is_root:  # FSDP2 sets this in the first forward pass, so there is nothing to reset yet
        return
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
    else:
        state._root_post_backward_final_callback()
        state._state_ctx.iter_forward_root = None


def checkpoint_activations(model: torch.nn.Module) -> None:
    """Turns on a transformers model's activation checkpointing, which older releases call gradient checkpointing."""
    enable: Any = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable()


def save_dequantised(model: Any, folder: Any) -> None:
    """Saves a model that transformers dequantised while loading it, with its weights dense.

    On saving, releases before 5.27 try to reverse every conversion that loading made, the dequantisation too. So there
    the model's list of conversions is cleared first.
    """
    if tuple(map(int, version("transformers").split(".")[:2])) < (5, 27):
        model._weight_conversions = None
    model.save_pretrained(folder)


@functools.cache
def bitsandbytes() -> Any:
    """Imports and returns `bitsandbytes.functional`.

    The `kernels` package is hidden during the import. Otherwise, on a processor with bf16, bitsandbytes would use that
    package to fetch code from the hub.
    """
    require_extra("qlora", "bitsandbytes", "A model in 4 bits")
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    with _hidden("kernels"):
        return importlib.import_module("bitsandbytes.functional")


@contextmanager
def peft_without_bitsandbytes() -> Iterator[None]:
    """Keeps PEFT from importing bitsandbytes during the block, which saves a second or two.

    PEFT doesn't need it, since our models have none of bitsandbytes' layers. Afterwards PEFT's cached answer is
    cleared, so that other code in the process can find the package.
    """
    from peft.import_utils import is_bnb_4bit_available, is_bnb_available

    try:
        with nullcontext() if "bitsandbytes" in sys.modules else _hidden("bitsandbytes"):
            yield
    finally:
        is_bnb_available.cache_clear()
        is_bnb_4bit_available.cache_clear()


@contextmanager
def _hidden(package: str) -> Iterator[None]:
    """Makes `package` look as if it weren't installed during the block."""
    loaded = sys.modules.get(package)
    sys.modules[package] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[package]
        if loaded:
            sys.modules[package] = loaded

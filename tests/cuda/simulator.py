"""A simulated GPU, for a machine with none: it takes every CUDA branch at any size, and computes nothing.

Its tensors are meta tensors that tell Python that they are on CUDA. torch's own fake CUDA tensors have no backward
pass without a driver. It shows a wrong device, dtype, shape or argument, and no wrong number and no race.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.fsdp  # some libraries look for a GPU as they are imported
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_map_only
from triton.runtime.jit import JITFunction

from tests.cuda.counts import Counts, is_on_gpu
from truetune.distributed import exchange

CUDA, META = torch.device("cuda", 0), torch.device("meta")
PER_NODE = 8
GPUS = {"H100": (9, 0), "T4": (7, 5)}
AUTOCAST = {"linear", "matmul", "__matmul__", "addmm", "bmm", "scaled_dot_product_attention"}


class _AsCuda(TorchFunctionMode):
    """Sends to the meta device what is meant for CUDA, and does CUDA's autocast and choice of attention."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "to":
            args = [_translated(each) for each in args]
        if "device" in kwargs:
            kwargs["device"] = _translated(kwargs["device"])
        if name in AUTOCAST and torch.is_autocast_enabled("cuda"):
            half = torch.get_autocast_dtype("cuda")
            args = tree_map_only(
                torch.Tensor, lambda x: x.to(half) if is_on_gpu(x) and x.is_floating_point() else x, args
            )
        if function is F.scaled_dot_product_attention and is_on_gpu(args[0]):
            return _efficient_attention(*args, **kwargs)
        if name == "tolist" and is_on_gpu(args[0]):
            return args[0].cpu().tolist()
        return function(*args, **kwargs)


def _seems_cuda(tensor):
    """Inside an operation, where `Counts` is off the stack, torch's own meta kernels get the truth."""
    return is_on_gpu(tensor) and torch._C._len_torch_dispatch_stack() > 0


def _translated(value):
    return META if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


def _efficient_attention(query, key, value, mask, dropout, is_causal=False, scale=None, enable_gqa=False):
    assert not enable_gqa, "in fp32 or with a mask, this would take the quadratic kernel"
    if mask is not None:
        mask = torch.zeros_like(mask, dtype=query.dtype).expand(*query.shape[:2], -1, -1)
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    return attend(query, key, value, mask, True, dropout, is_causal, scale=scale)[0]


class _Stream:
    """A stream or an event. Nothing runs, so there is nothing to wait for."""

    def __init__(self, *_, **__):
        pass

    def __getattr__(self, name):
        if name not in ("wait_event", "wait_stream", "record_event", "record", "wait"):
            raise AttributeError(name)
        return _Stream


def _driver(counts, gpu):
    """What stands in for the functions of `torch.cuda`."""
    answers = {"is_available": True, "current_device": 0, "device_count": 1, "is_initialized": True}
    answers |= {"get_device_capability": GPUS[gpu], "is_bf16_supported": GPUS[gpu] >= (8, 0), "get_device_name": gpu}
    answers |= {"get_device_properties": SimpleNamespace(multi_processor_count=132, total_memory=80 * 2**30)}
    answers |= {"get_rng_state": torch.zeros(16, dtype=torch.uint8), "is_current_stream_capturing": False}
    answers |= dict.fromkeys(["set_rng_state", "manual_seed", "manual_seed_all", "set_device", "_lazy_init"])
    answers |= {"stream": nullcontext(), "device": nullcontext(), "current_stream": _Stream()}
    answers |= {"mem_get_info": (60 * 2**30, 80 * 2**30), "memory_reserved": 0, "memory_allocated": 0}
    answers |= {"graph": nullcontext(), "get_sync_debug_mode": 0, "set_sync_debug_mode": None}
    answers |= {"CUDAGraph": SimpleNamespace(replay=lambda: counts.events.append("graph"))}
    functions = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}
    return functions | {"Stream": _Stream, "Event": _Stream, "synchronize": lambda *_: counts.events.append("read")}


@contextmanager
def simulated_gpu(gpu="H100", workers=1, on_launch=None):
    """Yields the `Counts` of the first of so many workers. `on_launch(kernel, args, options)` sees Triton's."""
    counts, as_cuda, tensor = Counts(), _AsCuda(), torch._C.TensorBase
    crowded = exchange._crowded_nodes
    run_backward, resize = torch.autograd._engine_run_backward, torch.UntypedStorage.resize_

    def pin_memory(x):
        counts.pinned.add((x := x.clone()).untyped_storage())
        return x

    def launch(kernel, *args, grid, warmup, **options):
        counts.launch(kernel.__name__, args)
        if on_launch:
            on_launch(kernel, args, options)

    def backward(*args, **options):
        with as_cuda:  # torch leaves a mode for the length of a call that it has intercepted
            return run_backward(*args, **options)

    patches = [
        mock.patch.multiple(torch.cuda, **_driver(counts, gpu)),
        mock.patch.multiple(
            torch.Tensor,
            device=property(lambda x: CUDA if _seems_cuda(x) else tensor.device.__get__(x)),
            is_cuda=property(_seems_cuda),
            pin_memory=pin_memory,
        ),
        mock.patch.object(torch.UntypedStorage, "resize_", lambda x, size: counts.track(resize(x, size))),
        mock.patch.object(torch.autograd, "_engine_run_backward", backward),
        mock.patch.object(JITFunction, "run", launch),
        mock.patch("torch.utils._foreach_utils._get_foreach_kernels_supported_devices", lambda: ["cuda", "meta"]),
        mock.patch.object(exchange, "_crowded_nodes", lambda _: crowded([str(n // PER_NODE) for n in range(workers)])),
    ]
    with ExitStack() as stack:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=workers)
        stack.callback(dist.destroy_process_group)
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        for each in (*patches, as_cuda, counts):
            stack.enter_context(each)
        yield counts

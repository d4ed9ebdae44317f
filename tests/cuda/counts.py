"""Counts what runs on a simulated GPU, whose tensors are meta tensors, and refuses what CUDA would refuse."""

import weakref
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "_grouped_mm"}
READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive"}
NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "lift_fresh"}
NO_KERNEL |= {"record_stream", "set_", "resize_"}
SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
OVERWRITE = {"copy_", "zero_", "fill_", "bernoulli_", "_foreach_copy_", "_foreach_zero_"}
GATHERS = {"embedding", "index_select", "index", "gather", "nll_loss_forward"}  # they read no more than they write
# Of a group of N, each worker sends (N - 1) / N of this argument, so many times.
COLLECTIVES = {
    "allreduce_": (0, 2),
    "_allgather_base_": (0, 1),
    "_reduce_scatter_base_": (1, 1),
    "alltoall_base_": (1, 1),
}
# How often a Triton kernel passes over an argument, by its position, where that isn't once.
PASSES = {"_cross_entropy": {0: 3}, "_add_fixed_point": {0: 2}, "_triton_rope": {0: 2, 2: 2}}
PASSES |= {"_swiglu_backward_kernel": {1: 2, 2: 2}, "_distillation": {0: 3, 1: 2}, "_store": {0: 0, 1: 2}}
# These read their first argument as a matmul does, or the cache as attention does.
PASSES |= {"_lora_down": {0: 0}, "_lora_backward": {0: 0, 5: 2}, "_decode": dict.fromkeys(range(5), 0)}
SORTING = 8  # about how many more kernels an indexed write launches when it is deterministic


def is_on_gpu(tensor):
    return torch._C.TensorBase.is_meta.__get__(tensor)


def _tensors(*values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _bytes(*values):
    """An expanded dimension counts once."""
    sizes = ((x, torch.Size(n for n, step in zip(x.shape, x.stride(), strict=True) if step)) for x in _tensors(values))
    return sum(shape.numel() * x.itemsize for x, shape in sizes if is_on_gpu(x))


class Counts(TorchDispatchMode):
    """A read from the GPU gives zeros."""

    def __init__(self):
        super().__init__()
        self.pinned, self._sizes, self.allocated = weakref.WeakSet(), {}, 0
        self.reset()

    def reset(self):
        self.operations = Counter()
        self.moved = Counter()  # bytes by operation, outside matmuls and attention
        self.events = []  # in order: each operation's name, "read", and "blocking copy" from memory that isn't pinned
        self.sent = 0  # bytes
        self.peak = self.allocated

    def launch(self, kernel, arguments):
        """Counts a Triton kernel."""
        assert all(map(is_on_gpu, _tensors(arguments))), f"{kernel} got a tensor on the CPU"
        self._count(kernel, sum(_bytes(each) * PASSES.get(kernel, {}).get(n, 1) for n, each in enumerate(arguments)))

    def track(self, storage):
        """Counts a storage's present size, until it is freed."""
        key, size = storage._cdata, -(-storage.nbytes() // 512) * 512
        if key not in self._sizes:
            weakref.finalize(storage, lambda: setattr(self, "allocated", self.allocated - self._sizes.pop(key)))
        self.allocated += size - self._sizes.get(key, 0)
        self._sizes[key], self.peak = size, max(self.peak, self.allocated)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # a DTensor works out a shape
            return operator(*args, **kwargs or {})
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # a DTensor, which comes back as its shard
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        inputs = _tensors(args, kwargs)
        there, here = [x for x in inputs if is_on_gpu(x)], [x for x in inputs if not is_on_gpu(x) and x.ndim]
        to_host = kwargs.get("device") == torch.device("cpu") or (name == "copy_" and not is_on_gpu(args[0]))
        if there and (name in READS or to_host):
            self.events.append("read")
            return operator(*tree_map_only(torch.Tensor, _as_read, args), **kwargs)
        if there and operator.namespace == "c10d":
            return self._collective(name, args)
        if there:
            _check(name, args, there, here)
        result = operator(*args, **kwargs)
        outputs = list(filter(is_on_gpu, _tensors(result)))
        for output in outputs:
            self.track(output.untyped_storage())
        if outputs and here and not all(x.untyped_storage() in self.pinned for x in here):
            self.events.append("blocking copy")
        if (outputs or there) and not (operator.is_view or name in NO_KERNEL):
            self._count(name, _moved(operator, name, args, kwargs, outputs))
        if there and name in ("index_put_", "index_copy_") and torch.are_deterministic_algorithms_enabled():
            self.operations[name] += SORTING
            self.moved[name] += 4 * _bytes(args[0]) if _is_written_in_a_copy(name, args) else 0
        return result

    def _count(self, name, moved):
        self.operations[name] += 1
        self.moved[name] += moved
        self.events.append(name)

    def _collective(self, name, args):
        from torch._C._distributed_c10d import FakeWork, ProcessGroup

        assert all(x.is_contiguous() and is_on_gpu(x) for x in _tensors(args)), f"NCCL refuses this {name}"
        size = ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject))).size()
        argument, times = COLLECTIVES[name]
        if name != "allreduce_":
            parts = sorted(x.numel() for x in args[:2])
            assert args[0].dtype == args[1].dtype and parts[1] == parts[0] * (1 if "alltoall" in name else size)
        self.sent += times * _bytes(args[argument]) * (size - 1) // size
        self.events.append(name)
        work = FakeWork().boxed()
        return work if "alltoall" in name else (args[0], work)


def _as_read(tensor):
    assert not is_on_gpu(tensor) or tensor.numel() < 2**26, "this read would fill the host's real memory"
    return torch.zeros(tensor.shape, dtype=tensor.dtype) if is_on_gpu(tensor) else tensor


def _check(name, args, there, here):
    """Makes CUDA's checks that a meta tensor lacks."""
    assert not here or name in ("copy_", "index", "index_put_"), f"{name} got tensors on the CPU and on the GPU"
    if name in ("index", "index_put_"):
        assert not any(x.dtype == torch.bool for x in _tensors(args[1])), f"{name} with a mask would read from the GPU"
    if name in MATMULS or name.startswith("_fused_adam"):
        assert len({x.dtype for x in there if x.is_floating_point()}) == 1, f"{name} got {[x.dtype for x in there]}"
    if name == "_varlen_attn":
        query, key, value, *starts = args[:5]
        assert query.dtype == key.dtype == value.dtype and query.itemsize == 2
        assert key.shape == value.shape and query.shape[1] % key.shape[1] == 0
        assert all(x.stride(-1) == 1 for x in args[:5]) and all(x.dtype == torch.int32 for x in starts)


def _is_written_in_a_copy(name, args):
    """Returns whether a deterministic indexed write copies its whole target, and copies it back.

    It sorts by a linear index, for which the indexed dimensions must be neighbours, in contiguous memory.
    """
    indexed = [n for n, index in enumerate(args[1]) if index is not None] if name == "index_put_" else [args[1]]
    return not args[0].is_contiguous() or indexed[-1] - indexed[0] >= len(indexed)


def _moved(operator, name, args, kwargs, outputs):
    """Returns the bytes that an operation reads and writes. Of a matmul, only what it adds its product to counts."""
    if name in MATMULS:
        return _bytes(args[0]) if "add" in name else 0
    if "attn" in name or "attention" in name:
        return 0
    if name in GATHERS:
        return 2 * _bytes(outputs)
    if name == "all_gather_copy_in":  # FSDP2 writes only this worker's part of the output
        return 2 * _bytes(args[0])
    if name in ("index_put_", "index_copy_"):
        return 2 * _bytes(args[2 if name == "index_put_" else 3])
    given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
    changed = [given.get(each.name) for each in operator._schema.arguments if each.is_write]
    read = [] if name in SHAPE_ONLY else args[1:] if name in OVERWRITE else args
    return _bytes(read) + _bytes(changed or outputs)

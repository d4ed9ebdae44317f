"""Converts tensors, protobufs and other values to plain data that holds no reference to them.

No library is imported just to recognise a value's type.
"""

import math
import sys
from collections.abc import Mapping
from itertools import islice
from typing import Any

MAX_DEPTH, MAX_ITEMS = 8, 1000
CHUNK = 2**20  # numbers that are widened at a time


def is_tensor(value: Any) -> bool:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    return bool((torch and isinstance(value, torch.Tensor)) or (numpy and isinstance(value, numpy.ndarray)))


def is_protobuf(value: Any) -> bool:
    module = sys.modules.get("google.protobuf.message")
    return bool(module and isinstance(value, module.Message))


def describe_protobuf(message: Any) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if is_protobuf(value):
            return describe_protobuf(value)
        if isinstance(value, Mapping):
            return {str(key): plain(item) for key, item in value.items()}
        return plain_data(value) if isinstance(value, str | bytes | int | float) else list(map(plain, value))

    return {field.name: plain(value) for field, value in message.ListFields()}


def describe_list(items: Any) -> dict[str, Any]:
    data: dict[str, Any] = {"length": len(items)}
    numbers = [item if type(item) is float else plain_data(item, MAX_DEPTH) for item in items]
    if numbers and all(type(number) in (int, float) for number in numbers):
        data |= {"mean": sum(numbers) / len(numbers), "min": min(numbers), "max": max(numbers)}
    return data


def describe_tensor(tensor: Any) -> dict[str, Any]:
    """Returns the shape, dtype, and statistics of the finite numbers. The statistics are None if there are none."""
    import numpy as np

    data: dict[str, Any] = {"shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}
    data |= dict.fromkeys(["mean", "std", "min", "max"]) | {"has_nan": False, "has_inf": False}
    count, mean, squares, low, high = 0, 0.0, 0.0, math.inf, -math.inf
    for values in _chunks(tensor):
        data["has_nan"] |= bool(np.isnan(values).any())
        data["has_inf"] |= bool(np.isinf(values).any())
        values = values[np.isfinite(values)]
        if len(values):
            gap, share = float(values.mean()) - mean, len(values) / (count + len(values))
            squares += float(values.var()) * len(values) + gap * gap * count * share
            count, mean = count + len(values), mean + gap * share
            low, high = min(low, float(values.min())), max(high, float(values.max()))
    return data | {"mean": mean, "std": math.sqrt(squares / count), "min": low, "max": high} if count else data


def _chunks(tensor: Any) -> Any:
    """Yields the tensor's numbers as flat float64 arrays. A complex number counts as its magnitude."""
    if hasattr(tensor, "detach"):
        if not tensor.is_meta and tensor.numel():
            for part in tensor.detach().to_dense().reshape(-1).split(CHUNK):
                yield (part.abs() if part.is_complex() else part).cpu().double().numpy()
    elif tensor.dtype.kind in "biufc" or "float" in tensor.dtype.name:
        for start in range(0, tensor.size, CHUNK):
            part = tensor.flat[start : start + CHUNK]
            yield (abs(part) if tensor.dtype.kind == "c" else part).astype("float64").reshape(-1)


def plain_data(value: Any, depth: int = 0, left: list[int] | None = None) -> Any:
    """Returns the value as data that JSON can hold. `left` counts down the containers that may still be opened."""
    if value is None or type(value) in (str, float, bool) or (type(value) is int and abs(value) < 1e300):
        return value
    if is_tensor(value) or hasattr(value, "dtype"):
        if math.prod(value.shape) == 1 and not getattr(value, "is_meta", False):
            return plain_data(value.item(), depth)
        return describe_tensor(value) if is_tensor(value) else text_of(value)
    left = left or [MAX_ITEMS]
    if isinstance(value, Mapping | list | tuple):
        left[0] -= 1
        if depth >= MAX_DEPTH or left[0] < 0:
            return "..."
        if isinstance(value, Mapping):
            return {text_of(key): plain_data(item, depth + 1, left) for key, item in islice(value.items(), MAX_ITEMS)}
        if len(value) > MAX_ITEMS:
            return describe_list(value)
        return [plain_data(item, depth + 1, left) for item in value]
    return describe_protobuf(value) if is_protobuf(value) else text_of(value)


def text_of(value: Any) -> str:
    try:
        return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    except Exception:
        return f"<{type(value).__name__}>"

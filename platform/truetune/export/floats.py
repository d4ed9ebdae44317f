"""Converts between fp32 and safetensors' float types. NumPy has no bfloat16, so that is kept as its bits."""

import numpy as np

from truetune.model.weights.rounding import round_stochastically

STORED_AS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
SHORT_NAMES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16"}  # as a user gives them
LARGEST = {"F16": 65504.0, "BF16": float.fromhex("0x1.fep127")}


def widen(stored: np.ndarray) -> np.ndarray:
    """Returns stored values as fp32."""
    if stored.dtype == np.uint16:
        return np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
    return stored.astype(np.float32, copy=False)


def narrow(values: np.ndarray, dtype: str, is_trained: bool = False) -> tuple[np.ndarray, int]:
    """Rounds fp32 to `dtype`: stochastically if the values hold an update, and else to the nearest, ties to even.

    Also returns how many values overflowed and were clamped to its largest.
    """
    overflows, largest = 0, LARGEST.get(dtype)
    if largest and not -largest <= values.min(initial=0) <= values.max(initial=0) <= largest:
        too_large = np.isfinite(values) & (np.abs(values) > largest)
        values, overflows = np.where(too_large, np.copysign(largest, values), values), int(too_large.sum())
        values[np.isnan(values)] = np.nan  # one whose bits survive the rounding
    if largest and is_trained:
        columns = np.arange(values.shape[-1], dtype=np.int32)
        values = round_stochastically(values.view(np.int32), columns, NAMES[dtype]).view(np.float32)
        if dtype == "BF16":
            return (values.view(np.uint32) >> 16).astype(np.uint16), overflows
    if dtype != "BF16":
        return values.astype(STORED_AS[dtype], copy=False), overflows
    bits = values.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    return rounded.astype(np.uint16), overflows

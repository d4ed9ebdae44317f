"""Converts between fp32 and safetensors' float types.

Arrays of bfloat16 are handed out as uint16, since Python's buffers, through which they are written, have no such type.
"""

import numpy as np
from ml_dtypes import bfloat16, finfo

from truetune.kernels.rounding import round_stochastically

STORED_AS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
SHORT_NAMES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16"}  # as a user gives them
LARGEST = {"F16": float(np.finfo(np.float16).max), "BF16": float(finfo(bfloat16).max)}


def widen(stored: np.ndarray) -> np.ndarray:
    """Returns stored values as fp32."""
    if stored.dtype == np.uint16:
        stored = stored.view(bfloat16)
    return stored.astype(np.float32, copy=False)


def narrow(values: np.ndarray, dtype: str, is_trained: bool = False) -> tuple[np.ndarray, int]:
    """Rounds fp32 to `dtype`: stochastically if the values hold an update, and else to the nearest, ties to even.

    Also returns how many values overflowed and were clamped to the dtype's largest.
    """
    overflows = 0
    if dtype in LARGEST:
        values, overflows = _clamped(values, LARGEST[dtype])
        if is_trained:
            columns = np.arange(values.shape[-1], dtype=np.int32)
            values = round_stochastically(values.view(np.int32), columns, NAMES[dtype]).view(np.float32)
    if dtype == "BF16":
        return values.astype(bfloat16).view(np.uint16), overflows
    return values.astype(STORED_AS[dtype], copy=False), overflows


def _clamped(values: np.ndarray, largest: float) -> tuple[np.ndarray, int]:
    """Returns the values with each finite one cut to at most `largest` in size, and how many were cut."""
    if -largest <= values.min(initial=0) <= values.max(initial=0) <= largest:
        return values, 0
    too_large = np.isfinite(values) & (np.abs(values) > largest)
    values = np.where(too_large, np.copysign(largest, values), values)
    values[np.isnan(values)] = np.nan  # stochastic rounding could turn a NaN with other bits into a number
    return values, int(too_large.sum())

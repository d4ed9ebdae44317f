"""Stochastic rounding of fp32 weights to 16 bits, for both NumPy arrays and torch tensors.

Rounding to the nearest value erases every update smaller than half the gap between 16-bit values, and after a short run
most updates are that small. Rounding up with a probability proportional to the remainder keeps the updates on average.
"""

from typing import Any

DROPPED_BITS = {"bfloat16": 16, "float16": 13}  # how many of fp32's mantissa bits each dtype lacks


def round_stochastically(bits: Any, columns: Any, dtype: str) -> Any:
    """Rounds fp32 values, at random up or down, to values that `dtype` can hold.

    Both bits[..., C] and the result are fp32 values viewed as int32. `columns` is `arange(C)` in int32, plus any key.

    The random draw for a weight is a hash of its column and of the bits that it keeps. So the result doesn't depend on
    the tensor's name or on how its rows are split, and both copies of a tied matrix round alike. A value that `dtype`
    can already hold doesn't change.
    """
    dropped = DROPPED_BITS[dtype]
    draw = bits >> dropped
    draw *= 0x2C1B3C6D  # these products wrap around
    draw += columns * 0x61C88647
    draw ^= (draw >> 15) & 0x1FFFF
    draw *= 0x297A2D39
    draw >>= 32 - dropped
    draw &= (1 << dropped) - 1
    draw += bits  # carries into the kept bits with a probability proportional to the dropped ones
    draw &= -1 << dropped
    return draw

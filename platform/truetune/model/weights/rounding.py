"""Stochastic rounding of fp32 weights to 16 bits, for NumPy's arrays and torch's tensors alike.

Rounding to the nearest value erases every update that is under half a unit, which after a short run is most of them.
Rounding up with a probability equal to the remainder keeps the update on average.
"""

from typing import Any

DROPPED_BITS = {"bfloat16": 16, "float16": 13}  # of an fp32's mantissa


def round_stochastically(bits: Any, columns: Any, dtype: str) -> Any:
    """Returns fp32 values that `dtype` can hold, as int32 bits like `bits[..., C]`. `columns` is 0 to C - 1, in int32.

    Each draw is a hash of the weight's column and of the bits that it keeps. So it is the same under any name, in any
    block or shard of rows, and in both copies of a tied matrix. A value that already fits doesn't change.
    """
    dropped = DROPPED_BITS[dtype]
    draw = bits >> dropped
    draw *= 0x2C1B3C6D  # these products wrap around
    draw += columns * 0x61C88647
    draw ^= (draw >> 15) & 0x1FFFF
    draw *= 0x297A2D39
    draw >>= 32 - dropped
    draw &= (1 << dropped) - 1
    draw += bits
    draw &= -1 << dropped
    return draw

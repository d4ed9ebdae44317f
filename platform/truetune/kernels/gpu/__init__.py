"""Our own Triton kernels, for the operations that no library has. `torch_ops.py` defines each operation.

No kernel uses atomics or autotuning, so each gives the same bytes every time. The kernels' arguments aren't annotated,
because Triton would read each annotation as one of its own types.
"""

BLOCK = 4096  # elements at a time, in a kernel that sweeps over a vector
OPTIONS = {"BLOCK": BLOCK, "num_warps": 8}

"""The speed that a job would have if it were matmuls alone, at the best rate that any kernel here reaches."""

import itertools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.timed_runs import CORES
from tests import sessions
from truetune.kernels.memory import keep_freed_memory
from truetune.kernels.table import BF16_MATMULS, CPU_MATMULS, cpu_kernels
from truetune.train.device_metrics import Cost

SHAPES = [(768, 576, 1536), (768, 1536, 576), (192, 576, 576)]  # rows, depth and columns, as in the model's layers
SECONDS = 3


def best_rate(precision):
    """Returns the FLOP/s of all cores together, each at its fastest product, and the kernel that made the fastest."""
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as pool:
        found = list(pool.map(_one_core, [precision] * CORES))
    return sum(rate for rate, _ in found), max(found)[1]


def _one_core(precision):
    """Returns the rate of the fastest single product and its kernel, so a quiet moment on a shared core sets the roof.

    Both operands are prepared beforehand. A weight that bf16 holds exactly has a format of its own, so it is tried too.
    """
    torch.set_num_threads(1)
    keep_freed_memory()
    is_bf16 = precision == "bf16"
    names = [name for name in CPU_MATMULS if (name in BF16_MATMULS) == is_bf16]
    products = []
    for name, (rows, depth, columns), dtype in itertools.product(names, SHAPES, (torch.float32, torch.bfloat16)):
        kernels = cpu_kernels(True, name, is_bf16)
        prepared = kernels.prepared(torch.randn(columns, depth).to(dtype).float(), lasts=True)
        products.append((kernels.matmul, prepared, prepared.operand(torch.randn(rows, depth))))
    rates = []
    end = time.time() + SECONDS
    while time.time() < end:
        for name, prepared, x in products:
            for _ in range(3):  # the first brings the operands into the cache
                started = time.perf_counter()
                prepared.times(x)
                rates.append((2 * len(x) * prepared.weight.numel() / (time.perf_counter() - started), name))
    return max(rates)


def flops_per_token(job):
    """Over the timed steps, with a shared prefix counted once in each pack."""
    with sessions.fresh(job) as session:
        cost, steps = Cost.of(session.trainer.model), list(session.planned_steps("train", 2))
    return sum(map(cost.of_step, steps)) / sum(step.tokens for step in steps)

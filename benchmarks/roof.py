"""The speed that a job would have if it were matmuls alone, at the best rate that any kernel here reaches."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.timed_runs import CORES
from tests import sessions
from truetune.kernels.table import CPU_LINEARS
from truetune.model.device import choose_device
from truetune.train.device_metrics import Cost


def best_rate():
    """FLOP/s, with every core at work."""
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as pool:
        return sum(pool.map(_one_core, [5] * CORES))


def _one_core(seconds):
    """The fastest single product, so a quiet moment on a shared core sets the roof."""
    torch.set_num_threads(1)
    kernels = {choose_device(False, "fp32", {"matmul": name})[0].kernels.linear for name in CPU_LINEARS}
    x, weight, fastest, end = torch.randn(768, 576), torch.randn(1536, 576), 1.0, time.time() + seconds
    while time.time() < end:
        for kernel in kernels:
            started = time.perf_counter()
            kernel(x, weight)
            fastest = min(fastest, time.perf_counter() - started)
    return 2 * 768 * 576 * 1536 / fastest


def flops_per_token(job):
    """Over the timed steps, with a shared prefix counted once in each pack."""
    with sessions.fresh(job) as session:
        cost, steps = Cost.of(session.trainer.model), list(session.planned_steps("train", 2))
    return sum(map(cost.of_step, steps)) / sum(step.tokens for step in steps)

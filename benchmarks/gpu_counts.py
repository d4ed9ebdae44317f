"""Counts what a step does on a simulated GPU, beside transformers with PEFT. It needs no GPU, and times nothing.

python -m benchmarks.gpu_counts
"""

import gc
import sys

from benchmarks.tables import row, table
from tests import core
from tests.cuda import llamas
from tests.cuda.simulator import simulated_gpu
from truetune.model.device import choose_device
from truetune.preflight.memory import GIB

BATCH_SIZE = 8  # about 4,096 tokens
TARGET = 0.5  # of the peer's bytes, with LoRA
JOBS = {"LoRA": core.lora(), "LoRA with dropout": core.lora(dropout=0.05), "every weight": None}


def count(make, shape, lora, workers=1, batch_size=BATCH_SIZE, **settings):
    """Returns the counts of a second step, and the estimate of its memory."""
    gc.collect()
    with simulated_gpu(workers=workers) as counts:
        steps = llamas.random_steps(shape, 1, batch_size)
        config = core.config(llamas.folder_of(shape), steps, lora, **settings)
        trainer = make(config, choose_device(True, "bf16")[0])
        trainer.step(*steps)
        gc.collect()
        counts.reset()
        trainer.step(*steps)
        return counts, llamas.estimate(trainer, config, steps)


def main():
    table("job", "operations", "the peer's", "GB moved", "the peer's", "ratio", "reads", "blocking copies")
    ratios = {}
    for shape, job in [("1B", job) for job in JOBS] + [("8B", job) for job in JOBS if JOBS[job]]:
        both = [count(make, shape, JOBS[job])[0] for make in (llamas.ours, llamas.Peer)]
        moved, stalls = (
            [each.moved.total() / 1e9 for each in both],
            map(both[0].events.count, ("read", "blocking copy")),
        )
        ratios[shape, job] = moved[0] / moved[1]
        operations = (each.operations.total() for each in both)
        row(f"{shape}, {job}", *operations, *(f"{each:.0f}" for each in moved), f"{ratios[shape, job]:.2f}", *stalls)

    table("job", "GPUs", "activation checkpointing", "GB sent", "peak GiB", "estimate", "error")
    cases = [("1B", job, 1, False, False) for job in JOBS] + [("8B", "LoRA", 8, False, False)]
    cases += [("8B", "LoRA with dropout", 8, False, True), ("8B", "LoRA", 8, True, False)]
    cases += [("8B", "every weight", workers, True, True) for workers in (8, 64)]
    for shape, job, workers, shard, checkpointing in cases:
        settings = {"shard": shard, "activation_checkpointing": checkpointing}
        counts, estimate = count(llamas.ours, shape, JOBS[job], workers, **settings)
        figures = f"{counts.sent / 1e9:.2f}", f"{counts.peak / GIB:.1f}", f"{estimate / GIB:.1f}"
        name = f"{shape}, {job}" + ", sharded" * shard
        row(name, workers, str(checkpointing).lower(), *figures, f"{estimate / counts.peak - 1:+.0%}")
    if any(ratio > TARGET for (_, job), ratio in ratios.items() if JOBS[job]):
        sys.exit(f"\nLoRA moves more than {TARGET} of the peer's bytes.")


if __name__ == "__main__":
    main()

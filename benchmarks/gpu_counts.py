"""Counts what a step does on a simulated GPU, beside transformers with PEFT. It needs no GPU, and times nothing.

python -m benchmarks.gpu_counts
"""

import gc
import sys
from dataclasses import replace

from benchmarks.tables import row, table
from tests import core
from tests.cuda import llamas
from tests.cuda.simulator import simulated_gpu
from tests.cuda.test_simulated_sampler import SAMPLERS, decoding_step
from truetune.model.device import choose_device
from truetune.preflight.memory import GIB

BATCH_SIZE = 8  # about 4,096 tokens
TARGET = 0.5  # of the peer's bytes, with LoRA
JOBS = {"LoRA": core.lora(), "LoRA with dropout": core.lora(dropout=0.05), "every weight": None}
JOBS |= {"every weight, bf16 moments": None}
MOMENTS = {"every weight, bf16 moments": "bf16"}


def count(make, shape, lora, workers=1, batch_size=BATCH_SIZE, **settings):
    """Returns the counts of a second step, and the estimate of its memory."""
    gc.collect()
    with simulated_gpu(workers=workers) as counts:
        steps = llamas.random_steps(shape, 1, batch_size)
        config = core.config(llamas.folder_of(shape), steps, lora, **settings)
        if config.train.activation_checkpointing == "auto":
            config = with_peaks(config, steps)
        trainer = make(config, choose_device(True, "bf16")[0])
        trainer.step(*steps)
        gc.collect()
        counts.reset()
        trainer.step(*steps)
        return counts, llamas.estimate(trainer, config, steps)


def with_peaks(config, steps):
    """Returns the config with the estimate by which `auto` finds that it needs no activation checkpointing."""
    config.train.activation_checkpointing = False
    unfitted = llamas.ours(config, choose_device(True, "bf16")[0])
    return replace(config, peaks=[llamas.estimate(unfitted, config, steps)])


def main():
    table("job", "operations", "the peer's", "GB moved", "the peer's", "ratio", "reads", "blocking copies")
    ratios = {}
    for shape, job in [("1B", job) for job in JOBS] + [("8B", job) for job in JOBS if JOBS[job]]:
        both = [
            count(make, shape, JOBS[job], moments=MOMENTS.get(job, "fp32"))[0] for make in (llamas.ours, llamas.Peer)
        ]
        moved, stalls = (
            [each.moved.total() / 1e9 for each in both],
            map(both[0].events.count, ("read", "blocking copy")),
        )
        ratios[shape, job] = moved[0] / moved[1]
        operations = (each.operations.total() for each in both)
        row(f"{shape}, {job}", *operations, *(f"{each:.0f}" for each in moved), f"{ratios[shape, job]:.2f}", *stalls)

    table("job", "GPUs", "activation checkpointing", "GB moved", "GB sent", "peak GiB", "estimate", "error")
    cases = [("1B", job, 1, False, False) for job in JOBS] + [("8B", "LoRA", 8, False, False)]
    cases += [("8B", "LoRA with dropout", 8, False, True), ("8B", "LoRA", 8, True, False)]
    cases += [
        ("8B", "every weight", workers, True, again)
        for workers, again in ((8, True), (8, False), (8, "auto"), (64, False))
    ]
    for shape, job, workers, shard, checkpointing in cases:
        settings = {"shard": shard, "activation_checkpointing": checkpointing, "moments": MOMENTS.get(job, "fp32")}
        counts, estimate = count(llamas.ours, shape, JOBS[job], workers, **settings)
        figures = (
            f"{counts.moved.total() / 1e9:.0f}",
            f"{counts.sent / 1e9:.2f}",
            f"{counts.peak / GIB:.1f}",
            f"{estimate / GIB:.1f}",
        )
        name = f"{shape}, {job}" + ", sharded" * shard
        row(name, workers, str(checkpointing).lower(), *figures, f"{estimate / counts.peak - 1:+.0%}")
    table("sampling, 8B", "operations a layer", "MB moved for a token", "MB of cache", "GB sent")
    for job, settings in SAMPLERS.items():
        step = decoding_step(layers=32, **settings)
        sizes = f"{step.moved / 1e6:.0f}", f"{step.cache / 1e6:.0f}", f"{step.sent / 1e9:.1f}"
        row(job, f"{step.operations / 32:.0f}", *sizes)
    if any(ratio > TARGET for (_, job), ratio in ratios.items() if JOBS[job]):
        sys.exit(f"\nLoRA moves more than {TARGET} of the peer's bytes.")


if __name__ == "__main__":
    main()

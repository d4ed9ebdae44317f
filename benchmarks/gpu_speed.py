"""The trainer alone beside transformers with PEFT and Liger, on one GPU in bf16, with Llama shapes built from a config.

python -m benchmarks.gpu_speed [--shapes 1B 8B] [--rounds 2] [--steps 5] [--batch-size 32] [--length N] [--cpu]

It fails only for what is wrong: other bytes, other losses or a wrong estimate, and never for a speed.
It needs no Ray, MLflow or network. `--cpu --shapes tiny` only tries the benchmark itself.
"""

import argparse
import gc
import math
import os
import statistics
import sys
import time
from dataclasses import dataclass

import torch

from benchmarks.tables import row, table
from tests import core
from tests.cuda import llamas
from tests.cuda.devices import HAS_LIGER
from truetune.model.device import choose_device, configure_torch
from truetune.model.sampling.contract import Decoding, Prompt
from truetune.model.sampling.graphs import Graphs
from truetune.model.sampling.sampler import ModelSampler
from truetune.preflight.memory import GIB
from truetune.train.device_metrics import Cost, peak_flops

MEMORY_ERROR = 0.15  # of the estimate, past which it is wrong
SAMPLED_TOKENS = 64
PEERS_MICRO_BATCHES = (1, 4, 8, 16, 32)  # examples
OURS = "Truetune"
COLUMNS = ("trainer", "tokens/s", "ratio", "MFU", "GiB reserved", "allocated", "estimate", "same bytes", "first loss")


@dataclass
class Result:
    speed: float  # tokens a second, from the second step
    flops: float
    reserved: int
    allocated: int
    estimate: float
    first_loss: float
    checksums: list[int]  # of the trained weights' bits


def measure(shape, lora, device, options, exact=False, peers_micro_batch=None):
    packs = options.batch_size // (peers_micro_batch or options.batch_size)
    steps = llamas.random_steps(shape, options.steps, options.batch_size, packs, length=options.length)
    config = core.config(llamas.folder_of(shape), steps, lora, exact=exact, learning_rate=1e-5)
    torch.use_deterministic_algorithms(False)
    configure_torch(device, torch.get_num_threads(), exact)
    if peers_micro_batch:
        trainer, estimate = llamas.Peer(config, device, liger=HAS_LIGER and not options.cpu), math.nan
        first_loss = trainer.step(steps[0])
    else:
        trainer = llamas.ours(config, device, lambda warning: print(warning, file=sys.stderr))
        first_loss, estimate = trainer.step(steps[0]).sums.means["loss"], llamas.estimate(trainer, config, steps)
    if not options.cpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    for step in steps[1:]:
        trainer.step(step)
    if not options.cpu:
        torch.cuda.synchronize()
    seconds, cost = time.perf_counter() - started, Cost.of(trainer.model)
    rates = sum(step.tokens for step in steps[1:]) / seconds, sum(map(cost.of_step, steps[1:])) / seconds
    memory = torch.cuda.max_memory_reserved(), torch.cuda.max_memory_allocated()
    checksums = [int(weight.detach().view(torch.int32).sum()) for weight in trainer.model.trained.values()]
    return Result(*rates, *memory, estimate, first_loss, checksums)


def take_turns(shape, lora, device, options):
    """Returns each trainer's results. After the first round, the peer keeps only its fastest micro-batch."""
    ours = {OURS: {"exact": True}, f"{OURS}, not exact": {}}
    sizes = [size for size in PEERS_MICRO_BATCHES if size <= options.batch_size]
    trainers, results = ours | {f"peer, micro-batch {n}": {"peers_micro_batch": n} for n in sizes}, {}
    for _ in range(options.rounds):
        for name, settings in trainers.items():
            gc.collect()
            torch.cuda.empty_cache()
            try:
                results[name] = [*results.get(name, []), measure(shape, lora, device, options, **settings)]
            except torch.OutOfMemoryError:
                row(name, "out of memory")
        peers = sorted(results.keys() - ours.keys(), key=lambda name: results[name][0].speed)
        trainers = {name: trainers[name] for name in results if name in (*ours, *peers[-1:])}
    return {name: results[name] for name in trainers}


def compare(shape, lora, device, options):
    """Prints a job's table, and yields each thing that is wrong."""
    table(*COLUMNS)
    results, peak = take_turns(shape, lora, device, options), peak_flops(device.name, device.precision) or math.nan
    speeds = {name: statistics.median(run.speed for run in runs) for name, runs in results.items()}
    peer = next((speed for name, speed in speeds.items() if not name.startswith(OURS)), math.nan)
    for name, [run, *others] in results.items():
        ratio, mfu = speeds[name] / peer, run.flops * speeds[name] / run.speed / peak
        is_same = all(other.checksums == run.checksums for other in others)
        memory = (f"{each / GIB:.1f}" for each in (run.reserved, run.allocated, run.estimate))
        figures = f"{speeds[name]:.0f}", f"{ratio:.2f}", f"{mfu:.0%}", *memory
        row(name, *figures, ("no", "yes")[is_same] if others else "", f"{run.first_loss:.4f}")
        if name == OURS and not is_same:
            yield "two runs gave other bytes"
        if name == OURS and run.allocated and abs(run.estimate / run.allocated - 1) > MEMORY_ERROR:
            yield f"the memory estimate is off by over {MEMORY_ERROR:.0%}"
    losses = [runs[0].first_loss for runs in results.values()]
    if not all(math.isclose(loss, losses[0], rel_tol=0.01) for loss in losses):
        yield "the first losses differ, so nothing is comparable"


def sample(shape, device, options):
    """Prints the sampler's speed under LoRA, as a CUDA graph and without, and yields a fault if the answers differ."""
    steps = llamas.random_steps(shape, 1, 4 * options.batch_size)
    prompts = [
        Prompt(each.tokens[:128].tolist(), SAMPLED_TOKENS, n) for n, each in enumerate(steps[0].packs[0].examples)
    ]
    configure_torch(device, torch.get_num_threads(), exact=True)
    trainer = llamas.ours(core.config(llamas.folder_of(shape), steps, core.lora()), device)
    table("step", "rows", "new tokens/s")
    answers = []
    for name, has_graphs in {"warming up": False, "plain": False, "CUDA graph": True}.items():
        sampler = ModelSampler(trainer.model, trainer.forward, graphs=Graphs(print, has_failed=not has_graphs))
        started = time.perf_counter()
        answers.append(sampler(prompts, Decoding(stops=(), temperature=1)))
        row(name, len(prompts), f"{len(prompts) * SAMPLED_TOKENS / (time.perf_counter() - started):.0f}")
    if not answers[0] == answers[1] == answers[2]:
        yield "the answers differ"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=llamas.SHAPES, default=["1B", "8B"])
    for name, default in {"rounds": 2, "steps": 5, "batch-size": 32}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--length", type=int, help="of every row, in place of random ones from 256 to 768")
    parser.add_argument("--cpu", action="store_true")
    options = parser.parse_args()
    if not (options.cpu or (torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False))):
        sys.exit("The benchmark needs a CUDA GPU with bf16, and torch finds none.")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # before cuBLAS starts
    device, warnings = choose_device(not options.cpu, "auto", threads=torch.get_num_threads())
    print(f"{device.name}, {device.precision}, {device.kernels.compiler}", *warnings, sep="\n\n")
    print("\nThe peer has Liger." if HAS_LIGER else "\nThe peer lacks Liger, which isn't installed.")
    faults = []
    for shape in options.shapes:
        for job, lora in {"LoRA": core.lora(), "every weight": None}.items():
            if lora or shape != "8B":  # which no single GPU holds
                print(f"\n### {shape}, {job}")
                faults += [f"- {shape}, {job}: {fault}" for fault in compare(shape, lora, device, options)]
        print(f"\n### {shape}, sampling")
        faults += [f"- {shape}, sampling: {fault}" for fault in sample(shape, device, options)]
    if faults:
        sys.exit("\n".join(["\nWrong:\n", *faults]))


if __name__ == "__main__":
    main()

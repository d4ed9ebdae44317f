"""The engine alone beside transformers with PEFT, on one GPU, with Llama shapes built from a config.

python -m tests.benchmarks.gpu_speed [--shapes 1B 8B] [--rounds 3] [--steps 8] [--batch 16] [--cpu]

It needs no Ray, MLflow or network. `--cpu --shapes tiny` only tries the benchmark itself.
"""

import argparse
import gc
import itertools
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from truetune.data.examples import Example, Pack, Step
from truetune.distributed.placement import Placement
from truetune.job.model_files import ModelFiles
from truetune.job.schema import Lora, Train
from truetune.losses.cross_entropy import CrossEntropy
from truetune.model.device import choose_device, configure_torch
from truetune.model.loading import LoadedModel, add_lora
from truetune.model.parity import choose_forward
from truetune.train.device_metrics import Cost, peak_flops
from truetune.train.trainer import Trainer

KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {"tiny": (256, 64, 96, 2, 4, 2), "1B": (128256, 2048, 8192, 16, 32, 8), "8B": (128256, 4096, 14336, 32, 32, 8)}
SHORTEST, LONGEST = 256, 768
RATE = 2e-4


def load(shape, device):
    torch.manual_seed(0)
    with device.torch_device:
        config = LlamaConfig(**dict(zip(KEYS, SHAPES[shape], strict=True)), tie_word_embeddings=shape != "8B")
        model = AutoModelForCausalLM.from_config(config, dtype=device.dtype, attn_implementation="eager")
        adapter = add_lora(model, Lora(r=16, dropout=0), ModelFiles(shape, None, Path()))
    return LoadedModel(model, Placement(model), adapter)


def steps_of(vocabulary, count, batch):
    """Random tokens, of which the last two thirds are supervised."""
    draw = np.random.default_rng(0)
    for number in range(1, count + 1):
        lengths = draw.integers(SHORTEST, LONGEST, batch)
        examples = [Example("", draw.integers(0, vocabulary, n), np.arange(n) >= n // 3) for n in lengths]
        supervised = sum(len(example.targets) for example in examples)
        yield Step(number, 1, False, batch, int(lengths.sum()), supervised, [Pack(0, examples)])


def ours(exact):
    def start(loaded, device):
        configure_torch(device, torch.get_num_threads(), exact)
        path, reason = choose_forward(loaded, device, LONGEST)
        if path.name == "plain":
            sys.exit(f"The parity check failed: {reason}.")
        train = Train(learning_rate=RATE, lr_scheduler="constant", warmup_steps=0, exact=exact)
        trainer = Trainer(loaded, path, CrossEntropy(None, loaded, path), device, train, 10**6, 1)
        return lambda step: trainer.step(step).sums.means["loss"]

    return start


def peer(micro_batch):
    """SDPA on padded micro-batches of like lengths, and fused AdamW."""

    def start(loaded, device):
        configure_torch(device, torch.get_num_threads(), exact=False)
        model, weights = loaded.module.train(), list(loaded.trained.values())
        model.set_attn_implementation("sdpa")
        optimizer = torch.optim.AdamW(weights, RATE, weight_decay=0, fused=True)

        def padded(arrays, value):
            rows = [torch.from_numpy(each) for each in arrays]
            return torch.nn.utils.rnn.pad_sequence(rows, True, value).to(device.torch_device)

        def update(step):
            examples, total = sorted(step.packs[0].examples, key=lambda example: len(example.tokens)), 0
            for some in (examples[n : n + micro_batch] for n in range(0, len(examples), micro_batch)):
                inputs = padded([each.tokens for each in some], 0)  # on the right, where it needs no mask
                labels = padded([np.where(each.supervised, each.tokens, -100) for each in some], -100)
                with device.autocast():
                    loss = model(inputs, labels=labels, num_items_in_batch=step.supervised, use_cache=False).loss
                loss.backward()
                total += loss.detach()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return float(total)

        return update

    return start


def measure(start, shape, device, steps):
    """Tokens and FLOPs per second from the second step, the peak in GiB, and the first loss."""
    gc.collect()
    torch.use_deterministic_algorithms(False)
    if on_gpu := device.torch_device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    update = start(loaded := load(shape, device), device)
    first, started = update(steps[0]), time.perf_counter()
    for step in steps[1:]:
        update(step)
    if on_gpu:
        torch.cuda.synchronize()
    seconds, cost = time.perf_counter() - started, Cost.of(loaded)
    tokens, flops = sum(step.tokens for step in steps[1:]), sum(map(cost.of_step, steps[1:]))
    return tokens / seconds, flops / seconds, torch.cuda.max_memory_allocated() / 2**30 if on_gpu else 0, first


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["1B", "8B"])
    for name, default in {"rounds": 3, "steps": 8, "batch": 16}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--cpu", action="store_true")
    options = parser.parse_args()
    if not (options.cpu or torch.cuda.is_available()):
        sys.exit("torch finds no CUDA GPU.")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # before cuBLAS starts
    device, _ = choose_device(not options.cpu, "auto", threads=torch.get_num_threads())
    peak = peak_flops(device.name, device.precision)
    peers = {f"PEFT, micro-batch {size}": peer(size) for size in (4, 8, 16) if size <= options.batch}
    trainers = {"Truetune, exact": ours(True), "Truetune, not exact": ours(False)} | peers
    print(f"{device.name}, {device.precision}\n\n| shape | trainer | tokens/s | ratio | MFU | peak GiB | first loss |")
    print("| --- " * 7 + "|")
    for shape in options.shapes:
        steps, results = list(steps_of(SHAPES[shape][0], options.steps, options.batch)), {}
        for _, (name, start) in itertools.product(range(options.rounds), trainers.items()):
            try:
                result = measure(start, shape, device, steps)
                results.setdefault(name, []).append(result)
            except torch.OutOfMemoryError:
                print(f"{shape}, {name}: out of memory", file=sys.stderr)
        medians = {name: list(map(statistics.median, zip(*runs, strict=True))) for name, runs in results.items()}
        best = max((medians[name][0] for name in peers if name in medians), default=float("nan"))
        for name, (speed, flops, memory, loss) in medians.items():
            mfu = f"{flops / peak:.0%}" if peak else "?"
            print(
                f"| {shape} | {name} | {speed:.0f} | {speed / best:.2f} | {mfu} | {memory:.1f} | {loss:.4f} |",
                flush=True,
            )
        losses = [figures[-1] for figures in medians.values()]
        if max(losses) > 1.01 * min(losses):
            sys.exit("Not comparable: the first losses differ.")


if __name__ == "__main__":
    main()

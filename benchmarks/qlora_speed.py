"""QLoRA beside our own fp32 LoRA and TRL's QLoRA, on a generated model of 1.1B weights, in one process of two threads.

python -m benchmarks.qlora_speed [--steps 3] [--batch 2]
"""

import argparse
import itertools
import json
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.tables import row, table
from benchmarks.timed_runs import CORES, MODEL, Result
from benchmarks.whole_process import measure
from truetune.launch import WORKER_ENVIRONMENT

SHAPE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}  # TinyLlama's
SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 64}


def generate(folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL, **SHAPE), dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    torch.manual_seed(0)
    noise = (torch.randn(2**27) * 0.02).bfloat16()  # drawing them all would take minutes
    for number, weight in enumerate(model.parameters()):
        weight.data.copy_(noise[number * 1001 :][: weight.numel()].view_as(weight) + (weight.ndim == 1))
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder


def train_here(job, result, *overrides):
    """Does a worker's loading and steps, and writes them as the peer does."""
    from tests import sessions
    from truetune.model.device import configure_torch

    with sessions.fresh(job, *overrides, "cluster.gpus_per_worker=0", f"cluster.cpus_per_worker={CORES}") as session:
        trainer, steps = session.trainer, []
        configure_torch(trainer.device, CORES, exact=True)
        for step in session.planned_steps("train"):  # with no validation, as the peer has none
            steps.append((trainer.step(step).sums.means["loss"], step.tokens, time.perf_counter()))
    losses, tokens, ends = zip(*steps, strict=True)
    Path(result).write_text(json.dumps({"losses": losses, "tokens": [*itertools.accumulate(tokens)], "ends": ends}))


def compare(folder, steps, batch):
    from benchmarks.works import LORA
    from tests import gsm8k, tiny

    train = {"batch_size": batch, "packs_per_step": 1, "learning_rate": 2e-4, "shuffle": False, "precision": "fp32"}
    train |= {"lr_scheduler": "constant", "warmup_steps": 0, "checkpoint_budget_gib": 0}
    job = tiny.write_job(folder, generate(folder / "model"), gsm8k.rows()[: steps * batch], lora=LORA, train=train)
    file, results = folder / "result.json", {}
    ours, peer = (__spec__.name, "--here", job, file), ("benchmarks.trl_peer", job, file, "--nf4")
    table("", "tokens/s", "peak MiB", "first loss")
    for name, command in {
        "LoRA in fp32": ours,
        "QLoRA": (*ours, "model.quantize=nf4"),
        "TRL's QLoRA": peer,
    }.items():
        peak = measure(*command, **WORKER_ENVIRONMENT, OMP_NUM_THREADS=str(CORES)).peak_mib
        results[name] = result = Result(**json.loads(file.read_text()) | {"peak_mb": peak})
        row(name, f"{result.tokens_per_sec:.1f}", peak, f"{result.losses[0]:.4f}")
    dense, quantised, theirs = results.values()
    if quantised.tokens != theirs.tokens or abs(quantised.losses[0] / theirs.losses[0] - 1) > 1e-3:
        sys.exit("Not comparable: TRL saw other tokens, or had another first loss.")
    memory = quantised.peak_mb / dense.peak_mb
    speeds = [quantised.tokens_per_sec / other.tokens_per_sec for other in (dense, theirs)]
    table("QLoRA's", "ratio", "target")
    row("memory, to LoRA's", f"{memory:.2f}", "0.35 or less")
    row("speed, to LoRA's", f"{speeds[0]:.2f}", "0.7")
    row("speed, to TRL's", f"{speeds[1]:.2f}", "1")
    if memory > 0.35 or speeds[0] < 0.7 or speeds[1] <= 1:
        sys.exit("Missed a target.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--here", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        return train_here(*options.here)
    with tempfile.TemporaryDirectory() as scratch:
        compare(Path(scratch), options.steps, options.batch)


if __name__ == "__main__":
    main()

"""Distillation on GSM8K, cached and online, beside plain fine-tuning and a plain full-logits loop, on two cores.

python -m benchmarks.distill_speed [--rounds 3] [--steps 3] [--no-peer] [online] [cached]
"""

import argparse
import json
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.speed import add_common_options
from benchmarks.timed_runs import BATCH, CORES, Result, alternate, run, run_truetune
from tests import gsm8k, tiny

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
TUNED, CACHED, ONLINE, PEER = "fine-tuning", "cached, top 64", "online", "plain full-logits loop"


def run_peer(job, scratch):
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={CORES}", "--master-addr=127.0.0.1"]
    script = ["-m", "benchmarks.distill_peer", job, scratch / "peer.json"]
    run(torchrun + script, THP_MEM_ALLOC_ENABLE="1", OMP_NUM_THREADS="1")
    return Result(**json.loads((scratch / "peer.json").read_text()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", default=["online", "cached"])
    add_common_options(parser)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.modes) - {"online", "cached"}:
        parser.error(f"no such mode: {', '.join(sorted(unknown))}")
    train = {"batch_size": BATCH, "packs_per_step": 2, "learning_rate": 2e-4, "shuffle": False, "samples": 0}
    with tempfile.TemporaryDirectory() as folder:
        rows = gsm8k.rows()
        job = tiny.write_job(
            Path(folder),
            STUDENT,
            rows[: options.steps * BATCH],
            rows[-2:],
            lora={"r": 16, "alpha": 32, "dropout": 0},
            distill={"teacher": {"name": TEACHER}, "temperature": 2.0, "alpha": 0.7, "cache": f"{folder}/cache"},
            train=train | {"precision": "fp32"},
            cluster={"workers": CORES, "gpus_per_worker": 0},
        )
        runners = {}
        if "cached" in options.modes:
            runners[TUNED] = partial(run_truetune, overrides=["distill=null"])
            runners[CACHED] = partial(run_truetune, overrides=["distill.top_k=64"])
        if "online" in options.modes:
            runners[ONLINE] = run_truetune
            if not options.no_peer:
                runners[PEER] = run_peer
        results = alternate(runners, job, options.rounds)
    speeds = {name: [result.tokens_per_sec for result in runs] for name, runs in results.items()}
    medians = {name: statistics.median(values) for name, values in speeds.items()}
    print("| mode | tokens/s, median (range) | ratio | peak MiB per process | first loss |")
    print("| --- | --- | --- | --- | --- |")
    for name in results:
        base = TUNED if name in (TUNED, CACHED) else PEER
        speed = f"{medians[name]:.0f} ({min(speeds[name]):.0f} to {max(speeds[name]):.0f})"
        ratio = f"{medians[name] / medians[base]:.2f}" if base in results else ""
        peak = max(result.peak_mb for result in results[name])
        print(f"| {name} | {speed} | {ratio} | {peak} | {results[name][0].losses[0]:.5f} |")
    missed = []
    if PEER in results:
        ours, theirs = results[ONLINE][0], results[PEER][0]
        if ours.tokens != theirs.tokens or abs(ours.losses[0] / theirs.losses[0] - 1) > 1e-4:
            sys.exit("Not comparable: the plain loop saw other tokens or had another first loss.")
        if medians[ONLINE] < 1.6 * medians[PEER]:
            missed.append("an online teacher at 1.6 times the plain loop's speed")
    if CACHED in results and medians[CACHED] < 0.85 * medians[TUNED]:
        missed.append("the cached mode at 85% of fine-tuning's speed")
    if missed:
        sys.exit(f"Missed the target: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()

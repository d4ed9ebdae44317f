"""LoRA on GSM8K: `truetune train` on two workers beside TRL, in alternating runs on two cores.

python -m tests.benchmarks.lora_speed [--rounds 3] [--steps 10] [--dropout 0] [--packs N] [--sweep]
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests import gsm8k, tiny

MODEL = "HuggingFaceTB/SmolLM2-135M"
BATCH = 8
CORES = 2
# (processes, micro-batch, torch.compile). The last, TRL's default micro-batch, runs only with --sweep.
TRL_SETTINGS = [(2, 1, True), (1, 1, False), (2, 1, False), (1, 2, False), (1, 8, False)]


@dataclass(frozen=True)
class Result:
    """Running totals of tokens and time at the end of each step."""

    losses: list
    tokens: list
    ends: list
    peak_mb: int

    @property
    def tokens_per_sec(self):
        """From the end of the second step, which leaves warming up out."""
        return (self.tokens[-1] - self.tokens[1]) / (self.ends[-1] - self.ends[1])


def run(command, cwd=None, **environment):
    command = [sys.executable, *map(str, command)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode())
    return done.stdout


def run_truetune(job, scratch, overrides=()):
    output, store = scratch / "run", f"sqlite:///{scratch}/mlflow.db"
    run(["-m", "truetune", "train", job, f"output={output}", f"mlflow.tracking_uri={store}", *overrides])
    events = [json.loads(line) for line in run(["-m", "truetune", "logs", output, "--json"]).splitlines()]
    steps = [event for event in events if event["event_type"] == "training_step"]
    return Result(
        [step["data"]["loss"] for step in steps],
        list(itertools.accumulate(step["data"]["tokens"] for step in steps)),
        [step["timestamp"] for step in steps],
        max(event["data"].get("peak_memory_mb", 0) for event in events),
    )


def trl_runner(processes, micro_batch, compiled):
    def run_trl(job, scratch):
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", "--master-addr=127.0.0.1"]
        options = [f"--processes={processes}", f"--micro-batch={micro_batch}", *["--compile"] * compiled]
        script = [Path(__file__).with_name("trl_peer.py"), job, scratch / "trl.json", *options]
        threads = str(CORES // processes)
        run(torchrun * (processes > 1) + script, THP_MEM_ALLOC_ENABLE="1", OMP_NUM_THREADS=threads)
        return Result(**json.loads((scratch / "trl.json").read_text()))

    name = f"TRL, {processes} x {CORES // processes} threads, micro-batch {micro_batch}" + ", compiled" * compiled
    return name, run_trl


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--packs", type=int)
    parser.add_argument("--sweep", action="store_true", help="also try micro-batch 8, which is slow and takes 10 GiB")
    options = parser.parse_args()
    peers = [trl_runner(*settings) for settings in TRL_SETTINGS[: None if options.sweep else -1]]
    runners = dict([("Truetune, 2 workers", run_truetune), *peers])

    with tempfile.TemporaryDirectory() as folder:
        rows = gsm8k.rows()
        train = {
            "batch_size": BATCH,
            "packs_per_step": options.packs,
            "learning_rate": 2e-4,
            "shuffle": False,
        }
        job = tiny.write_job(
            Path(folder),
            MODEL,
            rows[: options.steps * BATCH],
            rows[-BATCH:],
            lora={"r": 16, "alpha": 32, "dropout": options.dropout},
            train=train | {"lr_scheduler": "constant", "warmup_steps": 0, "precision": "fp32"},
            cluster={"workers": CORES, "gpus_per_worker": 0},
        )
        report(alternate(runners, job, options.rounds))


def alternate(runners, job, rounds):
    """Each runner's results. They take turns on the same cores."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    results = {name: [] for name in runners}
    for _, (name, runner) in itertools.product(range(rounds), runners.items()):
        with tempfile.TemporaryDirectory() as scratch:
            results[name].append(result := runner(job, Path(scratch)))
        print(f"{name}: {result.tokens_per_sec:.0f} tokens/s, {result.peak_mb} MiB", file=sys.stderr)
    return results


def report(results):
    ours, *peers = results
    speeds = {name: [result.tokens_per_sec for result in runs] for name, runs in results.items()}
    medians = {name: statistics.median(values) for name, values in speeds.items()}
    peaks = {name: max(result.peak_mb for result in runs) for name, runs in results.items()}
    best = max(peers, key=medians.get)
    print("| trainer | tokens/s, median (range) | ratio | peak MiB per process | first loss |")
    print("| --- | --- | --- | --- | --- |")
    for name, runs in results.items():
        speed = f"{medians[name]:.0f} ({min(speeds[name]):.0f} to {max(speeds[name]):.0f})"
        print(f"| {name} | {speed} | {medians[name] / medians[best]:.2f} | {peaks[name]} | {runs[0].losses[0]:.5f} |")

    for name in peers:
        theirs, own = results[name][0], results[ours][0]
        if theirs.tokens != own.tokens or abs(theirs.losses[0] / own.losses[0] - 1) > 1e-4:
            sys.exit(f"Not comparable: {name} saw other tokens or had another first loss.")
    if medians[ours] < 1.4 * medians[best] or peaks[ours] > peaks[best]:
        sys.exit("Missed the target: 1.4 times TRL's best speed, in no more memory per process.")


if __name__ == "__main__":
    main()

"""`truetune train` on two workers beside TRL at its best, in alternating runs on two cores.

python -m benchmarks.speed [--rounds 3] [WORK ...]

The works are gsm8k, few-shot, short, full, bf16 and start. TRL tries each of its settings in the first round, and
only the fastest after that.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import roof
from benchmarks.timed_runs import CORES, MODEL, Result, alternate, run, run_truetune
from benchmarks.works import WORKS
from tests import tiny
from truetune.model.device import cpu_bf16_obstacle

OURS = "Truetune"
HEADS = (
    "work",
    "ours, tokens/s",
    "TRL's",
    "ratio",
    "target",
    "of the roof",
    "Ray etc.",
    "MiB, ours",
    "TRL's",
    "TRL's best",
)


def trl_runner(settings, peer="trl_peer"):
    def run_trl(job, scratch):
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={CORES}", "--master-addr=127.0.0.1"]
        script = ["-m", f"benchmarks.{peer}", job, scratch / "trl.json", *settings.split()]
        run(torchrun + script, THP_MEM_ALLOC_ENABLE="1", OMP_NUM_THREADS="1")
        return Result(**json.loads((scratch / "trl.json").read_text()))

    return run_trl


def compare(work, folder, rounds):
    """Prints a row, and returns the targets that it misses."""
    if (is_half := work.precision != "fp32") and cpu_bf16_obstacle():
        print(f"{work.title} is left out: this processor has no bf16.", file=sys.stderr)
        return []
    rows = work.rows()
    train = {"batch_size": work.batch, "packs_per_step": 2, "learning_rate": 2e-4 if work.lora else 2e-5, "samples": 0}
    job = tiny.write_job(
        folder,
        MODEL,
        rows[: work.steps * work.batch],
        rows[-2:],
        lora=work.lora,
        train=train | {"shuffle": False, "lr_scheduler": "constant", "warmup_steps": 0, "precision": work.precision},
        data={"max_seq_len": 2048},
        cluster={"workers": CORES, "gpus_per_worker": 0},
    )
    runners = {OURS: run_truetune} | {settings: trl_runner(settings) for settings in work.trl_settings}
    results = alternate(runners, job, 1)
    best = max(work.trl_settings, key=lambda settings: results[settings][0].tokens_per_sec)
    later = alternate({name: runners[name] for name in (OURS, best)}, job, rounds - 1)
    ours, theirs = (results[name] + later[name] for name in (OURS, best))
    # LoRA starts from other random numbers in TRL, so only the first loss has to agree closely.
    first, *others = (abs(one / other - 1) for one, other in zip(ours[0].losses, theirs[0].losses, strict=True))
    if (
        ours[0].tokens != theirs[0].tokens
        or first > (0.02 if is_half else 1e-4)
        or max(others) > (0.05 if work.lora else 1e-3)
    ):
        sys.exit(f"Not comparable: TRL saw other tokens, or had the losses {theirs[0].losses} for {ours[0].losses}.")
    speeds = [[result.tokens_per_sec for result in runs] for runs in (ours, theirs)]
    ratio = statistics.median(speeds[0]) / statistics.median(speeds[1])
    share = statistics.median(speeds[0]) * roof.flops_per_token(job) / roof.best_rate()
    overhead = statistics.median(result.overhead for result in ours)
    peaks = [max(result.peak_mb for result in runs) for runs in (ours, theirs)]
    figures = *map(spread, speeds), f"{ratio:.2f}", work.target, f"{share:.0%}", f"{overhead:.1%}", *peaks
    print_row(work.title, *figures, best)
    is_at_roof = work is WORKS["gsm8k"] and share >= 0.75
    return [work.title] * (ratio < work.target and not is_at_roof) + [f"Ray's share of {work.title}"] * (
        not overhead < 0.05
    )


def start_up(folder, rounds):
    job = tiny.write_job(folder, tiny.save_model(folder / "model"), tiny.rows(24), tiny.rows(4, "v"), lora={})

    def to_first_step():
        shutil.rmtree(folder / "run", ignore_errors=True)
        started = time.time()
        return run_truetune(job, folder).ends[0] - started

    def to_bare_step():
        # With that file in its HOME and that variable, Ray keeps to loopback and asks no cloud where it is.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        private = {"HOME": str(folder), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        started = time.time()
        run(["-m", "benchmarks.bare_trainer", folder / "model", folder], **private, GLOO_SOCKET_IFNAME="lo")
        return float((folder / "stepped").read_text()) - started

    def to_exit(*arguments):
        started = time.time()
        subprocess.run([sys.executable, "-m", "truetune", *arguments], capture_output=True)
        return time.time() - started

    to_first_step()  # warms the caches
    missed = []
    print("\n| from the command to | seconds | target |\n| --- | --- | --- |")
    bare = [to_bare_step() for _ in range(rounds)]
    print_row("a bare TorchTrainer's first step", spread(bare, 1), "")
    for name, measure, target in [
        ("the end of the first step", to_first_step, round(max(10, 1.2 * statistics.median(bare)), 1)),
        ("the end of `--help`", lambda: to_exit("--help"), 1),
        ("the end of `--version`", lambda: to_exit("--version"), 1),
        ("the end of `logs`", lambda: to_exit("logs", folder / "run"), 1),
        ("the refusal of a mistyped key", lambda: to_exit("train", job, "train.epoch=2"), 1),
    ]:
        seconds = [measure() for _ in range(rounds)]
        print_row(name, spread(seconds, 1), target)
        missed += [name] * (statistics.median(seconds) > target)
    return missed


def spread(values, digits=0):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=[*WORKS, "start"])
    parser.add_argument("--rounds", type=int, default=3)
    options, missed = parser.parse_args(), []
    print_row(*HEADS)
    print_row(*["---"] * len(HEADS))
    for name in options.works:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            missed += (
                start_up(folder, options.rounds) if name == "start" else compare(WORKS[name], folder, options.rounds)
            )
    if missed:
        sys.exit(f"Missed the target: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()

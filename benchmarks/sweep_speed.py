"""A sweep of four short LoRA trials beside four `truetune train` commands, and the driver's memory over many trials.

python -m benchmarks.sweep_speed [--trials 50] [time] [memory]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.tables import row, table
from benchmarks.timed_runs import MODEL, run
from benchmarks.works import short_rows
from tests import tiny

RATES = ("1e-4", "2e-4", "4e-4", "8e-4")
MOST_GROWTH = 0.05  # from a fifth of the trials to the last


def seconds(*arguments, cwd):
    started = time.perf_counter()
    run(["-m", "truetune", *arguments], cwd=cwd)
    return time.perf_counter() - started


def compare(folder):
    rows = short_rows()
    job = tiny.write_job(folder, MODEL, rows[:16], rows[-4:], lora={}, train={"samples": 0})
    seconds("train", job, "name=warm", "train.max_steps=1", cwd=folder)  # the caches and the MLflow store, for both
    alone = sum(seconds("train", job, f"train.learning_rate={x}", f"name={x}", cwd=folder) for x in RATES)
    swept = seconds("sweep", job, "--try", f"train.learning_rate={','.join(RATES)}", cwd=folder)
    weights = "adapter/adapter_model.safetensors"
    for rate, trial in zip(RATES, json.loads((folder / "runs/tiny/sweep.json").read_text())["trials"], strict=True):
        if (folder / trial["output"] / weights).read_bytes() != (folder / "runs" / rate / weights).read_bytes():
            sys.exit(f"Not comparable: the trial at {rate} has other bytes than its run.")
    table("four commands, s", "one sweep, s", "ratio", "target")
    row(f"{alone:.0f}", f"{swept:.0f}", f"{swept / alone:.2f}", 0.5)
    return swept / alone <= 0.5


def watch_memory(folder, trials):
    model = tiny.save_model(folder / "model")
    job = tiny.write_job(folder, model, tiny.rows(8), tiny.rows(2, "v"), lora={}, train={"samples": 0})
    command = [
        sys.executable,
        "-m",
        "truetune",
        "sweep",
        job,
        "--try",
        f"train.seed={','.join(map(str, range(trials)))}",
    ]
    started = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as driver:
        held = [psutil.Process(driver.pid).memory_info().rss >> 20 for line in driver.stderr if " at step " in line]
    if driver.returncode or len(held) != trials:
        sys.exit(f"The sweep ended with {driver.returncode} after {len(held)} trials.")
    counts = [trials * fifths // 5 for fifths in range(1, 6)]
    table("after trial", *map(str, counts), "seconds in all")
    row("the driver's MiB", *(held[count - 1] for count in counts), f"{time.perf_counter() - started:.0f}")
    return held[-1] <= held[counts[0] - 1] * (1 + MOST_GROWTH)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["time", "memory"])
    parser.add_argument("--trials", type=int, default=50)
    options, missed = parser.parse_args(), []
    for part in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            if not (compare(Path(scratch)) if part == "time" else watch_memory(Path(scratch), options.trials)):
                missed.append(part)
    if missed:
        sys.exit(f"Missed the target: {', '.join(missed)}.")


if __name__ == "__main__":
    main()

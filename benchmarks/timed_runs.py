"""Runs of `truetune train` and of its peers, timed step by step."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.background import background_time

MODEL = "HuggingFaceTB/SmolLM2-135M"
BATCH = 8
CORES = 2


@dataclass(frozen=True)
class Result:
    """Running totals of tokens and time at the end of each step."""

    losses: list
    tokens: list
    ends: list
    peak_mb: int
    overhead: float = 0  # the share of the cores that went to anything but the workers' own computing
    background: float = 0  # the part of that which other threads and processes took
    reference_seconds: float = 0  # of DPO's pass before the first step
    answer_lengths: tuple = ()  # each step's mean, where the model writes its own

    @property
    def tokens_per_sec(self):
        """From the start of the second step, which leaves warming up out."""
        return (self.tokens[-1] - self.tokens[0]) / (self.ends[-1] - self.ends[0])


def run(command, cwd=None, **environment):
    command = [sys.executable, *map(str, command)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode())
    return done.stdout


def run_truetune(job, scratch, overrides=()):
    output, store = scratch / "run", f"sqlite:///{scratch}/mlflow.db"
    with background_time(output) as shares:
        run(["-m", "truetune", "train", job, f"output={output}", f"mlflow.tracking_uri={store}", *overrides])
    events = [json.loads(line) for line in run(["-m", "truetune", "logs", output, "--json"]).splitlines()]
    steps = [event for event in events if event["event_type"] == "training_step"]
    reference = [event["timestamp"] for event in events if event["data"].get("message", "").startswith("Log-prob")]
    overhead, background = shares()
    return Result(
        losses=[step["data"]["loss"] for step in steps],
        tokens=list(itertools.accumulate(step["data"]["tokens"] for step in steps)),
        ends=[step["timestamp"] for step in steps],
        peak_mb=max(event["data"].get("peak_memory_mb", 0) for event in events),
        overhead=overhead,
        background=background,
        reference_seconds=reference[-1] - reference[0] if reference else 0,
        answer_lengths=tuple(step["data"].get("answer_length") for step in steps),
    )


def alternate(runners, job, rounds):
    """Each runner's results. They take turns on the same cores."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    results = {name: [] for name in runners}
    for _, (name, runner) in itertools.product(range(rounds), runners.items()):
        with tempfile.TemporaryDirectory() as scratch:
            results[name].append(result := runner(job, Path(scratch)))
        print(f"{name}: {result.tokens_per_sec:.0f} tokens/s, {result.peak_mb} MiB", file=sys.stderr)
    return results

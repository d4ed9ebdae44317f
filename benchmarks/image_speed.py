"""One epoch of easy-VQA on SmolVLM with LoRA, the vision tower's pass included, beside TRL's SFTTrainer.

python -m benchmarks.image_speed [--rounds 3] [--images 120] [--precision fp32]

Every row costs TRL the same, so its speed is that of three steps after the first. Both sides keep the tower frozen.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.speed import trl_runner
from benchmarks.tables import row, table
from benchmarks.timed_runs import BATCH, CORES, run
from benchmarks.works import FOUR, LORA, ONE

MODEL = {"name": "HuggingFaceTB/SmolVLM-256M-Instruct", "processor_kwargs": {"do_image_splitting": False}}
TARGETS = {"every question": 5, "each image once": 1.5}


def write_job(folder, work, options):
    data = Path(os.environ["TRUETUNE_TEST_DATA"], "easy-vqa")
    by_image = {}
    for line in (data / "train.jsonl").read_text().splitlines():
        by_image.setdefault(json.loads(line)["image"], []).append(line)
    groups = list(by_image.values())[: options.images]
    lines = [line for some in groups for line in (some if work == "every question" else some[:1])]
    (folder / "rows.jsonl").write_text("\n".join(lines))
    (folder / "val.jsonl").write_text(json.dumps(json.loads(lines[0]) | {"question": "What is it?"}))
    pins = {}
    for split, source in {"train": "rows.jsonl", "val": "val.jsonl"}.items():
        columns = ["--image=image", f"--image-root={data}", "--prompt=question", "--target=answer"]
        path = folder / f"{split}-manifest.jsonl"
        printed = run(["-m", "truetune", "data", "import", folder / source, *columns, f"--output={path}"])
        pins[split] = {"path": str(path), "sha256": printed.decode().split("sha256 ")[1][:64]}
    train = {"epochs": 1, "batch_size": BATCH, "learning_rate": 2e-4, "samples": 0, "precision": options.precision}
    job = {"name": "images", "model": MODEL, "data": pins, "lora": LORA, "train": train | {"checkpoint_budget_gib": 0}}
    (folder / "job.json").write_text(json.dumps(job | {"cluster": {"workers": CORES, "gpus_per_worker": 0}}))
    return folder / "job.json", len(lines)


def our_seconds(job, scratch):
    """Returns the seconds of the tower's stage, its processes' start included, and those of the steps."""
    command = ["-m", "truetune", "train", job, f"output={scratch}/run", f"mlflow.tracking_uri=sqlite:///{scratch}/a.db"]
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        lines = [(time.perf_counter(), line.decode()) for line in process.stderr]
    if process.returncode:
        sys.exit("".join(line for _, line in lines))
    stage = [at for at, line in lines if line.startswith("Image cache")]
    events = map(json.loads, run(["-m", "truetune", "logs", scratch / "run", "--json"]).splitlines())
    return stage[-1] - stage[0], sum(x["data"]["time_ms"] for x in events if x["event_type"] == "training_step") / 1000


def trl_speed(job, settings):
    with tempfile.TemporaryDirectory() as scratch:
        ends = trl_runner(settings, "image_peer")(job, Path(scratch)).ends
    return BATCH * (len(ends) - 1) / (ends[-1] - ends[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--images", type=int, default=120)
    parser.add_argument("--precision", default="fp32")
    options, missed, theirs = parser.parse_args(), [], None
    table("work", "rows", "tower, s", "steps, s", "ours, rows/s", "TRL's", "ratio", "target")
    for work, target in TARGETS.items():
        with tempfile.TemporaryDirectory() as folder:
            job, rows = write_job(Path(folder), work, options)
            theirs = theirs or max(
                statistics.median(trl_speed(job, settings) for _ in range(options.rounds)) for settings in (ONE, FOUR)
            )
            timed = []
            for _ in range(options.rounds):
                with tempfile.TemporaryDirectory() as scratch:
                    timed.append(our_seconds(job, Path(scratch)))
        tower, steps = sorted(timed, key=sum)[len(timed) // 2]
        ours = rows / (tower + steps)
        row(work, rows, f"{tower:.0f}", f"{steps:.0f}", f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}", target)
        if ours < target * theirs:
            missed.append(work)
    if missed:
        sys.exit(f"Missed the target: {', '.join(missed)}.")


if __name__ == "__main__":
    main()

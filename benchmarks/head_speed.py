"""A classifier, a reward model and KTO, each with LoRA, beside transformers' Trainer and TRL's two trainers.

python -m benchmarks.head_speed [--rounds 3] [WORK...]
"""

import argparse
import csv
import json
import os
import random
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.speed import OURS, trl_runner
from benchmarks.tables import row, table
from benchmarks.timed_runs import CORES, MODEL, alternate, run_truetune
from benchmarks.works import LORA
from tests import tiny

BATCH, STEPS, TARGET = 16, 7, 2
SETTINGS = ["--micro-batch 8", "--micro-batch 2"]


def labelled(data):
    rows = random.Random(0).sample(list(csv.DictReader((data / "banking77/train.csv").open())), BATCH * STEPS)
    return [tiny.row(str(n), f"{each['text']}\n", each["category"]) for n, each in enumerate(rows)]


def pairs(data):
    given = map(json.loads, (data / "polite-pairs/train.jsonl").read_text().splitlines()[: BATCH * STEPS])
    texts = ({name: each[name][0]["content"] + "\n" * (name == "prompt") for name in each} for each in given)
    return [{"schema_version": "truetune-preference-v1", "id": str(n)} | each for n, each in enumerate(texts)]


def feedback(data):
    return [
        {"schema_version": "truetune-feedback-v1", "id": each["id"], "prompt": each["prompt"]}
        | {"answer": each["chosen" if n % 2 else "rejected"], "good": bool(n % 2)}
        for n, each in enumerate(pairs(data))
    ]


WORKS = {"classify": labelled, "reward_model": pairs, "kto": feedback}


def write_job(folder, work):
    rows = WORKS[work](Path(os.environ["TRUETUNE_TEST_DATA"]))
    train = {"batch_size": BATCH, "learning_rate": 1e-4, "samples": 0, "shuffle": False, "precision": "fp32"}
    sections = {"lora": LORA | {"dropout": 0}, "cluster": {"workers": CORES, "gpus_per_worker": 0}, work: {}}
    val = [each | {"id": f"v{each['id']}", "prompt": f"So: {each['prompt']}"} for each in rows[:2]]
    return tiny.write_job(folder, MODEL, rows, val, train=train, **sections)


def rows_per_second(results):
    """From the end of the first step. A reference model's pass before the steps counts, at its share."""
    spent = [x.ends[-1] - x.ends[0] + x.reference_seconds * (STEPS - 1) / STEPS for x in results]
    return BATCH * (STEPS - 1) / statistics.median(spent)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("works", nargs="*", default=list(WORKS))
    options, missed = parser.parse_args(), []
    table("work", "ours, rows/s", "the peer's", "ratio", "the peer's best")
    for work in options.works:
        runners = {OURS: run_truetune} | {each: trl_runner(each, "head_peer") for each in SETTINGS}
        with tempfile.TemporaryDirectory() as folder:
            results = alternate(runners, write_job(Path(folder), work), options.rounds)
        speeds = {name: rows_per_second(each) for name, each in results.items()}
        ratio = speeds[OURS] / speeds[best := max(SETTINGS, key=speeds.get)]
        row(work, f"{speeds[OURS]:.1f}", f"{speeds[best]:.1f}", f"{ratio:.2f}", best)
        missed += [work] * (ratio < TARGET)
    if missed:
        sys.exit(f"Missed the target of {TARGET}: {', '.join(missed)}.")


if __name__ == "__main__":
    main()

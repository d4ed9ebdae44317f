"""What the epochs and the learning rate do on a few hundred rows: SmolLM2-135M with the default LoRA, on three tasks.

python -m benchmarks.small_data [TASK...]
"""

import csv
import json
import os
import random
import sys
import tempfile
from pathlib import Path

from tests import gsm8k, sessions, tiny
from truetune import Session

MODEL = "HuggingFaceTB/SmolLM2-135M"
SETTINGS = [(1, 2e-4), (3, 1e-3)]


def banking77(trained=300, scored=100):
    lines = Path(os.environ["TRUETUNE_TEST_DATA"], "banking77", "ten-train.jsonl").read_bytes().splitlines()
    rows = [
        tiny.row(str(n), f"{each['text']}\nIntent:", f" {each['category']}")
        for n, each in enumerate(map(json.loads, lines))
    ]
    return rows[:trained], rows[trained : trained + scored], {"metrics": ["exact_match"]}


def e2e(trained=200, scored=40):
    with Path(os.environ["TRUETUNE_TEST_DATA"], "e2e-nlg", "devset.csv").open(newline="") as file:
        described = list({each["mr"]: each["ref"] for each in csv.DictReader(file)}.items())  # one text to a prompt
    random.Random(0).shuffle(described)
    rows = [tiny.row(str(n), f"{facts}\n", text) for n, (facts, text) in enumerate(described)]
    return rows[:trained], rows[trained : trained + scored], {"metrics": ["chrf"]}


def maths():
    rows = gsm8k.rows()
    return rows[:100], rows[100:130], None


TASKS = {"banking77": banking77, "e2e": e2e, "gsm8k": maths}


def main(*tasks):
    for epochs, rate in SETTINGS:
        for task in tasks or TASKS:
            train_rows, val_rows, scoring = TASKS[task]()
            with tempfile.TemporaryDirectory() as scratch:
                sections = {"lora": {}, "eval": scoring, "data": {"pair_tokens": "whole"}, "output": f"{scratch}/run"}
                job = tiny.write_job(Path(scratch), MODEL, train_rows, val_rows, **sections)
                settings = f"train.epochs={epochs}", f"train.learning_rate={rate}", "cluster.gpus_per_worker=0"
                with Session(job, *settings, "train.samples=0", verbose=False, track=False) as session:
                    sessions.train(session)
                validations = session.validations
            names = ["val_loss", *(f"val_{name}" for name in (scoring or {}).get("metrics", ()))]
            curves = {name: [round(each[name], 3) for each in validations] for name in names}
            print(f"{task}, {len(train_rows)} rows, {epochs} epochs at {rate:g}: {curves}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

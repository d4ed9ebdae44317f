"""How many planted wrong targets `truetune audit` finds, through the real commands with their defaults.

python -m benchmarks.suspects FOLDER [labels] [text] [all-labels]

`labels` flips 5% of the labels of ten BANKING77 intents, half of them to the most similar intent. It compares the audit
with cleanlab on the same model's probabilities, and then forgets the suspects. `all-labels` flips those of all 77, and
only audits. `text` gives 5% of E2E NLG's rows the description of another restaurant. A run in FOLDER isn't made again.
"""

import csv
import json
import os
import random
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from scipy.special import softmax
from sklearn.feature_extraction.text import TfidfVectorizer

from benchmarks import small_data
from tests import tiny
from truetune.cli.diagnosis.run_model import RunModel, finished_run
from truetune.data.rows import Row
from truetune.session.display import Display

FLIPPED, LISTED = 0.05, 0.08
DATA = Path(os.environ["TRUETUNE_TEST_DATA"], "banking77")


def truetune(*arguments):
    command = [sys.executable, "-m", "truetune", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def labelled(name, prefix):
    with (DATA / name).open(newline="") as file:
        found = csv.DictReader(file) if name.endswith(".csv") else map(json.loads, file)
        distinct = {each["text"].strip().casefold(): each for each in found}.values()
    return [
        tiny.row(f"{prefix}{n}", f"{x['text'].strip()}\nIntent:", f" {x['category']}") for n, x in enumerate(distinct)
    ]


def flip(rows):
    """Gives some rows another label, in place, and returns their ids."""
    labels, draw = sorted({row["target"] for row in rows}), random.Random(0)
    words = TfidfVectorizer(sublinear_tf=True).fit_transform(
        " ".join(x["prompt"] for x in rows if x["target"] == label) for label in labels
    )
    similar = (words @ words.T).toarray() - np.eye(len(labels))
    chosen = draw.sample(rows, round(FLIPPED * len(rows)))
    for number, row in enumerate(chosen):
        others = [label for label in labels if label != row["target"]]
        row["target"] = labels[similar[labels.index(row["target"])].argmax()] if number % 2 else draw.choice(others)
    return {row["id"] for row in chosen}


def audited(name, rows, wrong):
    """Trains on nine tenths of the rows and audits all. Returns the list, and prints how many `wrong` rows it has."""
    Path(name).mkdir(exist_ok=True)
    job = tiny.write_job(Path(name), small_data.MODEL, [x for n, x in enumerate(rows) if n % 10], rows[::10], lora={})
    job.write_text(json.dumps(json.loads(job.read_text()) | {"train": {}, "output": f"{name}/run"}))
    truetune("train", job)
    listed = [
        row["id"]
        for row in json.loads(truetune("audit", f"{name}/run", "--top", round(LISTED * len(rows)), "--json"))["rows"]
    ]
    print(
        f"{name}: {len(wrong & set(listed))} of the {len(wrong)} wrong rows are in the first {len(listed)}.",
        flush=True,
    )
    return listed


def labels():
    from cleanlab.rank import get_label_quality_scores

    rows = labelled("ten-train.jsonl", "t")
    wrong = flip(rows)
    listed, names = audited("labels", rows, wrong), sorted({row["target"] for row in rows})
    with ExitStack() as copies:
        model = RunModel(finished_run("labels/run"), Display(lambda event: None), copies)
        losses = [loss for loss, _ in model.losses([Row("", row["prompt"], name) for row in rows for name in names])]
    given, probabilities = (
        np.array([names.index(row["target"]) for row in rows]),
        softmax(-np.reshape(losses, (len(rows), -1)), 1),
    )
    for method in ("self_confidence", "normalized_margin"):
        worst = np.argsort(get_label_quality_scores(given, probabilities, method=method))[: len(listed)]
        print(f"  cleanlab's {method}: {len(wrong & {rows[at]['id'] for at in worst})}", flush=True)
    truetune("forget", "labels/run", "--id", *listed, "--output", "labels/forgotten")
    tiny.write_manifest(Path("labels/test.jsonl"), labelled("ten-test.jsonl", "x"))
    print(truetune("eval", "labels/run", "labels/forgotten", "--data", "labels/test.jsonl", "--metric", "exact_match"))


def all_labels():
    rows = labelled("train.csv", "t")
    audited("all-labels", rows, flip(rows))


def text():
    rows, _, _ = small_data.e2e(300, 0)
    chosen = random.Random(0).sample(rows, round(FLIPPED * len(rows)))
    targets = [row["target"] for row in chosen]
    for row, target in zip(chosen, [*targets[1:], targets[0]], strict=True):
        row["target"] = target
    listed = set(audited("text", rows, {row["id"] for row in chosen}))
    others = [len(row["target"]) for row in rows if row["id"] in listed and row not in chosen]
    usual = np.mean([len(row["target"]) for row in rows])
    print(f"  The other listed targets have {np.mean(others):.0f} characters on average, and all {usual:.0f}.")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    os.chdir(sys.argv[1])
    for each in sys.argv[2:] or ("labels", "text"):
        {"labels": labels, "text": text, "all-labels": all_labels}[each]()

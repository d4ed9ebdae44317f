"""Whether a classifier learns faster from few rows if its head starts from the model's own rows for the labels' words.

python -m benchmarks.label_start

It trains on 4 rows of each of BANKING77's 77 intents, with the defaults, and scores every fifth row of the test file.
"""

import csv
import os
import tempfile
from pathlib import Path

import truetune
from benchmarks.tables import row, table
from benchmarks.timed_runs import MODEL
from tests import tiny
from truetune.model.weights import score_head

ROWS_OF_A_LABEL = 4


def banking(name):
    with Path(os.environ["TRUETUNE_TEST_DATA"], "banking77", f"{name}.csv").open(newline="") as file:
        return [
            tiny.row(f"{name}{n}", x["text"].strip() + "\n", x["category"]) for n, x in enumerate(csv.DictReader(file))
        ]


def main():
    by_label = {}
    for each in banking("train"):
        by_label.setdefault(each["target"], []).append(each)
    rows = [each for some in by_label.values() for each in some[:ROWS_OF_A_LABEL]]
    table("the head starts from", "accuracy at the start", "after each epoch")
    for start, label_rows in {"the labels' words": score_head._label_rows, "zeros": lambda *_: None}.items():
        score_head._label_rows = label_rows
        with tempfile.TemporaryDirectory() as folder:
            sections = {"classify": {}, "lora": {}, "train": {"epochs": 3, "samples": 0}, "output": f"{folder}/run"}
            sections["eval"] = {"metrics": ["exact_match"], "rows": 1}
            job = tiny.write_job(Path(folder), MODEL, rows, banking("test")[::5], **sections)
            with truetune.Session(job, track=False, verbose=False) as session:
                for step in session.steps():
                    session.forward_backward(step)
                    session.optim_step()
                first, *later = (f"{point['val_accuracy']:.3f}" for point in session.validations)
        row(start, first, ", ".join(later))


if __name__ == "__main__":
    main()

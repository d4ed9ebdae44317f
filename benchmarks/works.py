"""What the speed benchmark trains on, and the settings of TRL that could be its best there."""

import csv
import os
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests import gsm8k, tiny

LORA = {"r": 16, "alpha": 32, "dropout": 0}


@dataclass(frozen=True)
class Work:
    title: str
    rows: Callable
    batch: int
    steps: int
    target: float
    trl_settings: list  # arguments of trl_peer.py
    lora: dict | None
    precision: str = "fp32"


def few_shot_rows():
    """GSM8K's first four problems, worked, open every prompt. The answer is the number alone."""
    rows = gsm8k.rows()
    opening = "".join(f"{row['prompt']}{row['target']}\n\n" for row in rows[:4])
    return [row | {"prompt": opening + row["prompt"], "target": row["target"].split("\n")[-1]} for row in rows[4:]]


def short_rows():
    """The E2E NLG data (Novikova, Dušek and Rieser, 2017), shuffled: in the file, neighbours share their prompt."""
    with Path(os.environ["TRUETUNE_TEST_DATA"], "e2e-nlg", "devset.csv").open(encoding="utf-8", newline="") as file:
        pairs = sorted({(row["mr"] + "\n", row["ref"]) for row in csv.DictReader(file)})
    random.Random(0).shuffle(pairs)
    return [tiny.row(f"e2e-{n}", *pair) for n, pair in enumerate(pairs)]


ONE, FOUR = "--micro-batch=1", "--micro-batch=4"
COMPILED, UNPADDED = f"{ONE} --compile", f"{FOUR} --padding-free"
# Compiled, the unpadded setting is over ten times slower.
WORKS = {
    "gsm8k": Work("GSM8K", gsm8k.rows, 8, 5, 2, [COMPILED, ONE], LORA),
    "short": Work("Short rows", short_rows, 8, 9, 2, [UNPADDED, FOUR], LORA),
    "full": Work("Every weight", gsm8k.rows, 8, 4, 1.7, [COMPILED, ONE], None),
    "few-shot": Work("Shared prompt", few_shot_rows, 16, 2, 9, [COMPILED], LORA),
    "bf16": Work("GSM8K in bf16", gsm8k.rows, 8, 5, 2, [COMPILED, ONE], LORA, "bf16-cpu"),
}

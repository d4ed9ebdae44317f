"""GSM8K's problems (Cobbe et al., 2021) as manifest rows, from the folder that TRUETUNE_TEST_DATA names."""

import json
import os
from pathlib import Path

from tests import tiny


def rows():
    lines = Path(os.environ["TRUETUNE_TEST_DATA"], "gsm8k", "train.jsonl").read_bytes().splitlines()
    problems = map(json.loads, lines)
    return [tiny.row(f"gsm8k-{n}", p["question"] + "\n", p["answer"]) for n, p in enumerate(problems, 1)]

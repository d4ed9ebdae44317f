"""GRPO with LoRA on two workers beside TRL's GRPOTrainer with transformers' generation, on GSM8K's questions.

python -m benchmarks.grpo_speed [--rounds 3]
"""

import argparse
import inspect
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.speed import OURS, print_row, spread, trl_runner
from benchmarks.timed_runs import CORES, MODEL, alternate, run_truetune
from benchmarks.works import LORA
from tests import tiny

PROMPTS, GROUP, NEW_TOKENS, STEPS, TARGET = 4, 8, 64, 3, 2
SETTINGS = ["--micro-batch 2"]  # 8 is a little slower, in twice the memory


def digits(answer, **_):
    """The share of digits, and a little for length: no group is flat, which would spare us its backward pass."""
    return sum(map(str.isdigit, answer)) / (len(answer) or 1) + len(answer) / 1000


def write_job(folder):
    lines = Path(os.environ["TRUETUNE_TEST_DATA"], "gsm8k", "train.jsonl").read_bytes().splitlines()
    rows = [
        {"schema_version": "truetune-prompt-v1", "id": str(n), "prompt": f"{json.loads(line)['question']}\nAnswer:"}
        for n, line in enumerate(lines[: PROMPTS * STEPS + 1])
    ]
    (folder / "reward.py").write_text(inspect.getsource(digits))
    grpo = {"rewards": [f"{folder}/reward.py:digits"], "group_size": GROUP, "max_new_tokens": NEW_TOKENS}
    train = {"batch_size": PROMPTS, "learning_rate": 1e-5, "samples": 0, "shuffle": False, "precision": "fp32"}
    sections = {"lora": LORA | {"dropout": 0}, "cluster": {"workers": CORES, "gpus_per_worker": 0}}
    return tiny.write_job(folder, MODEL, rows[:-1], rows[-1:], grpo=grpo, train=train, **sections)


def steps_per_minute(result):
    return 60 * (len(result.ends) - 1) / (result.ends[-1] - result.ends[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    runners = {OURS: run_truetune} | {each: trl_runner(each, "grpo_peer") for each in SETTINGS}
    with tempfile.TemporaryDirectory() as folder:
        results = alternate(runners, job := write_job(Path(folder)), 1)
        best = max(SETTINGS, key=lambda each: steps_per_minute(results[each][0]))
        later = alternate({each: runners[each] for each in (OURS, best)}, job, rounds - 1)
    sides = [results[each] + later[each] for each in (OURS, best)]
    speeds = [list(map(steps_per_minute, runs)) for runs in sides]
    ratio = statistics.median(speeds[0]) / statistics.median(speeds[1])
    lengths = [statistics.mean(runs[0].answer_lengths[1:]) for runs in sides]
    heads = "ours, steps/min", "TRL's", "ratio", "answer tokens, ours", "TRL's", "MiB, ours", "TRL's", "TRL's best"
    print_row(*heads)
    print_row(*["---"] * len(heads))
    peaks = [max(result.peak_mb for result in runs) for runs in sides]
    print_row(*(spread(each, 2) for each in speeds), f"{ratio:.2f}", *(f"{each:.1f}" for each in lengths), *peaks, best)
    if not 0.9 < lengths[0] / lengths[1] < 1.1:
        sys.exit("Not comparable: the answers' lengths differ by over a tenth.")
    if ratio < TARGET:
        sys.exit(f"Missed the target of {TARGET}.")


if __name__ == "__main__":
    main()

"""`check`'s estimate of a worker's peak memory, beside the peak of a real run.

python -m benchmarks.memory_estimate [TEXT ...]

With any TEXT, only the cases whose names hold one.
"""

import re
import sys
import tempfile
from pathlib import Path

from benchmarks.timed_runs import run, run_truetune
from tests import gsm8k, tiny

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
LORA, TEACHER = "lora.r=16", f"distill.teacher.name={LARGE}"
# The name, the model, the problems in a row, and the overrides.
CASES = [
    ("135M, LoRA", SMALL, 1, [LORA]),
    ("135M, every weight", SMALL, 1, []),
    ("135M, LoRA, taught by 360M", SMALL, 1, [LORA, TEACHER]),
    ("135M, every weight, taught by 360M", SMALL, 1, [TEACHER]),
    ("135M, LoRA, from a teacher cache", SMALL, 1, [LORA, TEACHER, "distill.top_k=64"]),
    ("135M, LoRA, long rows", SMALL, 6, [LORA]),
    ("135M, LoRA, long rows, activation checkpointing", SMALL, 6, [LORA, "train.activation_checkpointing=true"]),
    ("360M, LoRA", LARGE, 1, [LORA]),
    ("360M, every weight, one worker", LARGE, 1, ["cluster.workers=1"]),
    ("360M, LoRA, taught by 360M", LARGE, 1, [LORA, TEACHER]),
    ("360M, every weight, sharded over 2", LARGE, 1, ["cluster.shard=true"]),
]


def rows_of(problems):
    """Two steps' worth, each of this many problems."""
    rows, count = gsm8k.rows(), 16 if problems == 1 else 4
    texts = ["\n".join(row["prompt"] + row["target"] for row in rows[n::count][:problems]) for n in range(count)]
    return rows[:count] if problems == 1 else [tiny.row(str(n), "Q: ", text) for n, text in enumerate(texts)]


def main():
    print("| job | estimate, MiB | measured, MiB | error |\n| --- | --- | --- | --- |")
    errors = []
    for name, model, problems, overrides in CASES:
        if sys.argv[1:] and not any(text in name for text in sys.argv[1:]):
            continue
        with tempfile.TemporaryDirectory() as folder:
            rows = rows_of(problems)
            settings = {"train": {"batch_size": len(rows) // 2, "packs_per_step": 2}, "data": {"max_seq_len": 2048}}
            job = tiny.write_job(Path(folder), model, rows, gsm8k.rows()[-2:], cluster={"workers": 2}, **settings)
            said = run(["-m", "truetune", "check", job, *overrides], cwd=folder).decode()
            estimate = float(re.search(r"per worker: ([\d.]+) GiB", said)[1]) * 1024
            measured = run_truetune(job, Path(folder), overrides).peak_mb
        errors.append(estimate / measured - 1)
        print(f"| {name} | {estimate:.0f} | {measured} | {errors[-1]:+.0%} |", flush=True)
    if max(map(abs, errors)) > 0.25:
        sys.exit("Missed the target: an estimate within 25%.")


if __name__ == "__main__":
    main()

"""`check` and `train` on 30,000 and 300,000 rows, beside the tokenizer alone.

python -m benchmarks.data_scale [--rounds 3]
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.timed_runs import MODEL
from benchmarks.whole_process import measure
from tests import gsm8k, tiny

SIZES = (30_000, 300_000)


def tokenizer_seconds(rows):
    """At its best: its fastest batch call on every core, on texts that are already in memory."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL).backend_tokenizer
    texts = [row[name] for row in rows for name in ("prompt", "target")]
    started = time.perf_counter()
    for start in range(0, len(texts), 4096):
        [each.ids for each in tokenizer.encode_batch_fast(texts[start : start + 4096], add_special_tokens=False)]
    return time.perf_counter() - started


def figures(folder, size, rounds):
    problems = gsm8k.rows()
    rows = [
        (row := problems[n % len(problems)]) | {"id": str(n), "prompt": f"{n}. {row['prompt']}"} for n in range(size)
    ]
    # The model is tiny, so that the data's share of the time and the memory shows.
    model = tiny.save_model(folder / "model", vocab_size=49152)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(model)
    settings = {"train": {"max_steps": 2}, "mlflow": {"tracking_uri": f"sqlite:///{folder}/mlflow.db"}}
    job = tiny.write_job(folder, model, rows, output=str(folder / "run"), **settings)
    alone, checks = [], []
    for number in range(rounds):
        alone.append(tokenizer_seconds(rows))
        checks.append(measure("truetune", "check", job, f"data.cache={folder}/{number}"))
    again = measure("truetune", "check", job, f"data.cache={folder}/0")
    first, second = (
        measure("truetune", "train", job, f"data.cache={folder}/own", f"output={folder}/run{n}") for n in "12"
    )
    return {
        "the tokenizer alone, s": statistics.median(alone),
        "`check`, s": statistics.median(each.seconds for each in checks),
        "`check` again, s": again.seconds,
        "`check`, peak MiB": max(each.peak_mib for each in checks),
        "`train`, two steps, s": first.seconds,
        "`train` again, s": second.seconds,
        "`train`, the command's peak MiB": first.peak_mib,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, results = parser.parse_args().rounds, []
    for size in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            results.append(figures(Path(folder), size, rounds))
    small, large = results
    print(f"| | {SIZES[0]:,} rows | {SIZES[1]:,} rows |\n| --- | --- | --- |")
    for name in small:
        print(f"| {name} | {small[name]:.1f} | {large[name]:.1f} |".replace(".0 ", " "))
    more = {name: large[name] - small[name] for name in small}
    growth, rate = large["`check`, s"] / small["`check`, s"], more["the tokenizer alone, s"] / more["`check`, s"]
    whole = large["the tokenizer alone, s"] / large["`check`, s"]
    print(
        f"\n`check` takes {growth:.1f} times as long, at {rate:.0%} of the tokenizer's rate; {whole:.0%} with start-up."
    )
    if growth > 11 or rate < 0.8 or any(more[name] >= 200 for name in more if "MiB" in name):
        sys.exit("Missed a target: at most 11 times as long, 80% of the tokenizer's rate, and under 200 MiB more.")


if __name__ == "__main__":
    main()

"""DPO with LoRA on two workers beside TRL's DPOTrainer at its best, with the reference's pass counted on both sides.

python -m benchmarks.dpo_speed [--rounds 3] [polite] [long-prompts]
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.speed import OURS, print_row, spread, trl_runner
from benchmarks.timed_runs import BATCH, CORES, MODEL, alternate, run_truetune
from benchmarks.works import COMPILED, LORA, ONE
from tests import tiny


def polite_rows():
    """As strings, so that both sides have the same tokens: TRL would also supervise a template's last line break."""
    rows = map(
        json.loads, Path(os.environ["TRUETUNE_TEST_DATA"], "polite-pairs", "train.jsonl").read_bytes().splitlines()
    )
    return [
        {"schema_version": "truetune-preference-v1", "id": str(n), "prompt": row["prompt"][0]["content"] + "\nAnswer:"}
        | {side: " " + row[side][0]["content"] for side in ("chosen", "rejected")}
        for n, row in enumerate(rows)
    ]


def long_prompt_rows():
    """Each prompt opens with four other rows, worked, that no other prompt has: about eight times an answer."""
    rows = polite_rows()
    openings = ["".join(f"{x['prompt']}{x['chosen']}\n\n" for x in rows[n : n + 4]) for n in range(200, len(rows), 4)]
    return [row | {"prompt": opening + row["prompt"]} for row, opening in zip(rows, openings, strict=False)]


# The rows, the steps, the target, and the settings of TRL that could be its best. Larger micro-batches are slower.
WORKS = {
    "polite": (polite_rows, 12, 2, [ONE, f"{ONE} --precompute", COMPILED]),
    "long-prompts": (long_prompt_rows, 5, 4, [ONE, COMPILED]),
}


def pairs_per_sec(result):
    """The first step, which warms up, is taken to be as long as the others."""
    steps = len(result.ends)
    return BATCH / ((result.ends[-1] - result.ends[0]) / (steps - 1) + result.reference_seconds / steps)


def compare(name, folder, rounds):
    load, steps, target, settings = WORKS[name]
    train = {"batch_size": BATCH, "packs_per_step": 2, "learning_rate": 5e-5, "samples": 0, "shuffle": False}
    sections = {"train": train | {"lr_scheduler": "constant", "warmup_steps": 0, "precision": "fp32"}}
    sections["train"]["checkpoint_budget_gib"] = 0
    sections |= {"data": {"pair_tokens": "whole"}}
    sections |= {"lora": LORA, "preference": {}, "cluster": {"workers": CORES, "gpus_per_worker": 0}}
    job = tiny.write_job(folder, MODEL, load()[: steps * BATCH], load()[-2:], **sections)
    runners = {OURS: run_truetune} | {each: trl_runner(each, "dpo_peer") for each in settings}
    results = alternate(runners, job, 1)
    best = max(settings, key=lambda each: pairs_per_sec(results[each][0]))
    later = alternate({each: runners[each] for each in (OURS, best)}, job, rounds - 1)
    ours, theirs = (results[each] + later[each] for each in (OURS, best))
    if max(abs(one - other) for one, other in zip(ours[0].losses, theirs[0].losses, strict=True)) > 0.05:
        sys.exit(f"Not comparable: TRL had the losses {theirs[0].losses} for {ours[0].losses}.")
    speeds = [list(map(pairs_per_sec, runs)) for runs in (ours, theirs)]
    ratio = statistics.median(speeds[0]) / statistics.median(speeds[1])
    peaks = [max(result.peak_mb for result in runs) for runs in (ours, theirs)]
    share = ours[0].reference_seconds * speeds[0][0] / (steps * BATCH)
    print_row(name, *(spread(each, 2) for each in speeds), f"{ratio:.2f}", target, f"{share:.0%}", *peaks, best)
    return ratio >= target and peaks[0] <= peaks[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=WORKS)
    parser.add_argument("--rounds", type=int, default=3)
    options, missed = parser.parse_args(), []
    heads = "work", "ours, pairs/s", "TRL's", "ratio", "target", "our reference", "MiB, ours", "TRL's", "TRL's best"
    print_row(*heads)
    print_row(*["---"] * len(heads))
    for name in options.works:
        with tempfile.TemporaryDirectory() as folder:
            missed += [name] * (not compare(name, Path(folder), options.rounds))
    if missed:
        sys.exit(f"Missed the target: {', '.join(missed)}.")


if __name__ == "__main__":
    main()

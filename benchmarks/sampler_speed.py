"""The sampler beside transformers' `generate` on two cores, and `truetune eval`'s memory.

python -m benchmarks.sampler_speed [--rounds 3] [gsm8k] [few-shot] [memory]

Each side answers 64 prompts with 128 tokens, and no answer stops early. `generate` tries each of its settings in
the first round, and only the fastest after that.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.speed import print_row, spread
from benchmarks.timed_runs import CORES, MODEL
from benchmarks.works import few_shot_rows
from tests import gsm8k, tiny
from truetune.data.rows import Row
from truetune.evaluation.evaluator import encode, in_groups
from truetune.evaluation.scoring.scorers import Scorers
from truetune.model.device import choose_device
from truetune.model.forward.parity import choose_forward
from truetune.model.sampling.sampler import ModelSampler
from truetune.model.weights.loading import load_model
from truetune.preflight.candidates import find_candidates
from truetune.threads import in_order

PROMPTS, NEW_TOKENS = 64, 128
# The rows, the target, and `generate`'s settings: its processes and their batch size.
WORKS = {
    "gsm8k": (gsm8k.rows, 1.5, [(1, 64), (2, 32), (2, 16)]),
    "few-shot": (few_shot_rows, 3, [(2, 32), (2, 16)]),
}


def ours(rows):
    """Answers as `truetune eval` does: a group on each core."""
    torch.set_num_threads(1)
    [candidate] = find_candidates([MODEL], Scorers.of([], None, ("", "")), None, False, ExitStack())
    task, device = replace(candidate.task, stops=(), max_new_tokens=NEW_TOKENS), choose_device(False, "fp32")[0]
    forward, _ = choose_forward(model := load_model(candidate.files, device, frozen=True), device, 1024)
    questions = [encode(Row(row["id"], row["prompt"], row["target"]), task)[1] for row in rows]
    started = time.perf_counter()
    sampler = ModelSampler(model, forward, workers_to_fill=1)
    groups = list(in_order(lambda some: task.answer(sampler, some), in_groups(questions, len(rows), False), CORES))
    return time.perf_counter() - started, [group[index] for group in groups for index in sorted(group)]


def generate(rows, threads, batch_size):
    """Batches hold prompts of like lengths, which saves padding."""
    torch.set_num_threads(threads)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left", pad_token="<|endoftext|>")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.generation_config.eos_token_id, answers = None, {}
    rows, started = sorted(rows, key=lambda row: len(row["prompt"])), time.perf_counter()
    for start in range(0, len(rows), batch_size):
        some = rows[start : start + batch_size]
        inputs = tokenizer([row["prompt"] for row in some], padding=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0)
        answers.update(zip([row["id"] for row in some], tokens[:, -NEW_TOKENS:].tolist(), strict=True))
    return time.perf_counter() - started, answers


def apart(function, *arguments):
    """Returns the function's result for each set of arguments, each from a new process, side by side."""
    with ProcessPoolExecutor(len(arguments), multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(function, *zip(*arguments, strict=True)))


def theirs(rows, processes, batch_size):
    shares = apart(generate, *((rows[n::processes], CORES // processes, batch_size) for n in range(processes)))
    answers = {name: tokens for _, some in shares for name, tokens in some.items()}
    return max(seconds for seconds, _ in shares), [answers[row["id"]] for row in rows]


def compare(name, rounds):
    load, target, settings = WORKS[name]
    rows = load()[:PROMPTS]
    tried = {each: theirs(rows, *each) for each in settings}
    best = min(settings, key=lambda each: tried[each][0])
    results = [apart(ours, [rows]), [tried[best]]]
    for _ in range(rounds - 1):
        results[1].append(theirs(rows, *best))
        results[0] += apart(ours, [rows])
    speeds = [[PROMPTS * NEW_TOKENS / seconds for seconds, _ in side] for side in results]
    ratio = statistics.median(speeds[0]) / statistics.median(speeds[1])
    alike = sum(one == other for one, other in zip(results[0][0][1], results[1][0][1], strict=True))
    print_row(name, *map(spread, speeds), f"{ratio:.2f}", target, f"{best[0]} x {best[1]}", f"{alike} of {PROMPTS}")
    return ratio >= target


def memory():
    """Prints the peak of `truetune eval` on 200 and on 2,000 rows, which are the same 200 ten times."""
    rows, peaks = [row | {"prompt": row["prompt"][-60:], "target": " 1"} for row in gsm8k.rows()[:200]], []
    with tempfile.TemporaryDirectory() as folder:
        for times in (1, 10):
            copies = [row | {"id": f"{row['id']}-{n}"} for n in range(times) for row in rows]
            tiny.write_manifest(path := Path(folder, "rows.jsonl"), copies)
            flags = ["--data", path, "--metric", "number", "--max-new-tokens", "4"]
            process = subprocess.Popen([sys.executable, "-m", "truetune", "eval", MODEL, *flags], stdout=sys.stderr)
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0
            peaks.append(usage.ru_maxrss // 1024)
    print(f"Peak memory: {peaks[0]} MiB for 200 rows, {peaks[1]} MiB for 2,000.")
    return peaks[1] < 1.05 * peaks[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=[*WORKS, "memory"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    heads = "work", "ours, tokens/s", "generate's", "ratio", "target", "its processes x batch", "equal answers"
    print_row(*heads)
    print_row(*["---"] * len(heads))
    missed = [name for name in options.works if not (memory() if name == "memory" else compare(name, options.rounds))]
    if missed:
        sys.exit(f"Missed the target: {', '.join(missed)}.")


if __name__ == "__main__":
    main()

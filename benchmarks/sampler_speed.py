"""The sampler beside transformers' `generate` on two cores, and `truetune eval`'s memory.

python -m benchmarks.sampler_speed [--rounds 3] [--no-peer] [--generate 2x32] [gsm8k] [bf16] [few-shot] [memory]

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

from benchmarks.speed import add_common_options, print_row, spread
from benchmarks.timed_runs import CORES, MODEL
from benchmarks.works import few_shot_rows
from tests import gsm8k, tiny
from truetune.data.rows import Row
from truetune.evaluation.evaluator import encode, in_groups
from truetune.evaluation.scoring.scorers import Scorers
from truetune.kernels.table import has_bf16
from truetune.model.device import DTYPES, choose_device
from truetune.model.forward.parity import choose_forward
from truetune.model.sampling.sampler import ModelSampler
from truetune.model.weights.loading import load_model
from truetune.preflight.candidates import find_candidates
from truetune.threads import in_order

PROMPTS, NEW_TOKENS = 64, 128
# The rows, both sides' precision, the target, and `generate`'s settings: its processes and their batch size.
WORKS = {
    "gsm8k": (gsm8k.rows, "fp32", 2.5, [(1, 64), (2, 32), (2, 16)]),
    "bf16": (gsm8k.rows, "bf16", 2.5, [(1, 64), (2, 32), (2, 16)]),
    "few-shot": (few_shot_rows, "fp32", 3, [(2, 32), (2, 16)]),
}


def ours(rows, precision):
    """Answers as `truetune eval` does: a group on each core."""
    torch.set_num_threads(1)
    [candidate] = find_candidates([MODEL], Scorers.of([], None, ("", "")), None, False, ExitStack())
    task = replace(candidate.task, stops=(), max_new_tokens=NEW_TOKENS)
    device, _ = choose_device(False, precision)
    forward, _ = choose_forward(model := load_model(candidate.files, device, frozen=True), device, 1024)
    sampler = ModelSampler(model, forward, workers_to_fill=1)
    questions = [encode(Row(row["id"], row["prompt"], row["target"]), task)[1] for row in rows]
    started = time.perf_counter()
    groups = list(in_order(lambda some: task.answer(sampler, some), in_groups(questions, len(rows), False), CORES))
    return time.perf_counter() - started, [group[index].tokens for group in groups for index in sorted(group)]


def generate(rows, precision, threads, batch_size):
    """Batches hold prompts of like lengths, which saves padding."""
    torch.set_num_threads(threads)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left", pad_token="<|endoftext|>")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=DTYPES[precision])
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


def theirs(rows, precision, processes, batch_size):
    threads = CORES // processes
    shares = apart(generate, *((rows[n::processes], precision, threads, batch_size) for n in range(processes)))
    answers = {name: tokens for _, some in shares for name, tokens in some.items()}
    return max(seconds for seconds, _ in shares), [answers[row["id"]] for row in rows]


def tokens_per_sec(runs):
    return [PROMPTS * NEW_TOKENS / seconds for seconds, _ in runs]


def compare(name, options):
    """Prints a work's row, and returns False if it misses its target."""
    load, precision, target, settings = WORKS[name]
    if precision == "bf16" and not has_bf16():
        print("bf16 is left out: this processor has none.", file=sys.stderr)
        return True
    rows = load()[:PROMPTS]
    our_runs = apart(ours, [rows, precision])
    tried = {}
    if not options.no_peer:
        tried = {each: [theirs(rows, precision, *each)] for each in options.generate or settings}
    fastest_first = sorted(tried, key=lambda each: tried[each][0][0])
    for _ in range(options.rounds - 1):
        our_runs += apart(ours, [rows, precision])
        if tried:
            tried[fastest_first[0]].append(theirs(rows, precision, *fastest_first[0]))
    if not tried:
        print_row(name, spread(tokens_per_sec(our_runs)), "", "", "", "", "")
        return True
    their_runs = tried[fastest_first[0]]
    speeds = [tokens_per_sec(our_runs), tokens_per_sec(their_runs)]
    ratios = [one / other for one, other in zip(*speeds, strict=True)]
    alike = sum(one == other for one, other in zip(our_runs[0][1], their_runs[0][1], strict=True))
    shown = ", ".join(f"{processes} x {batch}" for processes, batch in fastest_first)
    print_row(name, *map(spread, speeds), spread(ratios, 2), target, shown, f"{alike} of {PROMPTS}")
    return statistics.median(ratios) >= target


def processes_and_batch(text):
    processes, batch = text.split("x")
    return int(processes), int(batch)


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
    add_common_options(parser)
    parser.add_argument("--generate", action="append", type=processes_and_batch, help="settings to try, such as 2x32")
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    heads = (
        "work",
        "ours, tokens/s",
        "generate's",
        "ratio",
        "target",
        "its processes x batch, best first",
        "equal answers",
    )
    print_row(*heads)
    print_row(*["---"] * len(heads))
    missed = [name for name in options.works if not (memory() if name == "memory" else compare(name, options))]
    if missed:
        sys.exit(f"Missed the target: {', '.join(missed)}.")


if __name__ == "__main__":
    main()

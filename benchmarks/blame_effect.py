"""Whether leaving out `blame`'s top rows lowers a wrong answer's log-probability more than leaving out BM25's.

python -m benchmarks.blame_effect FOLDER [--answers 20] [--rows 320] [--top 10]

It trains one epoch on ten BANKING77 intents with 5% of their labels flipped, and then twice again for each wrong
answer to a test row, as `truetune forget` would. It also times the gradients against an epoch, both on one core.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from rank_bm25 import BM25Okapi

from benchmarks import small_data
from benchmarks.suspects import flip, labelled
from tests import sessions, tiny
from truetune.cli.diagnosis.blaming import influence_on
from truetune.cli.diagnosis.run_model import RunModel, finished_run
from truetune.data.rows import Row
from truetune.diagnosis.influence import GradientIndex
from truetune.evaluation.evaluator import encode
from truetune.evaluation.intervals import change, describe
from truetune.preflight.forgetting import write_without
from truetune.runs.folder import RunFolder
from truetune.runs.results.summary import read_summary
from truetune.session.display import Display
from truetune.storage.location import locate


def logprob_without(name, ids, example):
    """Trains the run without the rows, and returns the example's log-probability."""
    torch.set_num_threads(1)
    output = RunFolder(locate(name).absolute())
    write_without(finished_run("run"), ids, output)
    with sessions.OPEN:
        session = sessions.begin(output.job, "train.checkpoint_budget_gib=0", from_run="run")
        for step in session.planned_steps("train", session.state.step + 1):
            session.trainer.step(step)
        session.trainer.model.set_training(dropout=False)
        logprob = float(session.trainer.forward([example]).logprobs().sum())
    shutil.rmtree(name)
    print(name, f"{logprob:.2f}", flush=True)
    return logprob


def words(text):
    return text.removesuffix("Intent:").lower().replace("?", " ").replace(".", " ").replace(",", " ").split()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for name, default in {"--answers": 20, "--rows": 320, "--top": 10}.items():
        parser.add_argument(name, type=int, default=default)
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    os.chdir(options.folder)
    rows = labelled("ten-train.jsonl", "t")[: options.rows]
    flip(rows)
    tests = [Row(each["id"], each["prompt"], each["target"]) for each in labelled("ten-test.jsonl", "x")]
    sessions.finish(
        tiny.write_job(Path(), small_data.MODEL, rows, labelled("ten-test.jsonl", "x")[:2], lora={}, output="run")
    )
    folder = finished_run("run")
    with ExitStack() as copies:
        model, index = RunModel(folder, Display(lambda event: None), copies), GradientIndex.of(folder)
        answered = zip(tests, model.answers(tests), strict=True)
        wrong = [Row(row.id, row.prompt, each["answer"]) for row, each in answered if each["answer"] != row.target]
        wrong = wrong[:: max(1, len(wrong) // options.answers)][: options.answers]
        projector, started = index.model.load(on_gpu=False), time.perf_counter()
        if list(index.fill(index.missing(), lambda work: map(projector, work))):
            seconds, epoch = (
                (time.perf_counter() - started) / len(index.steps),
                read_summary(folder)["total_training_time_s"],
            )
            print(f"A checkpoint's gradients take {seconds:.1f} s, which is {seconds / epoch:.2f} epochs.", flush=True)
        bm25, work = BM25Okapi([words(row["prompt"]) for row in rows]), []
        for row in wrong:
            scores = influence_on(row, index, projector, model)
            example = encode(row, model.candidate.task)[0][-1]
            nearest = np.argsort(-bm25.get_scores(words(row.prompt)))[: options.top]
            work.append(
                (f"blame-{row.id}", set(sorted(scores, key=lambda name: -scores[name])[: options.top]), example)
            )
            work.append((f"bm25-{row.id}", {rows[at]["id"] for at in nearest}, example))
        trained = np.array([-loss for loss, _ in model.losses(wrong)])
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        by_blame, by_bm25 = np.reshape(list(pool.map(logprob_without, *zip(*work, strict=True))), (-1, 2)).T - trained
    print(json.dumps({"blame": by_blame.round(2).tolist(), "BM25": by_bm25.round(2).tolist()}))
    print(
        f"The log-probability of {len(wrong)} wrong answers changes by {by_blame.mean():+.2f} without blame's rows, and"
    )
    print(f"by {by_bm25.mean():+.2f} without BM25's. Blame lowers it more for {(by_blame < by_bm25).sum()} of them.")
    print(describe(change(by_bm25.tolist(), by_blame.tolist()), "lower"))


if __name__ == "__main__":
    main()

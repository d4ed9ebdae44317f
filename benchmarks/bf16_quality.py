"""The task metric after training in fp32 and in bf16, on BANKING77 and E2E NLG, with the interval of the difference.

python -m benchmarks.bf16_quality [--times 1] [--model FOLDER] [banking77] [e2e]

The two precisions run side by side, a core each, from the same seed. Each trains the default LoRA for one epoch, and
then answers the same unseen rows. A processor without bf16 emulates it, with the same rounding of the matmuls' inputs.
The command fails if bf16 is worse by more than noise.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

from benchmarks import small_data
from benchmarks.tables import row, table
from benchmarks.timed_runs import MODEL
from tests import sessions, tiny
from truetune.evaluation.intervals import change, describe, gain_of
from truetune.kernels.table import has_bf16, processor

PRECISIONS = ("fp32", "bf16")
SIZES = {"banking77": (400, 200), "e2e": (120, 64)}  # how many rows are trained on, and how many are scored


def scores(task, options, precision):
    """Trains on a task. Returns the name of its metric, and each scored row's value and answer."""
    os.environ["TRUETUNE_CPU_BF16"] = "1"
    torch.set_num_threads(1)
    trained, scored = (round(size * options.times) for size in SIZES[task])
    train_rows, val_rows, scoring = small_data.TASKS[task](trained, scored)
    [metric] = scoring["metrics"]
    with tempfile.TemporaryDirectory() as scratch, sessions.OPEN:
        job = tiny.write_job(
            Path(scratch),
            options.model,
            train_rows,
            val_rows,
            lora={},
            train={"precision": precision, "batch_size": 8, "packs_per_step": 1, "learning_rate": 1e-3},
            eval=scoring | {"rows": scored},
            data={"pair_tokens": "whole"},
            cluster={"gpus_per_worker": 0},
        )
        session = sessions.fresh(job)
        assert session.environment["precision"] == precision, session.environment
        # The Session's own loop would also have the untrained model answer every row.
        for step in session.planned_steps("train"):
            session.trainer.step(step)
        tasks = session.config.tasks
        rows = tasks.task.run(session.trainer.sampler, tasks.questions)
    return metric, [each["scores"][metric] for each in rows], [each["answer"] for each in rows]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(SIZES), help=", ".join(SIZES))
    parser.add_argument("--times", type=float, default=1, help="so many times the rows, for a narrower interval")
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    print(f"On {processor()}, which {'has' if has_bf16() else 'emulates'} bf16.")
    table("data", "metric", "rows scored", *PRECISIONS, "equal answers", "bf16 minus fp32")
    worse = []
    with ProcessPoolExecutor(len(PRECISIONS), multiprocessing.get_context("spawn")) as pool:
        # A process that is done with one task goes on to the next.
        results = {task: pool.map(partial(scores, task, options), PRECISIONS) for task in options.tasks}
        for task, ((metric, in_fp32, answers), (_, in_bf16, other_answers)) in results.items():
            difference = change(in_fp32, in_bf16)
            means = [f"{statistics.mean(values):.4f}" for values in (in_fp32, in_bf16)]
            alike = sum(one == other for one, other in zip(answers, other_answers, strict=True))
            row(task, metric, len(answers), *means, alike, describe(difference, "higher"))
            if gain_of(difference, "higher") < 0:
                worse.append(task)
    if worse:
        sys.exit(f"bf16 is worse than fp32 on {', '.join(worse)}.")


if __name__ == "__main__":
    main()

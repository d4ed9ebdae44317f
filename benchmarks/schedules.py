"""`wsd` beside `cosine` on three small data sets: the validation loss and the task metric, with intervals.

python -m benchmarks.schedules [TASK...]

The two schedules run side by side, a core each, from one seed, with the default LoRA, epochs and rate.
"""

import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from benchmarks import small_data
from benchmarks.tables import row, table
from tests import sessions, tiny
from truetune.evaluation.intervals import change, describe

SCHEDULES = ("cosine", "wsd")


def measured(task, schedule):
    """Trains on a task. Returns each validation row's mean loss, and its score by any task metric."""
    torch.set_num_threads(1)
    train_rows, val_rows, scoring = small_data.TASKS[task]()
    with tempfile.TemporaryDirectory() as scratch, sessions.OPEN:
        job = tiny.write_job(Path(scratch), small_data.MODEL, train_rows, val_rows, lora={}, eval=scoring)
        job.write_text(json.dumps(json.loads(job.read_text()) | {"train": {"lr_scheduler": schedule}}))
        session = sessions.fresh(job, "cluster.gpus_per_worker=0")
        for step in session.planned_steps("train"):  # the Session's own loop would also validate after each epoch
            session.trainer.step(step)
        losses, tasks = {}, session.config.tasks
        session.trainer.evaluate(session.planned_steps("val"), 0, losses)
        figures = {"loss": [total / count for _, (total, count) in sorted(losses.items())]}
        for metric in scoring["metrics"] if scoring else ():
            figures[metric] = [
                each["scores"][metric] for each in tasks.task.run(session.trainer.sampler, tasks.questions)
            ]
    return figures


def main(*tasks):
    table("data", "figure", *SCHEDULES, "wsd minus cosine")
    with ProcessPoolExecutor(len(SCHEDULES), multiprocessing.get_context("spawn")) as pool:
        results = {task: pool.map(partial(measured, task), SCHEDULES) for task in tasks or small_data.TASKS}
        for task, (cosine, wsd) in results.items():
            for name in cosine:
                difference = describe(change(cosine[name], wsd[name]), "lower" if name == "loss" else "higher")
                row(task, name, f"{fmean(cosine[name]):.4f}", f"{fmean(wsd[name]):.4f}", difference)


if __name__ == "__main__":
    main(*sys.argv[1:])

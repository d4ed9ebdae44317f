"""What `--from` costs: a third epoch after two, through the command; and the search among a million rows.

python -m benchmarks.reuse_speed [epoch] [search]
"""

import json
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks import small_data
from benchmarks.whole_process import measure
from tests import sessions, tiny
from truetune.preflight.reuse import find_reuse
from truetune.preflight.run_keys import RunKeys
from truetune.runs.checkpoints.store import Checkpoints
from truetune.runs.folder import RunFolder
from truetune.runs.logged_steps import logged_steps
from truetune.runs.record import read_record
from truetune.storage.location import locate
from truetune.train.step_keys import NO_STEPS, next_steps_key

ROWS = 10**6


def third_epoch(folder):
    """Returns the time from the workers' start to their last step, in epochs of the run that it goes on from."""
    train_rows, val_rows, _ = small_data.banking77(400, 16)
    settings = {
        "lora": {},
        "train": {"lr_scheduler": "wsd"},
        "mlflow": {"tracking_uri": f"sqlite:///{folder}/mlflow.db"},
    }
    job = tiny.write_job(folder, small_data.MODEL, train_rows, val_rows, **settings)
    two = measure("truetune", "train", job, "train.epochs=2", f"output={folder}/two")
    three = measure("truetune", "train", job, "train.epochs=3", f"output={folder}/three", "--from", folder / "two")
    summaries = [json.loads((folder / name / "summary.json").read_text()) for name in ("two", "three")]
    epoch, reused = summaries[0]["total_training_time_s"] / 2, summaries[1]["reused_steps"]
    events = list(map(json.loads, (folder / "three/logs/attempt-001/worker-0.jsonl").read_text().splitlines()))
    steps = [each for each in events if each["event_type"] == "training_step"]
    training = sum(each["data"]["time_ms"] for each in steps) / 1000
    hops = sum(
        each["data"]["seconds"]
        for each in events
        if each["event_type"] == "checkpoint" and each["data"]["step"] <= reused
    )
    print(
        f"An epoch is {summaries[0]['total_steps'] // 2} steps and {epoch:.1f} s. The third took {len(steps)} steps and"
    )
    print(f"{training:.1f} s, and copying checkpoints {hops:.1f} s: {(training + hops) / epoch:.2f} epochs.")
    print(f"The whole commands took {two.seconds:.0f} s and {three.seconds:.0f} s.")


def search(folder):
    """Times `find_reuse`. Two epochs of a million rows would take hours, so their log and last key are written out."""
    rows = [tiny.row(str(number), f"{number} cats") for number in range(ROWS)]
    job = tiny.write_job(folder, tiny.save_model(folder / "model"), rows, lora={}, output=str(folder / "two"))
    two = "train.lr_scheduler=wsd", "train.epochs=2", f"data.cache={folder}/tokens"
    with sessions.begin(job, *two) as session:
        sessions.train(session, 1)
        plan, schedule = session.planned.data.training, session.trainer.schedule
    source, key = RunFolder(locate(folder / "two")), NO_STEPS
    log = source.attempt_logs(1) / "worker-0.jsonl"
    event = json.loads(logged_steps(source)[1].lines)
    with log.open("w") as file:
        for batch in plan.batches(1, schedule.decay_start):
            key = next_steps_key(key, batch.content, rate := schedule.rate(batch.number))
            print(
                json.dumps(event | {"data": event["data"] | {"step": batch.number, "key": key, "lr": rate}}), file=file
            )
    checkpoints = Checkpoints(source, read_record(source).run_id)
    state = json.loads((checkpoints.path(1) / "state.json").read_text())
    first = state["progress"]["history"][0]
    state["progress"] |= {"steps_key": key, "history": [first, first | {"step": plan.steps_in(1)}]}
    with checkpoints.new(schedule.decay_start) as draft:
        (draft / "state.json").write_text(json.dumps(state))

    planned = sessions.plan(job, *two, "train.epochs=3", f"output={folder}/three")
    planned = replace(planned, inputs=planned.inputs.reusing([source]))
    started = time.perf_counter()
    reuse = find_reuse(planned, RunKeys.of(planned))
    print(f"Found {reuse.steps:,} steps to reuse among {ROWS:,} rows in {time.perf_counter() - started:.1f} s.")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("epoch", "search"):
        with tempfile.TemporaryDirectory() as scratch, sessions.OPEN:
            {"epoch": third_epoch, "search": search}[name](Path(scratch))

"""Breaks into runs at random moments, resumes them at random sizes, and compares each with an unbroken run.

python -m tools.chaos [--trials 20] [--seed 0] [KIND...]
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, chdir
from pathlib import Path

from tests import agents, finished, pictures, tiny
from tests.commands import TRUETUNE, truetune
from tests.processes import Training, kill, ray_actors
from tests.vllm_server import vllm_server

FAULTS = {
    "kill -9 of the tree": lambda training, family: kill(family),
    "kill -9 of the command": lambda training, family: training.process.kill(),
    "kill -9 of a worker": lambda training, family: kill(ray_actors("RayTrainWorker", training.process.pid)[:1]),
    "kill -9 of the controller": lambda training, family: kill(ray_actors("TrainController", training.process.pid)),
    "SIGTERM to the group": lambda training, family: os.killpg(training.process.pid, signal.SIGTERM),
    "Ctrl-C": lambda training, family: os.killpg(training.process.pid, signal.SIGINT),
}
MOMENTS = ["starting", "training", "saving", "evaluating", "merging", "publishing"]
STEPS_PER_EPOCH = 5
KINDS = ["lora", "full", "distill", "preference", "on-policy", "grpo", "classify", "reward_model", "kto", "images"]
KINDS += ["tools", "impure", "vllm"]
ROWS = {"preference": tiny.preference_rows, "reward_model": tiny.preference_rows, "kto": tiny.feedback_rows}
ROWS |= {"classify": tiny.labelled_rows}
UNREPEATABLE = ("impure", "vllm")  # no two such runs are alike, so each is compared with its own replay


def wait_for_moment(training, moment, draw):
    """Returns the command's processes, the workers first, or None if it ended before the moment came."""
    folder, logged = training.folder, len(training.events("training_step"))

    def until(condition):
        while not condition() and training.process.poll() is None:
            time.sleep(0.001)
        return training.process.poll() is None

    def new_steps():
        return [data["step"] for data in training.events("training_step")[logged:]]

    if moment == "starting":
        end = time.monotonic() + draw.uniform(5, 35)
        return training.family()[::-1] if until(lambda: time.monotonic() > end) else None
    step = draw.randint(1, 35)
    if not until(new_steps):
        return None
    family = training.family()[::-1]  # listing them takes longer than a save does
    arrivals = {
        "training": [lambda: new_steps()[-1] >= step],
        "saving": [lambda: new_steps()[-1] >= step, (folder / ".checkpoint.partial").exists],
        "evaluating": [lambda: new_steps()[-1] >= step and new_steps()[-1] % STEPS_PER_EPOCH == 0],
        "merging": [(folder / ".model.partial").exists],
        "publishing": [(folder / "summary.json").exists, lambda: time.sleep(draw.uniform(0, 0.3)) or True],
    }
    return family if all(map(until, arrivals[moment])) else None


def trial(unbroken, folder, draw):
    """Returns what was done to the run, once it has finished."""
    story, faults = [], draw.choice([1, 1, 1, 2])
    while True:
        workers = draw.randint(1, 3)
        story.append(f"{workers} workers")
        with Training(unbroken.job, folder, f"cluster.workers={workers}") as training:
            moment = draw.choice(MOMENTS)
            # Workers and the controller are gone by the time of merging and publishing.
            names = [name for name in FAULTS if moment in MOMENTS[:4] or not name.endswith(("worker", "controller"))]
            fault = draw.choices(names, [3 if "tree" in name else 1 for name in names])[0]
            broken = faults > 0 and (family := wait_for_moment(training, moment, draw))
            if broken:
                FAULTS[fault](training, family)
                story.append(f"{fault} while {moment}")
                faults -= 1
            status = training.process.wait(600)
            if "Traceback" in training.stderr or (status and not broken):
                sys.exit(f"{', '.join(story)}: exit status {status}\n{training.stderr}")
        if status == 0:
            return story


def write_agents_job(kind, folder, store, servers):
    model, train = agents.save_model(folder / "base"), {"batch_size": 2, "max_steps": 40, "eval_every": 5}
    result = agents.IMPURE if kind == "impure" else "2 * x"
    path = agents.write_job(folder, model, result, train | {"checkpoint_every": 2}, finished.LORA)
    more = {"output": str(folder / "run"), "mlflow": {"tracking_uri": store}}
    more |= {"sampler": {"url": servers.enter_context(vllm_server(model)).url}} if kind == "vllm" else {}
    path.write_text(json.dumps(json.loads(path.read_text()) | more))
    return path


def replays(folder):
    return subprocess.run([*TRUETUNE, "verify", str(folder), "--replay"], capture_output=True).returncode == 0


def write_job(kind, folder, store, servers):
    """Returns a job of 40 steps with that objective."""
    if kind in ("tools", *UNREPEATABLE):
        return write_agents_job(kind, folder, store, servers)
    model = tiny.save_model(folder / "base", "llama", attention_dropout=0.2 * (kind == "full"))
    path = finished.write_job(folder, model, store, None if kind in ("full", "on-policy") else finished.LORA)
    job, teacher = json.loads(path.read_text()), {"name": str(tiny.save_model(folder / "teacher", "gemma2"))}
    if kind == "images":
        job["model"] = {"name": str(pictures.save_model(folder / "seeing", "llava"))}
        with chdir(folder):
            made = {"train": pictures.rows(29), "val": pictures.rows(11, "v", 100)}
        del job["data"]["max_seq_len"]
        job["data"] = {split: tiny.write_manifest(folder / f"{split}.jsonl", rows) for split, rows in made.items()}
    if kind in ROWS:
        for split, rows in {"train": ROWS[kind](29), "val": ROWS[kind](11, "v")}.items():
            job["data"][split] = tiny.write_manifest(folder / f"{split}.jsonl", rows)
    sections = {
        "distill": {"distill": {"teacher": teacher, "top_k": 8}},
        **{name: {name: {}} for name in ("preference", "kto", "classify")},
        "reward_model": {"reward_model": {}, "eval": None},  # it writes no answers
        "on-policy": {"distill": {"teacher": teacher, "on_policy": True, "max_new_tokens": 8}},
        "grpo": {"grpo": {"rewards": [tiny.write_reward(folder)], "group_size": 4, "max_new_tokens": 8}},
    }
    path.write_text(json.dumps(job | sections.get(kind, {})))
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("kinds", nargs="*", default=KINDS)
    options = parser.parse_args()
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ.pop("RAY_ADDRESS", None)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # in the background, commands would inherit "ignore"
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch, ExitStack() as servers:
        os.environ["RAY_TMPDIR"] = scratch  # a killed Ray can't clear up
        runs = {}
        for kind in options.kinds:
            (folder := Path(scratch, kind)).mkdir()
            job = write_job(kind, folder, f"sqlite:///{scratch}/mlflow.db", servers)
            runs[kind] = finished.Run(job, folder / "run", None if kind in UNREPEATABLE else truetune("train", job))
        same = 0
        for number in range(1, options.trials + 1):
            kind, folder = list(runs)[number % len(runs)], Path(scratch, f"trial-{number}")
            story = trial(runs[kind], folder, random.Random(f"{options.seed}/{number}"))
            broken = finished.Run(runs[kind].job, folder)
            agrees = replays(folder) if kind in UNREPEATABLE else broken.results() == runs[kind].results()
            same += agrees
            print(f"{number}. {kind}: {', '.join(story)}: {'same' if agrees else 'DIFFERENT'}", flush=True)
    print(f"{same} of {options.trials} trials gave the unbroken run's weights, summary and curves, or replayed.")
    sys.exit(same != options.trials)


if __name__ == "__main__":
    main()

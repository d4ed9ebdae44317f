"""Whether distillation pays: five ways to teach a 135M model ten intents from 50 labelled rows and 700 prompts.

python -m benchmarks.distill_study FOLDER [ARM...]

It runs the commands that a user would, in FOLDER, and goes on from wherever it was stopped.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.commands import TRUETUNE

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
# The file is shuffled. The teacher has seen none of the student's rows.
ROWS = {"teachers": slice(600), "labelled": slice(600, 650), "prompts": slice(650, 1350), "val": slice(1350, None)}
PROMPT, TARGET = ["--prompt", r"{text}\nIntent:"], ["--target", " {category}"]
TAUGHT = ["distill.teacher.name=runs/teacher/model", "train.max_steps=88"]
ARMS = {
    "teacher": ("teachers", []),
    "fine-tuned": ("labelled", ["train.max_steps=88"]),
    "distilled": ("labelled", [*TAUGHT, "distill.top_k=64"]),
    "teacher-written": ("written", ["model.adapter=runs/fine-tuned"]),
    "on-policy": ("prompts", ["model.adapter=runs/fine-tuned", *TAUGHT, "distill.on_policy=true"]),
}


def truetune(*arguments):
    subprocess.run([*TRUETUNE, *map(str, arguments)], check=True)


def manifest(name):
    """Makes a manifest, and returns its file."""
    source = Path(os.environ["TRUETUNE_TEST_DATA"], "banking77", f"ten-{'test' if name == 'test' else 'train'}.jsonl")
    if name == "written":
        truetune("data", "generate", "runs/teacher", "--data", manifest("prompts"), "--output", "written.jsonl")
    else:
        Path(f"{name}-source.jsonl").write_bytes(b"".join(source.open("rb").readlines()[ROWS.get(name, slice(None))]))
        columns = PROMPT + TARGET * (name != "prompts") + ["--split", "test"] * (name == "test")
        truetune("data", "import", f"{name}-source.jsonl", *columns, "--output", f"{name}.jsonl")
    return f"{name}.jsonl"


def train(arm):
    rows, overrides = ARMS[arm]
    model = {"name": TEACHER if arm == "teacher" else STUDENT, "dtype": "fp32"}
    job = {"name": arm, "model": model, "lora": {"dropout": 0}}
    job["data"] = {"train": {"path": manifest(rows)}, "val": {"path": manifest("val")}, "pair_tokens": "whole"}
    job["train"] = {"learning_rate": 1e-3 if rows in ("teachers", "labelled") else 5e-4, "samples": 0}
    Path(f"{arm}.yaml").write_text(json.dumps(job, indent=2))
    truetune("pin", f"{arm}.yaml")
    truetune("train", f"{arm}.yaml", *overrides, *["distill.max_new_tokens=16"] * (arm == "on-policy"))


def main(folder, *arms):
    Path(folder).mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    for arm in (each for each in arms or ARMS if not Path("runs", each, "summary.json").exists()):
        train(arm)
    if not arms:
        models = [f"runs/{arm}" for arm in ("fine-tuned", "distilled", "teacher-written", "on-policy", "teacher")]
        truetune("eval", *models, STUDENT, "--data", manifest("test"), "--metric=exact_match", "--output=answers.jsonl")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Keeps runs of the installed release under releases/NAME: each job as it was stopped midway, and as it finished.

python -m tools.make_fixture NAME [JOB...]
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import torch

from tests import chat_shapes, tiny
from tests.commands import TRUETUNE, truetune, wait_for
from truetune.launch.cluster.private_ray import private_ray

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 4, "vocab_size": 340}
LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"]}
TRAIN = {"batch_size": 4, "epochs": 10, "checkpoint_every": 1, "samples": 1}
FAST = {"learning_rate": 0.01}
# Each leaves out keys whose defaults a later release may change.
JOBS = {
    "pairs": {"rows": "pairs", "train": {"weight_decay": 0.1, "patience": 20}},
    "chat": {"rows": "chat", "lora": LORA, "train": FAST, "model": {"chat_template": "chatml"}},
    "dpo": {"rows": "preference", "lora": LORA, "preference": {}},
    "grpo": {"rows": "prompts", "lora": LORA, "train": FAST}
    | {"grpo": {"rewards": ["./reward.py:varied"], "group_size": 2, "max_new_tokens": 4}},
    "qlora": {"rows": "pairs", "lora": LORA, "train": FAST, "model": {"quantize": "nf4"}},
    "sweep": {"rows": "pairs", "lora": LORA},
}
SWEEP = ["--try", "train.learning_rate=1e-3,3e-3"]


def command_of(name):
    return ["sweep", "sweep.yaml", *SWEEP] if name == "sweep" else ["train", f"{name}.yaml"]


def write_inputs(names):
    """The base is in bf16 and its tokenizer adds a BOS, so that rounding and data.pair_tokens both matter."""
    tiny.save_model(Path("base"), dtype=torch.bfloat16, **SMALL)
    tokenizer = chat_shapes.tokenizer(None)
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained("base")
    tiny.write_reward(Path())
    system = {"role": "system", "content": "the river"}

    def chats(count, prefix):
        turns = (
            (each["id"], chat_shapes.user(each["prompt"]), chat_shapes.assistant(each["target"]))
            for each in tiny.rows(count, prefix)
        )
        return [chat_shapes.row(name, system, *messages) for name, *messages in turns]

    makers = {"pairs": tiny.rows, "chat": chats, "preference": tiny.preference_rows, "prompts": tiny.prompt_rows}
    for name in names:
        job = dict(JOBS[name])
        rows = job.pop("rows")
        job["data"] = {
            split: tiny.write_manifest(Path(f"{rows}-{split}.jsonl"), makers[rows](count, split[0]))
            for split, count in (("train", 12), ("val", 4))
        }
        job["model"], job["train"] = {"name": "base"} | job.get("model", {}), TRAIN | job.get("train", {})
        Path(f"{name}.yaml").write_text(json.dumps({"name": name, "cluster": {"workers": 1}} | job, indent=2))


def stop_midway(name, cluster):
    with subprocess.Popen([*TRUETUNE, *command_of(name)], env=os.environ | cluster) as process:
        wait_for(lambda: any(Path("runs", name).rglob("checkpoints/step-000003")), "step 3")
        process.terminate()
    assert process.returncode == 1


def keep(source, target, scratch):
    """Copies runs as if their project had been moved, each with only its last checkpoint."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(".*", "worker-*.log", "mlflow.db*", "mlartifacts"))
    for folder in list(target.rglob("checkpoints")):
        for older in sorted(folder.glob("step-*"))[:-1]:
            shutil.rmtree(older)
    for path in (*target.rglob("run.json"), *target.rglob("logs/*/*")):
        path.write_text(path.read_text().replace(str(scratch), "/tmp/kept"))


def main(release, *names):
    kept, names = Path(__file__).parents[1] / "tests/compatibility/releases" / release, names or list(JOBS)
    scratch = Path(tempfile.gettempdir(), "kept")  # outputs name it, and their hashes are on record
    scratch.mkdir()
    with chdir(scratch), private_ray(cpus=3, gpus=0) as started:
        write_inputs(names)
        shutil.copytree(".", kept)
        cluster = started()
        for name in names:
            stop_midway(name, cluster)
        keep("runs", kept / "stopped", scratch)
        for name in names:
            truetune(*command_of(name), env=cluster)
        keep("runs", kept / "finished", scratch)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Tiny jobs against the curves that release 0.2.0 gave, which catches a drift that every other test would follow.

Only a corrected wrong result may change them. `python -m tests.compatibility.test_curves` records them again.
"""

import json
import tempfile
from pathlib import Path

import pytest
import torch
import torch.multiprocessing

from tests import tiny, workers

RECORDED = Path(__file__).with_name("curves.json")
TRAIN = {"batch_size": 7, "packs_per_step": 3, "epochs": 2, "learning_rate": 0.003, "weight_decay": 0.1}
TRAIN |= {"weight_decay_on": "all"}
LORA = ["lora.r=4", "lora.dropout=0.2"]
CASES = {
    "lora with dropout": {"overrides": LORA, "shard": False},
    "every weight": {"shard": False},
    "distillation": {"overrides": [*LORA, "distill.teacher.name={teacher}"], "shard": False},
    "cached distillation": {"overrides": ["distill.teacher.name={teacher}", "distill.top_k=8"], "shard": False},
    "sharded": {"shard": True},
}


def train_all(folder):
    """Each case's curves, on two workers."""
    student = tiny.save_model(folder / "student")
    teacher = tiny.save_model(folder / "teacher", "gemma2", hidden_size=48)
    job = tiny.write_job(
        folder,
        student,
        tiny.alike_rows(22),
        tiny.rows(7, "v"),
        train=TRAIN,
        data={"pair_tokens": "apart"},
        output=f"{folder}/run",
    )
    cases = [
        (
            str(n),
            job,
            2,
            options | {"overrides": [each.format(teacher=teacher) for each in options.get("overrides", [])]},
        )
        for n, options in enumerate(CASES.values())
    ]
    torch.multiprocessing.spawn(workers.work, (folder, cases), nprocs=2)
    curves = {}
    for n, name in enumerate(CASES):
        reports = torch.load(folder / str(n) / "outcome")["reports"]
        metrics = ("loss", "grad_norm", "val_loss")
        curves[name] = {metric: [round(each[metric], 6) for each in reports if metric in each] for metric in metrics}
    return curves


@pytest.fixture(scope="module")
def curves(tmp_path_factory):
    return train_all(tmp_path_factory.mktemp("curves"))


@pytest.mark.parametrize("case", CASES)
def test_a_job_gives_its_recorded_curves(curves, case):
    for metric, recorded in json.loads(RECORDED.read_text())[case].items():
        assert curves[case][metric] == pytest.approx(recorded, rel=1e-3 if metric == "grad_norm" else 5e-5), metric


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        lines = [f"  {json.dumps(name)}: {json.dumps(each)}" for name, each in train_all(Path(scratch)).items()]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")

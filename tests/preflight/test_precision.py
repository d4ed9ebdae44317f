"""What follows train.precision on a processor with bf16, and what stays in fp32."""

import json
import re
from pathlib import Path

import pytest
import torch

from tests import sessions, tiny
from truetune import LanguageModelTrainer
from truetune.runs.record import read_record


@pytest.fixture(autouse=True)
def _processor_with_bf16(monkeypatch):
    monkeypatch.setenv("TRUETUNE_CPU_BF16", "1")


@pytest.fixture
def job(tmp_path, llama):
    train = {"batch_size": 4, "epochs": 1}
    return tiny.write_job(tmp_path, llama, tiny.rows(8), lora={}, train=train, cluster={"gpus_per_worker": 0})


def test_a_run_that_recorded_bf16_cpu_resumes_as_bf16(job):
    with sessions.begin(job, "train.precision=bf16") as session:
        sessions.train(session, 1)
        session.save()
    path = Path(session.folder.record)
    record = json.loads(path.read_text())
    record["job"]["train"]["precision"] = record["identity"]["train.precision"] = "bf16-cpu"
    path.write_text(json.dumps(record))
    resumed = sessions.begin(job, "train.precision=bf16")
    assert (resumed.state.step, resumed.environment["precision"]) == (1, "bf16")


@pytest.mark.parametrize(("first", "then"), ["01", "10"])
def test_fp32_and_bf16_have_a_teacher_cache_each_and_a_run_keeps_its_own(job, gemma, monkeypatch, first, then):
    distill = f"distill.teacher.name={gemma}", "distill.top_k=4"
    monkeypatch.setenv("TRUETUNE_CPU_BF16", first)
    began = sessions.begin(job, *distill).planned.data.caches["train"].folder
    monkeypatch.setenv("TRUETUNE_CPU_BF16", then)
    assert sessions.plan(job, *distill).data.caches["train"].folder == began
    other = sessions.fresh(job, *distill)
    assert other.planned.data.caches["train"].folder.name != began.name
    assert not read_record(other.folder).changes


@pytest.mark.usefixtures("group_of_one")
def test_sharding_changes_no_byte(job):
    whole, sharded = (sessions.fresh(job, f"cluster.shard={shard}") for shard in ("false", "true"))
    assert sharded.trainer.model.placement.is_sharded and sharded.environment["precision"] == "bf16"
    assert [step["loss"] for step in sessions.train(whole)] == [step["loss"] for step in sessions.train(sharded)]
    assert torch.equal(sessions.weights(whole), sessions.weights(sharded).full_tensor())


def test_the_python_trainers_stay_in_fp32():
    assert LanguageModelTrainer(torch.nn.Linear(2, 2), device="cpu")._device.matmul_precision == "fp32"
    with pytest.warns(UserWarning, match="^precision is bf16, which needs CUDA. Training in fp32"):
        LanguageModelTrainer(torch.nn.Linear(2, 2), device="cpu", precision="bf16")


@pytest.mark.parametrize(
    ("asked", "has_bf16", "expected"),
    [
        ("auto", "1", "bf16"),
        ("auto", "0", "fp32"),
        ("bf16", "0", "fp32, since this processor lacks bf16"),
        ("fp16", "1", "fp32, since fp16 needs CUDA"),
    ],
)
def test_check_foresees_the_precision(cli, job, monkeypatch, asked, has_bf16, expected):
    monkeypatch.setenv("TRUETUNE_CPU_BF16", has_bf16)
    assert re.search(r"  precision +(.*)", cli("check", job, f"train.precision={asked}").stdout)[1] == expected
    assert sessions.fresh(job, f"train.precision={asked}").environment["precision"] == expected[:4]

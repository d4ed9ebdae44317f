"""The packed weights in the estimate of a CPU's memory."""

import pytest
import torch

from tests import sessions, tiny
from truetune.kernels import packed_weight
from truetune.preflight import memory


def packed(job, *overrides):
    return sessions.plan(job, *overrides).memory().parts.get("packed weights", 0)


@pytest.fixture
def job(tmp_path, llama):
    return tiny.write_job(tmp_path, llama, tiny.rows(8), lora={}, cluster={"gpus_per_worker": 0, "workers": 2})


@pytest.mark.parametrize("bf16", ["0", "1"])
def test_the_estimate_is_what_a_worker_keeps(job, gemma, monkeypatch, bf16):
    monkeypatch.setenv("TRUETUNE_CPU_BF16", bf16)
    if bf16 == "1" and torch.cpu.get_capabilities().get("amx_bf16"):
        pytest.skip("this processor multiplies with torch's matmul")
    teacher = f"distill.teacher.name={gemma}"
    session = sessions.fresh(job, teacher)
    panels = {}
    times = packed_weight.PackedWeight.times

    def note(weight, *arguments, **options):
        panels[id(weight)] = weight._panels
        return times(weight, *arguments, **options)

    monkeypatch.setattr(packed_weight.PackedWeight, "times", note)
    sessions.train(session, 1)
    # The first layer's inputs need no gradient, so three of its matrices are packed only one way round.
    assert packed(job, teacher) == pytest.approx(sum(each.nbytes for each in panels.values()), rel=0.1)


def test_what_packs_less(job, monkeypatch):
    monkeypatch.setenv("TRUETUNE_CPU_BF16", "1")
    assert packed(job, "cluster.shard=true") == packed(job, "cluster.gpus_per_worker=1") == 0
    assert packed(job, "lora=null", "train.samples=0") == 0
    assert 0 < packed(job, "model.quantize=nf4") < packed(job)  # the head stays dense
    monkeypatch.setattr(memory, "processor", lambda: "Intel Xeon")
    assert packed(job, "train.precision=fp32") == 0

"""Training on a CPU with bf16 into the large matmuls. A processor without the instructions emulates them."""

import pytest
import torch

from tests import sessions, tiny
from truetune.kernels.table import BF16_MATMULS, LAYER_KERNELS, has_bf16
from truetune.model.device import choose_device

METHODS = [pytest.param({"r": 4, "dropout": 0.1}, id="lora"), pytest.param(None, id="every weight")]


@pytest.fixture(autouse=True)
def _processor_with_bf16(monkeypatch):
    monkeypatch.setenv("TRUETUNE_CPU_BF16", "1")


def write_job(folder, model, lora, precision="bf16"):
    train = {"batch_size": 4, "learning_rate": 1e-3, "precision": precision}
    return tiny.write_job(folder, model, tiny.alike_rows(16), lora=lora, train=train, output=str(folder / "run"))


@pytest.mark.parametrize("matmul", BF16_MATMULS)
@pytest.mark.parametrize("lora", METHODS)
def test_bf16_trains_close_to_fp32_with_every_c_kernel(tmp_path, llama, lora, matmul):
    job = write_job(tmp_path, llama, lora)
    half = sessions.fresh(job, device=choose_device(False, "bf16", {"matmul": matmul})[0])
    full = sessions.fresh(job, "train.precision=fp32")
    recorded = [half.environment[name] for name in ("precision", "matmul", "path", "fallbacks")]
    assert recorded == ["bf16", matmul, "fast", ""] and full.environment["precision"] == "fp32"
    assert all(map(half.trainer.device.kernels.has_own, [*LAYER_KERNELS, "cross_entropy"]))
    start = sessions.weights(full)
    losses = [[step["loss"] for step in sessions.train(session)] for session in (half, full)]
    assert losses[0] == pytest.approx(losses[1], rel=0.005) and losses[0] != losses[1]
    changes = [sessions.weights(session) - start for session in (half, full)]
    assert changes[0].dtype == torch.float32 and torch.cosine_similarity(*changes, dim=0) > 0.98


@pytest.mark.parametrize(("at_first", "later"), ["11", "10", "01"])
@pytest.mark.parametrize("lora", METHODS)
def test_a_run_resumes_to_the_same_bytes_on_either_kind_of_processor(
    tmp_path, llama, monkeypatch, lora, at_first, later
):
    job = write_job(tmp_path, llama, lora, precision="auto")
    monkeypatch.setenv("TRUETUNE_CPU_BF16", at_first)
    sessions.train(whole := sessions.fresh(job))
    with sessions.begin(job) as stopped:
        sessions.train(stopped, 2)
    monkeypatch.setenv("TRUETUNE_CPU_BF16", later)
    resumed = sessions.begin(job)
    assert len(sessions.train(resumed)) == 2
    assert resumed.environment["precision"] == ("bf16" if at_first == "1" else "fp32")
    assert sessions.weights(resumed).equal(sessions.weights(whole))


def test_the_plain_path_computes_in_fp32_and_records_that(tmp_path, model_of):
    job = write_job(tmp_path, model_of("bloom"), lora=None)
    asked, full = sessions.fresh(job), sessions.fresh(job, "train.precision=fp32")
    assert (asked.environment["path"], asked.environment["precision"]) == ("plain", "fp32")
    for session in (asked, full):
        sessions.train(session, 2)
    assert sessions.weights(asked).equal(sessions.weights(full))


def test_the_teacher_of_a_student_on_the_plain_path_keeps_the_fast_path(tmp_path, llama, model_of):
    session = sessions.fresh(write_job(tmp_path, model_of("bloom"), lora=None), f"distill.teacher.name={llama}")
    recorded = [session.environment[name] for name in ("precision", "path", "teacher_path", "teacher_fallbacks")]
    assert recorded == ["fp32", "plain", "fast", ""]


@pytest.mark.parametrize(("instructions", "matmul"), [("avx512_bf16", "native-bf16"), ("amx_bf16", "torch-bf16")])
def test_the_precision_and_the_matmul_follow_the_processors_instructions(monkeypatch, instructions, matmul):
    monkeypatch.delenv("TRUETUNE_CPU_BF16")
    capabilities = {**torch.cpu.get_capabilities(), "avx512_bf16": False, "amx_bf16": False}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    device, [warning] = choose_device(False, "bf16")
    assert not has_bf16() and device.matmul_precision == "fp32" and "Training in fp32" in warning
    assert choose_device(False, "auto") == (device, [])
    capabilities[instructions] = True
    for precision in ("auto", "bf16"):
        device, warnings = choose_device(False, precision)
        assert (device.matmul_precision, device.kernels.matmul, warnings) == ("bf16", matmul, [])
    assert choose_device(False, "fp32")[0].matmul_precision == "fp32"

"""A machine whose driver is too old for torch, and the precision that each GPU gets."""

import pytest
import torch

from tests import sessions, tiny
from tests.cuda.simulator import simulated_gpu
from truetune.errors import InputError
from truetune.job.schema import Cluster
from truetune.launch.cluster import connect
from truetune.model.device import choose_device, configure_torch, inference_device

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver"


@pytest.fixture
def _old_driver(monkeypatch):
    """What torch does there: it counts the GPUs, finds CUDA unavailable, and raises on any use."""

    def start(*_):
        raise RuntimeError(TOO_OLD)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "_lazy_init", start)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(connect, "GPU_DRIVERS", ["/"])


@pytest.mark.usefixtures("_old_driver")
def test_an_old_driver_is_named_with_the_wheel_for_it(cli, tmp_path, llama):
    job = tiny.write_job(tmp_path, llama, tiny.rows(4))
    for command in (["check", job], ["train", job], ["generate", llama, "the"], ["eval", llama, "--data=train.jsonl"]):
        message = cli(*command).stderr
        assert "goes up to CUDA 12.4" in message and "built for CUDA 13.0" in message and "+cu126" in message
    with pytest.raises(InputError, match="goes up to CUDA 12"):
        choose_device(True, "auto")


@pytest.mark.usefixtures("_old_driver")
def test_an_old_driver_doesnt_matter_to_a_job_for_cpus_or_to_a_check_for_other_gpus(cli, tmp_path, llama):
    job = tiny.write_job(tmp_path, llama, tiny.rows(4))
    assert [cli("check", job, f"cluster.gpus_per_worker={gpus}").returncode for gpus in (0, 1)] == [0, 0]
    assert connect._count_gpus(Cluster(gpus_per_worker=0)) == 0
    assert sessions.train(sessions.begin(job, "cluster.gpus_per_worker=0"), 1)[0]["loss"] > 0


@pytest.mark.parametrize(
    ("gpu", "began_in", "trains_in", "answers_in"),
    [("H100", None, "bf16", "bf16"), ("T4", None, "fp16", "fp32"), ("T4", "fp32", "fp32", "fp32")],
)
def test_each_gpus_precision(gpu, began_in, trains_in, answers_in):
    recorded = {"type": "cuda", "precision": began_in, "compiler": "none"}
    with simulated_gpu(gpu):
        device, _ = choose_device(True, "auto", recorded)
        assert (device.precision, inference_device(True, recorded)[0].precision) == (trains_in, answers_in)
        torch.set_float32_matmul_precision("high")
        configure_torch(device, torch.get_num_threads(), exact=False)
        assert torch.get_float32_matmul_precision() == "highest"

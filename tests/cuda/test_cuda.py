"""The engine on CUDA, with models built from a config. It needs neither Ray, MLflow nor a network."""

import functools
import os
from pathlib import Path

import pytest
import torch
import torch.multiprocessing

from tests import bare, plain, tiny, workers
from truetune.distributed.placement import Placement
from truetune.kernels.reference import slice_size
from truetune.kernels.table import CUDA
from truetune.model.device import choose_device, configure_torch
from truetune.runs.failure import lasting_cause
from truetune.runs.folder import RunFolder
from truetune.storage.location import locate
from truetune.train.state import Snapshot, load_state

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # before any test has started cuBLAS

ROWS, VAL = tiny.alike_rows(22), tiny.rows(7, "v")
TRAIN = {"batch_size": 7, "epochs": 2, "learning_rate": 0.001}
WIDE = {"hidden_size": 128, "head_dim": 64}  # the narrowest heads that the packed flash kernel takes
TOLERANCES = {"fp32": 5e-3, "fp16": 1e-2, "bf16": 5e-2}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return functools.cache(lambda family: tiny.save_model(tmp_path_factory.mktemp(family), family, 0.05, **WIDE))


@pytest.fixture
def on_gpu():
    """An engine, with torch's switches set as a worker sets them."""

    def on_gpu(job, *overrides, precision="auto"):
        device, _ = choose_device(True, precision)
        configure_torch(device, torch.get_num_threads(), exact="train.exact=false" not in overrides)
        return bare.engine(job, *overrides, device=device)

    yield on_gpu
    torch.use_deterministic_algorithms(False)
    torch.set_float32_matmul_precision("highest")


def job_of(folder, model, lora=None):
    return tiny.write_job(folder, model, ROWS, VAL, lora=lora, train=TRAIN | {"shuffle": False, "packs_per_step": 4})


def plain_losses(model):
    return [step["loss"] for step in plain.train(plain.load(model), plain.encode(model, ROWS), **TRAIN)]


@pytest.mark.parametrize("exact", ["true", "false"])
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])  # flash; with a window; with a soft cap
def test_the_fast_path_follows_the_plain_loop(tmp_path, wide, on_gpu, monkeypatch, family, precision, exact):
    monkeypatch.setattr("truetune.train.trainer.FIRST_LOSS_SCALE", 256.0)  # so that no step is skipped
    engine = on_gpu(job_of(tmp_path, wide(family)), f"train.exact={exact}", precision=precision)
    assert engine.trainer.forward.name == "fast"
    losses = [step["loss"] for step in engine.train()]
    assert losses == pytest.approx(plain_losses(wide(family)), rel=TOLERANCES[precision])


@pytest.mark.parametrize("lora", [{"dropout": 0.2}, None])
def test_a_second_run_and_a_resume_give_the_same_bytes(tmp_path, wide, on_gpu, lora):
    job = job_of(tmp_path, wide("llama"), lora)
    first, second, resumed = on_gpu(job), on_gpu(job, "train.activation_checkpointing=true"), on_gpu(job)
    start = first.weights()
    next(report for report in first.reports() if report.metrics["step"] == 3)
    Snapshot.of(first.trainer, first.state).write(tmp_path)
    resumed.state = load_state(resumed.trainer, locate(tmp_path))
    assert [len(engine.train()) for engine in (first, second, resumed)] == [5, 8, 5]
    assert not torch.equal(first.weights(), start)
    assert torch.equal(first.weights(), second.weights())
    assert torch.equal(first.weights(), resumed.weights())


def test_a_step_reports_memory_and_mfu(tmp_path, wide, on_gpu, monkeypatch):
    monkeypatch.setattr("truetune.train.device_metrics.PEAKS", {".*": 100})
    engine = on_gpu(job_of(tmp_path, wide("llama")), precision="fp16")
    step = next(report.metrics for report in engine.reports() if report.kind == "training_step")
    assert step["max_allocated_gb"] == torch.cuda.max_memory_allocated() / 2**30
    assert step["max_reserved_gb"] == torch.cuda.max_memory_reserved() / 2**30
    assert 0 < step["allocated_gb"] <= step["reserved_gb"] <= step["max_reserved_gb"]
    assert step["mfu"] == pytest.approx(step["tflops"])


def test_running_out_of_memory_names_the_keys():
    with pytest.raises(torch.OutOfMemoryError) as raised:
        torch.empty(2**42, device="cuda")
    assert "train.activation_checkpointing=true" in str(lasting_cause(raised.value, RunFolder(locate(Path()))))


def test_the_integer_sum_costs_its_accumulator_and_one_bucket():
    module = torch.nn.ParameterList([torch.zeros(2**27, device="cuda")])
    weight, bucket = module[0], 16 * slice_size(module[0])
    weight.grad = torch.full_like(weight, 0.25)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    reducer = Placement(module).reducer(CUDA, packs_per_step=1, exact=True)
    reducer.start_micro_batch()
    reducer.add_gradient()
    assert reducer.pack_is_in_range()
    reducer.reduce()
    assert torch.cuda.max_memory_allocated() - before <= 8 * len(weight) + bucket + 2**24
    assert weight.grad.aminmax() == (0.25, 0.25)


@pytest.mark.parametrize("shard", [True, False])
def test_nccl_follows_the_plain_loop_with_the_same_bytes_on_each_number_of_gpus(tmp_path, wide, shard):
    """With one GPU, that is a group of one."""
    job, counts = job_of(tmp_path, wide("llama")), range(1, min(3, torch.cuda.device_count()) + 1)
    cases = [(str(count), job, count, {"precision": "bf16", "shard": shard}) for count in counts]
    torch.multiprocessing.spawn(workers.work, (tmp_path, cases, True), nprocs=counts[-1])
    alone, *others = (torch.load(tmp_path / str(count) / "outcome") for count in counts)
    losses = [report["loss"] for report in alone["reports"] if "loss" in report]
    assert losses == pytest.approx(plain_losses(wide("llama")), rel=TOLERANCES["bf16"])
    for other in others:
        assert other["reports"] == alone["reports"]
        assert all(torch.equal(weight, other["weights"][name]) for name, weight in alone["weights"].items())

"""Every way to train in half precision takes the fast path, follows the plain loop, and repeats its bytes."""

import functools
from dataclasses import replace

import pytest
import torch

from tests import core, plain, tiny
from tests.cuda.devices import FALLBACKS, HAS_GPU, device_of, needs_gpu
from truetune.data.top_k import TopKFormat
from truetune.distributed.group import Group
from truetune.kernels.table import TORCH_KERNELS
from truetune.model.device import Device
from truetune.model.weights.loading import load_model
from truetune.storage.location import locate
from truetune.train.build import build_trainer, load_teacher
from truetune.train.state import Snapshot, TrainState, load_state

ROWS, BATCH_SIZE, TOP_K = tiny.alike_rows(12), 4, 8
TOLERANCES = {"fp32": 3e-3, "fp16": 3e-3, "bf16": 1e-2}  # of a loss; a gradient's norm gets five times as much
LORA = {"lora": core.lora(r=4), "full": None}


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr("truetune.train.trainer.FIRST_LOSS_SCALE", 256.0)  # so that no step is skipped
    if not HAS_GPU:
        monkeypatch.setattr("truetune.model.forward.parity.LONG", ((24, 0),))


@functools.cache
def encoded(folder):
    return plain.encode(folder, ROWS)


@functools.cache
def plain_steps(folder, weights="full", teacher=None, top_k=None):
    model = load_model(core.files(folder), Device(torch.device("cpu")), LORA[weights]).module  # for LoRA's start
    loss_of = teacher and plain.distilled_from(plain.load(teacher), top_k=top_k)
    schedule = {name: core.TRAIN[name] for name in ("learning_rate", "lr_scheduler", "warmup_steps")}
    return plain.train(model, encoded(folder), BATCH_SIZE, loss_of=loss_of, **schedule)


def start(folder, device, **settings):
    """Returns a trainer, its environment and its steps."""
    examples = core.examples_of(encoded(folder))
    config = core.config(folder, core.steps_of(examples, BATCH_SIZE, packs=2), **settings)
    if config.top_k:
        teacher, _ = load_teacher(replace(config, shard=False), device, print)
        entries = teacher.encode_top_k(examples, core.DISTILL.temperature, config.top_k)
        inputs = [{"teacher_top_k": entry} for entry in entries]
        examples = [replace(each, loss_inputs=ours) for each, ours in zip(examples, inputs, strict=True)]
    trainer, environment = build_trainer(config, device, {}, print, Group.world())
    return trainer, environment, core.steps_of(examples, BATCH_SIZE, packs=2)


def assert_follows(trainer, steps, expected):
    results, tolerance = list(map(trainer.step, steps)), TOLERANCES[trainer.device.precision]
    assert [each.sums.means["loss"] for each in results] == pytest.approx([e["loss"] for e in expected], rel=tolerance)
    assert [each.grad_norm for each in results] == pytest.approx([e["grad_norm"] for e in expected], rel=5 * tolerance)


def weights_of(trainer):
    return torch.cat([weight.detach().flatten() for weight in trainer.reducer.weights.values()])


@pytest.mark.parametrize("objective", ["cross-entropy", "teacher", "cached teacher"])
@pytest.mark.parametrize("shard", [False, True], ids=["whole", "sharded"])
@pytest.mark.parametrize("weights", LORA)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_path_and_the_loss(folder_of, group_of_one, precision, weights, shard, objective):
    """Each case runs twice from the same start: the second time with activation checkpointing."""
    teacher, top_k = (
        None if objective == "cross-entropy" else folder_of("qwen3"),
        TOP_K if "cached" in objective else None,
    )
    settings = {"lora": LORA[weights], "shard": shard, "teacher": teacher}
    settings["top_k"] = top_k and TopKFormat(top_k, tiny.VOCABULARY)
    device, ends = device_of(precision), []
    for checkpointing in (False, True):
        trainer, environment, steps = start(
            folder_of("llama"), device, activation_checkpointing=checkpointing, **settings
        )
        assert (environment["path"], environment.get("teacher_path", "fast")) == ("fast", "fast")
        assert trainer.device.kernels.fallbacks == FALLBACKS
        assert_follows(trainer, steps, plain_steps(folder_of("llama"), weights, teacher, top_k))
        ends.append(weights_of(trainer))
    assert torch.equal(*ends)


@pytest.mark.parametrize(("precision", "exact"), [("bf16", True), ("fp16", False), ("fp32", True)])
@pytest.mark.parametrize("family", ["mistral", "gemma2", "qwen3", "gpt_oss"])  # window, soft caps, head norms, sinks
def test_other_kinds_of_attention(folder_of, family, precision, exact):
    trainer, environment, steps = start(folder_of(family), device_of(precision, exact), exact=exact)
    assert environment["path"] == "fast"
    assert set(trainer.device.kernels.fallbacks) <= set(FALLBACKS)
    assert_follows(trainer, steps, plain_steps(folder_of(family)))


@pytest.mark.parametrize("lora", [core.lora(r=4, dropout=0.2), None], ids=LORA)
def test_a_resume_gives_the_same_bytes(folder_of, tmp_path, lora):
    (whole, _, steps), (resumed, *_) = (start(folder_of("llama"), device_of("fp16"), lora=lora) for _ in range(2))
    whole.step(steps[0])
    Snapshot.of(whole, TrainState()).write(tmp_path)
    saved = weights_of(whole)
    load_state(resumed, locate(tmp_path))
    for step in steps[1:]:
        assert whole.step(step) == resumed.step(step)
    assert torch.equal(weights_of(whole), weights_of(resumed))
    assert not torch.equal(weights_of(whole), saved)


@pytest.mark.parametrize("shard", [False, True])
def test_an_overflow_skips_the_step_and_halves_the_scale(folder_of, group_of_one, shard):
    trainer, _, steps = start(folder_of("llama"), device_of("fp16"), shard=shard)
    trainer.loss_scale, before = 2.0**30, weights_of(trainer)
    assert (trainer.step(steps[0]).grad_norm, trainer.loss_scale) == (None, 2.0**29)
    assert torch.equal(weights_of(trainer), before)
    trainer.loss_scale = 256.0
    assert_follows(trainer, steps, plain_steps(folder_of("llama")))


@needs_gpu
def test_a_step_waits_for_the_gpu_once(folder_of):
    trainer, _, steps = start(folder_of("llama"), device_of("fp16"), lora=core.lora(dropout=0.1))
    trainer.step(steps[0])
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(match="called a synchronizing") as warned:
            trainer.step(steps[1])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len([each for each in warned if "called a synchronizing" in str(each.message)]) == 1


@needs_gpu
def test_a_step_reports_memory_and_mfu(folder_of, monkeypatch):
    monkeypatch.setattr("truetune.train.device_metrics.PEAKS", {".*": 100})
    trainer, _, [step, *_] = start(folder_of("llama"), device_of("fp16"))
    trainer.step(step)
    metrics = trainer.device_metrics.read(step, 1.0)
    assert metrics["max_allocated_gb"] == torch.cuda.max_memory_allocated() / 2**30
    assert 0 < metrics["allocated_gb"] <= metrics["reserved_gb"] <= metrics["max_reserved_gb"]
    assert metrics["mfu"] == pytest.approx(metrics["tflops"])


def test_a_kernel_that_raises_in_its_backward_pass_leaves_no_gradient_behind(folder_of, group_of_one):
    def swiglu(gate, up):
        (out := TORCH_KERNELS.swiglu(gate, up)).register_hook(lambda _: 1 / 0)
        return out

    device = device_of("fp16")
    trainer, _, steps = start(
        folder_of("llama"), replace(device, kernels=replace(TORCH_KERNELS, swiglu=swiglu)), shard=True
    )
    assert (trainer.forward.name, trainer.device.kernels.fallbacks) == ("fast", ("swiglu",))
    assert_follows(trainer, steps, plain_steps(folder_of("llama")))

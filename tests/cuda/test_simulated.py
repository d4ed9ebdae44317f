"""Two layers of an 8B model on the simulated GPU: every CUDA branch, its stalls, its traffic and its memory."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import Qwen3MoeConfig
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from tests import core
from tests.cuda import llamas
from tests.cuda.devices import HAS_GPU, needs_liger
from tests.cuda.simulator import simulated_gpu
from tests.cuda.test_simulated_sampler import decoding_step
from truetune.data.top_k import TopKFormat
from truetune.errors import private_part
from truetune.kernels import cuda
from truetune.kernels.packed_batch import PackedBatch
from truetune.model.device import choose_device
from truetune.train.state import Snapshot, TrainState

pytestmark = [pytest.mark.skipif(HAS_GPU, reason="a real GPU is better"), needs_liger]
TOP_K = TopKFormat(64, llamas.SHAPES["8B"][0])
CASES = {
    "LoRA": {"lora": core.lora(dropout=0.05)},
    "sharded LoRA, new tokens": {"lora": core.lora(), "trained_tokens": (5, TOP_K.vocabulary), "shard": True},
    "every weight": {"precision": "fp16", "exact": False},
    "every weight, sharded": {"shard": True, "activation_checkpointing": True},
    "every weight, moments in bf16": {"moments": "bf16"},
    "eight nodes": {"shard": True, "workers": 64},
    "a teacher": {"lora": core.lora(), "shard": True, "teacher": True},
    "a cached teacher": {"lora": core.lora(), "teacher": True, "top_k": TOP_K},
    "a T4 in fp32": {"gpu": "T4", "precision": "fp32", "lora": core.lora()},
    "a T4 in fp16": {"gpu": "T4", "precision": "auto", "lora": core.lora(), "activation_checkpointing": True},
}


def second_step(
    make=llamas.ours,
    gpu="H100",
    precision="bf16",
    workers=8,
    packs=2,
    teacher=False,
    on_launch=None,
    layers=2,
    **settings,
):
    """Returns the trainer, what it did in a step, and the estimate of its memory."""
    folder, steps = (
        llamas.folder_of("8B", num_hidden_layers=layers),
        llamas.random_steps("8B", 1, 8 * packs, packs, prefix=20),
    )
    if "top_k" in settings:
        for examples in (pack.examples for pack in steps[0].packs):
            for at, each in enumerate(examples):
                entry = TOP_K.encode(each, np.zeros(len(each.targets), TOP_K.record))
                examples[at] = replace(each, loss_inputs={"teacher_top_k": entry})
    config = core.config(folder, steps, teacher=folder if teacher else None, **settings)
    with simulated_gpu(gpu, workers, on_launch) as counts:
        trainer = make(config, choose_device(True, precision)[0])
        trainer.step(*steps)
        counts.reset()
        trainer.step(*steps)
        step = SimpleNamespace(
            events=list(counts.events),
            moved=counts.moved.total(),
            sent=counts.sent,
            peak=counts.peak,
            by_operation=counts.moved.copy(),
        )
        if make is llamas.ours:
            trainer.evaluate(steps, 1)
        return trainer, step, llamas.estimate(trainer, config, steps)


@pytest.mark.parametrize("case", CASES)
def test_a_step_takes_the_fast_path_and_waits_for_the_gpu_once(case):
    trainer, step, estimate = second_step(**CASES[case])
    assert (trainer.forward.name, trainer.device.kernels.fallbacks) == ("fast", ())
    assert (step.events.count("read"), step.events.count("blocking copy")) == (1, 0)
    assert step.events.index("read") > len(step.events) - 1 - step.events[::-1].index("_rms_norm_backward_kernel")
    assert ("_varlen_attn" in step.events) == ("T4" not in case)
    assert trainer.device.precision == ("fp16" if case == "a T4 in fp16" else CASES[case].get("precision", "bf16"))
    loss = "_distillation" if case == "a teacher" else "_cross_entropy"
    assert {"_swiglu_backward_kernel", "_triton_rope", loss, "_fused_adamw_"} <= set(step.events)
    # With only two layers, passing tensors weigh far more than in a whole model, of which `make bench-counts` tells.
    assert 0.85 < estimate / step.peak < (1.45 if "teacher" in case or "nodes" in case else 1.2)


def test_the_sum_leaves_during_the_last_backward_pass():
    events = second_step()[1].events
    layers = [n for n, name in enumerate(events) if name == "_varlen_attn_backward"]
    assert len(layers) == 4  # of two packs
    assert layers[1] < events.index("allreduce_") < layers[3]


def test_every_weight_takes_16_bytes_with_moments_in_bf16():
    def peak(layers):
        trainer, step, _ = second_step(workers=1, packs=1, layers=layers, moments="bf16", activation_checkpointing=True)
        return np.array([step.peak, trainer.model.sizes.trainable])

    added_bytes, added_weights = peak(4) - peak(2)
    assert added_bytes / added_weights == pytest.approx(16, abs=0.25)  # a layer's input is kept too


def test_a_sharded_step_copies_no_large_gradient():
    trainer, step, _ = second_step(packs=1, shard=True)
    assert 0 < step.by_operation["new_zeros"] + step.by_operation["copy_"] < trainer.model.sizes.trainable / 4


def test_dropout_makes_no_masked_copy():
    plain, masked = (second_step(workers=1, packs=1, lora=core.lora(dropout=each))[1] for each in (0, 0.05))
    inputs = masked.by_operation["bernoulli_"]  # a byte for each
    assert 0 < masked.moved - plain.moved < 8 * inputs  # copies and their products would take 18


def test_auto_computes_only_as_many_layers_again_as_memory_demands():
    def attention_calls(peaks):
        steps = llamas.random_steps("tiny", 1, 2)
        config = replace(core.config(llamas.folder_of("tiny", num_hidden_layers=4), steps), peaks=peaks)
        with simulated_gpu() as counts:
            trainer = llamas.ours(config, choose_device(True, "bf16")[0])
            counts.reset()
            trainer.step(*steps)
            return counts.operations["_varlen_attn"]

    gib = np.array([100, 70, 60, 50, 40]) * 2**30  # of which 64 may be used
    assert [attention_calls(list(gib * factor)) for factor in (0.5, 1, 2)] == [4, 6, 8]


def test_spare_memory_keeps_sharded_layers_gathered_for_their_backward_pass():
    def gathers(peak):
        steps = llamas.random_steps("8B", 1, 1)
        config = replace(core.config(llamas.folder_of("8B", num_hidden_layers=3), steps, shard=True), peaks=[peak])
        with simulated_gpu(workers=8) as counts:
            trainer = llamas.ours(config, choose_device(True, "bf16")[0])
            counts.reset()
            trainer.step(*steps)
            return counts.events.count("_allgather_base_")

    assert [gathers(gib * 2**30) for gib in (64, 63.5, 10)] == [7, 6, 4]  # a layer has 0.41 GiB


def test_a_long_row_gets_its_own_call_of_the_flash_kernel():
    def calls(*lengths):
        with simulated_gpu() as counts:
            examples = core.examples_of([(range(n, n + length), 1) for n, length in enumerate(lengths)])
            batch = PackedBatch.of(examples, torch.device("cuda"))
            states = [torch.empty(1, heads, sum(lengths) - len(lengths), 128, device="cuda") for heads in (32, 8, 8)]
            cuda.flash_attention(*(each.bfloat16() for each in states), batch, 0.1, None)
            return counts.operations["_varlen_attn"]

    assert [calls(*[500] * 8), calls(*[2000] * 4), calls(4000), calls(*[100] * 8, 3000, *[100] * 8)] == [1, 1, 1, 3]


def test_lora_on_experts_keeps_no_second_copy_of_them(tmp_path):
    sizes = {"vocab_size": 512, "num_hidden_layers": 4, "num_experts": 128, "num_experts_per_tok": 2}
    Qwen3MoeConfig(**sizes).save_pretrained(tmp_path)
    steps = llamas.random_steps("tiny", 1, 1)
    with simulated_gpu() as counts:
        trainer = llamas.ours(core.config(tmp_path, steps, core.lora(8, experts=True)), choose_device(True, "bf16")[0])
        trainer.step(*steps)
        counts.reset()
        held = counts.allocated
        trainer.step(*steps)
        assert counts.peak - held < trainer.model.sizes.experts / 2  # a copy would take two bytes for each
        assert counts.events.count("read") == 1 and counts.operations["_grouped_mm"]


def test_without_liger_only_its_kernels_fall_back(monkeypatch):
    cuda._liger.cache_clear()  # of earlier tests' imports
    private_part.cache_clear()
    for name in ("rms_norm", "rope", "swiglu"):
        monkeypatch.setitem(sys.modules, f"liger_kernel.ops.{name}", None)
    trainer, step, _ = second_step(workers=1, packs=1, lora=core.lora())
    assert (trainer.forward.name, trainer.device.kernels.fallbacks) == ("fast", ("rms_norm", "rotary", "swiglu"))
    assert {"_varlen_attn", "_cross_entropy"} <= set(step.events)


@pytest.mark.parametrize(
    ("recorded", "is_compiled"),
    [({"type": "cpu", "fallbacks": ""}, True), ({"type": "cuda", "fallbacks": ""}, False)],
)
def test_a_resume_goes_without_triton_only_if_its_gpus_did(recorded, is_compiled):
    with simulated_gpu():
        device, _ = choose_device(True, "bf16", recorded | {"compiler": "none"})
    assert device.kernels.has_own("swiglu") == is_compiled


def test_a_snapshot_is_a_copy_on_the_host():
    steps = llamas.random_steps("tiny", 1, 2)  # since that copy is real
    with simulated_gpu(workers=2):
        trainer = llamas.ours(core.config(llamas.folder_of("tiny"), steps, shard=True), choose_device(True, "bf16")[0])
        trainer.step(*steps)
        files = Snapshot.of(trainer, TrainState()).tensors
        assert {each.device.type for tensors in files.values() for each in tensors.values()} == {"cpu"}


def test_lora_moves_under_half_the_bytes_of_transformers_with_peft():
    ours, peer = (second_step(make, workers=1, **CASES["LoRA"])[1] for make in (llamas.ours, llamas.Peer))
    assert 0 < ours.moved < peer.moved / 2


@pytest.mark.parametrize("workers", [8, 64])
def test_what_a_sharded_step_sends(workers):
    trainer, step, _ = second_step(workers=workers, packs=1, shard=True)
    in_layers = sum(weight.numel() for name, weight in trainer.model.trained.items() if ".layers." in name)
    rest = trainer.model.sizes.total - in_layers
    gathered, gradient = 2 * 2 * in_layers + 2 * rest, 2 * in_layers + 2 * rest
    between_nodes = 8 * (in_layers + rest) / 8 * (workers > 8)
    expected = gathered * (workers - 1) / workers + (gradient + between_nodes) * 7 / 8
    assert step.sent == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + torch.ones(2), "on the CPU and on the GPU"),
        (lambda x: x[None] @ x[:, None].bfloat16(), "bfloat16"),
        (lambda x: x[x > 0], "would read"),
    ],
)
def test_the_simulator_refuses_what_cuda_would(mistake, message):
    with simulated_gpu() as counts:
        x = torch.ones(2).to("cuda")
        assert (x.is_cuda, x.sum().item(), counts.events[0], counts.events[-1]) == (True, 0, "blocking copy", "read")
        with pytest.raises(AssertionError, match=message):
            mistake(x)


@pytest.mark.parametrize("capability", [80, 90])
def test_the_triton_kernels_compile_and_have_no_atomics(monkeypatch, tmp_path, capability):
    """Ours and Liger's, with the arguments of a real step."""
    launches = {}

    def note(kernel, *given):
        launches[kernel] = given

    second_step(workers=1, packs=1, on_launch=note, teacher=True, moments="bf16", lora=core.lora(dropout=0.1))
    decoding_step(on_launch=note)
    answers = {"device": capability, "stream": 0, "target": GPUTarget("cuda", capability, 32)}
    calls = {f"get_current_{name}": lambda *_, answer=answer: answer for name, answer in answers.items()}
    monkeypatch.setattr(driver, "_active", SimpleNamespace(**calls))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert len(launches) == 14
    for kernel, (args, options) in launches.items():
        code = JITFunction.run(kernel, *args, grid=(1,), warmup=True, **options).asm
        assert code["cubin"] and f".target sm_{capability}" in code["ptx"]
        assert "atom." not in code["ptx"]

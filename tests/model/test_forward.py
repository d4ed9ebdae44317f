"""The packed forward pass against the eager model, and the parity check that chooses between them."""

import numpy as np
import pytest
import torch
from transformers import AttentionInterface

from tests import plain, tiny
from tests.model.faults import leaky_attention, prefix_blind_attention
from truetune.data.examples import Example
from truetune.job.base_model import find_model
from truetune.job.schema import Lora, Model
from truetune.kernels.table import cpu_kernels
from truetune.losses.cross_entropy import CrossEntropy
from truetune.losses.objective import LossOutput
from truetune.model.device import Device, choose_device
from truetune.model.forward import contract, fused_linear, packed
from truetune.model.forward.parity import choose_forward
from truetune.model.forward.prepared_weights import PreparedWeights
from truetune.model.weights.loading import load_model

CPU = choose_device(False, "fp32")[0]
FALL_BACK = {"bloom": "plain", "mpt": "plain", "mamba": "unpacked", "lfm2": "unshared"}
UNFUSED = Device(torch.device("cpu"), kernels=cpu_kernels(compiled=False))
OPENING = "the red dog likes a blue cat " * 3
# Prefixes that nest, reach into the supervised tokens, and cover a whole example.
ALIKE = [
    tiny.row("a", OPENING + "near the river", " and then sleeps"),
    tiny.row("b", OPENING + "near the river", " and then runs over a hill"),
    tiny.row("c", OPENING + "near the house", " runs"),
    tiny.row("d", OPENING + "near the house", " runs"),
    tiny.row("e", OPENING, " sleeps"),
]


def load(folder, lora=None, device=CPU):
    return load_model(find_model(Model(name=str(folder))), device, lora)


def examples_of(encoded):
    return [Example("", np.array(tokens), np.arange(len(tokens)) >= start) for tokens, start in encoded]


def run(path, encoded, grad_scale):
    outputs = (path(some, grad_scale) for some in path.micro_batches(examples_of(encoded)))
    return LossOutput.join([CrossEntropy(None, None, path).loss_and_backward(output, None) for output in outputs])


def assert_matches_eager(folder, lora, device, expected_path):
    loaded, reference = load(folder, lora, device), load(folder, lora)
    path, reason = choose_forward(loaded, device, longest=100)
    assert path.name == expected_path, reason
    for each in (loaded, reference):
        torch.manual_seed(1)
        for name, weight in each.trained.items():
            if "lora_B" in name:
                assert not weight.any(), "the check left its trial values behind"
                weight.data.copy_(torch.randn(weight.shape) * 0.1)

    encoded = plain.encode(folder, [*tiny.rows(5), tiny.row("long", "the cat " * 15, " sees a dog" * 8), *ALIKE])
    scores = run(path, encoded, 1 / sum(len(tokens) - start for tokens, start in encoded))
    loss, accuracy = plain.score(reference.module.eval(), encoded)
    loss.backward()
    assert scores.losses.mean().item() == pytest.approx(loss.item(), rel=1e-5)
    assert scores.correct.double().mean().item() == accuracy
    for name, weight in reference.trained.items():
        assert (loaded.trained[name].grad - weight.grad).norm() <= 1e-3 * weight.grad.norm() + 1e-6, name


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_weight_matches_the_eager_model(model_of, family):
    assert_matches_eager(model_of(family), None, CPU, FALL_BACK.get(family, "fast"))


@pytest.mark.parametrize("family", sorted(tiny.FAMILIES.keys() - {"mamba"}))
def test_lora_matches_peft(model_of, family):
    assert_matches_eager(model_of(family), Lora(r=4, dropout=0), CPU, FALL_BACK.get(family, "fast"))


@pytest.mark.parametrize("lora", [None, Lora(r=4, dropout=0)])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "mixtral"])
def test_the_fast_path_without_a_compiler_matches_too(model_of, family, lora):
    assert_matches_eager(model_of(family), lora, UNFUSED, "fast")


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        *((family, "RMSNorm Rotary SwiGLU Attention") for family in ("llama", "qwen2", "qwen3", "granite", "olmo2")),
        ("gemma3_text", "RMSNorm Rotary Attention"),
        ("cohere", "SwiGLU Attention"),  # its norm takes the mean off, and its rotation pairs neighbours
        ("gpt2", "Attention"),
    ],
)
def test_layers_that_compute_just_what_a_kernel_does_are_fused(model_of, family, expected):
    loaded = load(model_of(family))
    path, _ = choose_forward(loaded, CPU, 100)
    loaded.module.train()  # where transformers can put its own layers back
    with torch.profiler.profile() as profile:
        run(path, plain.encode(model_of(family), tiny.rows(2)), 1.0)
    used = {event.key for event in profile.key_averages()} & {"RMSNorm", "Rotary", "SwiGLU", "Attention"}
    assert used == set(expected.split())


def test_a_shared_prefix_is_fed_in_once(llama):
    loaded, fed = load(llama), []
    path, _ = choose_forward(loaded, CPU, 100)
    encoded = plain.encode(llama, ALIKE)
    loaded.module.get_input_embeddings().register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].numel()))
    run(path, encoded, 1.0)
    beginnings = {tuple(tokens[:end]) for tokens, _ in encoded for end in range(1, len(tokens))}
    assert fed == [len(beginnings) + 1]  # the repeated example keeps a token of its own


def test_a_model_that_fails_the_check_only_on_shared_prefixes_keeps_the_rest_of_the_fast_path(llama, monkeypatch):
    monkeypatch.setitem(AttentionInterface._global_mapping, packed.PACKED, prefix_blind_attention)
    assert_matches_eager(llama, Lora(r=4, dropout=0), CPU, "unshared")


@pytest.mark.parametrize(("target", "path"), [("embed_tokens", "fast"), ("lm_head", "plain")])
def test_lora_on_the_embedding_or_the_head(llama, target, path):
    assert_matches_eager(llama, Lora(r=4, dropout=0, target_modules=[target, "q_proj"]), CPU, path)


@pytest.mark.parametrize("kernel", ["torch", "native", "onednn"])
@pytest.mark.parametrize("family", ["gemma2", "phi"])
def test_small_micro_batches_and_chunks_change_nothing(model_of, monkeypatch, family, kernel):
    monkeypatch.setitem(packed.MICRO_BATCH_TOKENS, "cpu", 40)
    monkeypatch.setitem(contract.CHUNK_LOGITS, "cpu", 3 * tiny.VOCABULARY)
    assert_matches_eager(model_of(family), None, Device(torch.device("cpu"), kernels=cpu_kernels(True, kernel)), "fast")


@pytest.mark.skipif(cpu_kernels(False, "onednn").matmul != "onednn", reason="needs x86")
@pytest.mark.parametrize(
    ("name", "vectors", "kernel"),
    [
        ("Intel Xeon 2.00GHz", "AVX512", "torch"),
        ("AMD EPYC 9B14", "AVX512", "native"),
        ("AMD EPYC 7B13", "AVX2", "native"),
        ("Intel Core i7", "AVX2", "torch"),
    ],
)
def test_the_kernel_follows_the_processor_unless_a_run_recorded_one(monkeypatch, name, vectors, kernel):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name})
    devices = [choose_device(False, "fp32", {"matmul": recorded})[0] for recorded in (None, "torch", "onednn")]
    assert [device.kernels.matmul for device in devices] == [kernel, "torch", "onednn"]
    assert devices[0].name.startswith(name)


def test_lora_dropout_keeps_the_mean(llama):
    loaded = load(llama, Lora(r=4, dropout=0.3))
    layer = loaded.module.model.layers[0].mlp.up_proj
    layer.lora_B["default"].weight.data.normal_()
    x = torch.randn(1, 32)
    expected = layer.eval()(x)[0]
    layer.forward = fused_linear.fused_linear(layer, PreparedWeights(CPU))
    outputs = layer.train()(x.expand(200_000, 32))
    assert outputs.std(0).min() > 0.5
    torch.testing.assert_close(outputs.mean(0), expected, atol=0.15, rtol=0)


def test_the_check_catches_a_leak_and_restores_the_model(llama, monkeypatch):
    monkeypatch.setitem(AttentionInterface._global_mapping, packed.PACKED, leaky_attention)
    assert_matches_eager(llama, Lora(r=4, dropout=0), CPU, "unpacked")


def test_the_check_catches_a_leak_too_faint_for_the_losses(tmp_path, monkeypatch):
    monkeypatch.setattr("truetune.model.forward.parity.known_obstacle", lambda *_: None)
    monkeypatch.setattr("truetune.model.forward.packed.mixers_in", lambda _: [])
    loaded = load(tiny.save_model(tmp_path, "lfm2", spread=0))
    for name, weight in loaded.trained.items():
        if "conv.out_proj" in name:
            weight.data.mul_(1e-4)
    assert choose_forward(loaded, CPU, 100)[1] == "the examples of a pack would see each other"


def test_the_check_catches_a_soft_cap_that_small_logits_hide(tmp_path):
    loaded = load(tiny.save_model(tmp_path, spread=0))
    loaded.module.register_forward_hook(lambda _, __, out: type(out)(logits=torch.tanh(out.logits / 30) * 30))
    assert "scaled logits differ" in choose_forward(loaded, CPU, 100)[1]


def test_a_rotary_embedding_that_follows_the_length_is_packed_only_below_its_limit(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    folder = tiny.save_model(tmp_path, rope_parameters=rope, max_position_embeddings=32)
    assert [choose_forward(load(folder), CPU, longest)[0].name for longest in (32, 33)] == ["fast", "unpacked"]


def test_a_micro_batch_goes_past_its_limit_only_to_keep_a_prefix(llama, monkeypatch):
    monkeypatch.setitem(packed.MICRO_BATCH_TOKENS, "cpu", 100)
    path = packed.PackedForward(load(llama), UNFUSED)

    def sizes(shared):
        tokens = [np.concatenate([np.zeros(shared), np.full(100 - shared, n + 1)]) for n in range(16)]
        return [len(some) for some in path.micro_batches([Example("", each, each > 0) for each in tokens])]

    assert sizes(0) == [1] * 16
    assert sizes(80) == [13, 3]  # 100 + 12 * 20 tokens, which is the limit and three prefixes


@pytest.mark.parametrize("checkpointing", [False, True])
def test_two_forward_passes_may_come_before_their_backward_passes(llama, checkpointing):
    loaded, reference, encoded = load(llama), plain.load(llama), plain.encode(llama, tiny.rows(4))
    path, _ = choose_forward(loaded, CPU, 100)
    if checkpointing:
        loaded.checkpoint_activations()
    loaded.module.train()
    grad_scale = 1 / sum(len(tokens) - start for tokens, start in encoded)
    for output in [path(examples_of(some), grad_scale) for some in (encoded[:3], encoded[3:])]:
        output.apply_loss(output.cross_entropy_in_place)
    plain.score(reference, encoded)[0].backward()
    for name, weight in reference.named_parameters():
        torch.testing.assert_close(loaded.trained[name].grad, weight.grad, rtol=1e-3, atol=1e-5)

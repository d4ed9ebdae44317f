"""The fast path against the eager model, and the proof that chooses between them."""

import numpy as np
import pytest
import torch
from transformers import AttentionInterface

from tests import plain, tiny
from truetune.data.packs import Example
from truetune.engine import attention, forward, head, linear
from truetune.engine.device import Device, choose_device
from truetune.engine.matmul import choose_kernel
from truetune.engine.model import load_network
from truetune.engine.objective import cross_entropy
from truetune.engine.proof import choose_path
from truetune.job.base_model import find_model
from truetune.job.schema import Lora, Model

CPU = choose_device(False, "fp32")[0]
FALL_BACK = {"bloom", "mpt", "mamba", "lfm2"}


def network_of(folder, lora=None, device=CPU):
    return load_network(find_model(Model(name=str(folder))), lora, 0, device)


def examples_of(encoded):
    return [Example("", np.array(tokens), np.arange(len(tokens)) >= start) for tokens, start in encoded]


def assert_matches_eager(folder, lora, device, expected_path):
    network, reference = network_of(folder, lora, device), network_of(folder, lora)
    path, reason = choose_path(network, device, longest=100)
    assert path.name == expected_path, reason
    for each in (network, reference):
        torch.manual_seed(1)
        for name, weight in each.trained.items():
            if "lora_B" in name:
                assert not weight.any(), "the proof left its trial values behind"
                weight.data.copy_(torch.randn(weight.shape) * 0.1)

    encoded = plain.encode(folder, [*tiny.rows(5), tiny.row("long", "the cat " * 15, " sees a dog" * 8)])
    scores = path.run(examples_of(encoded), cross_entropy, 1 / sum(len(tokens) - start for tokens, start in encoded))
    loss, accuracy = plain.score(reference.model.eval(), encoded)
    loss.backward()
    assert scores.losses.mean().item() == pytest.approx(loss.item(), rel=1e-5)
    assert scores.correct.double().mean().item() == accuracy
    for name, weight in reference.trained.items():
        assert (network.trained[name].grad - weight.grad).norm() <= 1e-3 * weight.grad.norm() + 1e-6, name


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_weight_matches_the_eager_model(model_of, family):
    assert_matches_eager(model_of(family), None, CPU, "plain" if family in FALL_BACK else "fast")


@pytest.mark.parametrize("family", sorted(tiny.FAMILIES.keys() - {"mamba"}))
def test_lora_matches_peft(model_of, family):
    assert_matches_eager(model_of(family), Lora(r=4, dropout=0), CPU, "plain" if family in FALL_BACK else "fast")


@pytest.mark.parametrize(("target", "path"), [("embed_tokens", "fast"), ("lm_head", "plain")])
def test_lora_on_the_embedding_or_the_head(llama, target, path):
    assert_matches_eager(llama, Lora(r=4, dropout=0, target_modules=[target, "q_proj"]), CPU, path)


@pytest.mark.parametrize("kernel", ["torch", choose_kernel("onednn")])
@pytest.mark.parametrize("family", ["gemma2", "phi"])
def test_small_passes_and_chunks_change_nothing(model_of, monkeypatch, family, kernel):
    monkeypatch.setitem(forward.PASS_TOKENS, "cpu", 40)
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 3 * tiny.VOCABULARY)
    assert_matches_eager(model_of(family), None, Device(torch.device("cpu"), kernel=kernel), "fast")


@pytest.mark.skipif(choose_kernel("onednn") != "onednn", reason="needs x86")
@pytest.mark.parametrize(
    ("name", "vectors", "kernel"),
    [
        ("Intel Xeon 2.00GHz", "AVX512", "torch"),
        ("AMD EPYC 9B14", "AVX512", "onednn"),
        ("AMD EPYC 7B13", "AVX2", "torch"),
    ],
)
def test_the_kernel_follows_the_processor_unless_a_run_recorded_one(monkeypatch, name, vectors, kernel):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name})
    devices = [choose_device(False, "fp32", recorded)[0] for recorded in (None, "torch", "onednn")]
    assert [device.kernel for device in devices] == [kernel, "torch", "onednn"]
    assert devices[0].name.startswith(name)


def test_lora_dropout_has_the_gradient_of_its_own_mask():
    x, weight, a, b = (torch.randn(*shape, requires_grad=True) for shape in [(9, 8), (6, 8), (2, 8), (6, 2)])
    keep, _ = linear.keep_mask(x, 0.4)
    fused = linear._Linear.apply(x, weight, None, a, b, keep, 1.5, CPU.kernel)
    expected = x @ weight.T + 1.5 * (x * keep) @ a.T @ b.T
    grad = torch.randn(9, 6)
    torch.testing.assert_close(fused, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, weight, a, b), grad) for y in (fused, expected)))


def test_lora_dropout_keeps_the_mean(llama):
    network = network_of(llama, Lora(r=4, dropout=0.3))
    layer = network.model.model.layers[0].mlp.up_proj
    layer.lora_B["default"].weight.data.normal_()
    x = torch.randn(1, 32)
    expected = layer.eval()(x)[0]
    linear.fuse_linears(network.model, CPU)
    outputs = layer.train()(x.expand(200_000, 32))
    assert outputs.std(0).min() > 0.5
    torch.testing.assert_close(outputs.mean(0), expected, atol=0.15, rtol=0)


def test_the_proof_catches_a_leak_and_restores_the_model(llama, monkeypatch):
    def leaky(module, query, *others, example_lengths, **options):
        return attention.packed_attention(module, query, *others, example_lengths=[query.shape[2]], **options)

    monkeypatch.setitem(AttentionInterface._global_mapping, attention.PACKED, leaky)
    assert_matches_eager(llama, Lora(r=4, dropout=0), CPU, "plain")


def test_the_proof_catches_a_leak_too_faint_for_the_losses(tmp_path):
    network = network_of(tiny.save_model(tmp_path, "lfm2", spread=0))
    for name, weight in network.trained.items():
        if "conv.out_proj" in name:
            weight.data.mul_(1e-4)
    assert choose_path(network, CPU, 100)[1] == "the examples of a pack would see each other"


def test_the_proof_catches_a_soft_cap_that_small_logits_hide(tmp_path):
    network = network_of(tiny.save_model(tmp_path, spread=0))
    network.model.register_forward_hook(lambda _, __, out: type(out)(logits=torch.tanh(out.logits / 30) * 30))
    assert "scaled logits differ" in choose_path(network, CPU, 100)[1]


def test_a_rotary_embedding_that_follows_the_length_is_packed_only_below_its_limit(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    folder = tiny.save_model(tmp_path, rope_parameters=rope, max_position_embeddings=32)
    assert [choose_path(network_of(folder), CPU, longest)[0].name for longest in (32, 33)] == ["fast", "plain"]

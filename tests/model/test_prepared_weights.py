"""When a model's weights are packed, and linear layers that run side by side."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from tests import plain, tiny
from tests.model.test_forward import load, run
from truetune.job.schema import Lora
from truetune.kernels import packed_weight
from truetune.kernels.compiler import call
from truetune.kernels.packed_weight import pack_fp32
from truetune.kernels.table import cpu_kernels
from truetune.model.device import Device
from truetune.model.forward import fused_linear, parity
from truetune.model.forward.packed import PackedForward
from truetune.model.forward.prepared_weights import PreparedWeights

MATRICES = 2 * 7 + 1  # of the tiny Llama's two layers, and its head


@pytest.fixture(scope="module")
def native():
    """A CPU that packs its weights, whatever this processor's own choice is."""
    return Device(torch.device("cpu"), kernels=replace(cpu_kernels(True), prepare=pack_fp32))


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls of each C function for packed weights."""
    counts = Counter()

    def counted(name, *arguments):
        counts[name] += 1
        return call(name, *arguments)

    monkeypatch.setattr(packed_weight, "call", counted)
    return counts


def test_a_frozen_weight_is_packed_once_and_again_after_it_changes(llama, native, calls):
    loaded, encoded = load(llama, Lora(r=4, dropout=0)), plain.encode(llama, tiny.rows(3))
    path = PackedForward(loaded, native)
    run(path, encoded, None)
    assert calls["pack"] == MATRICES
    for _ in range(2):
        before = run(path, encoded, 1.0).losses
        assert calls["pack"] == 2 * MATRICES - 3  # the first layer's q, k and v have a frozen input
    calls.clear()
    with torch.no_grad():
        loaded.module.model.layers[1].mlp.down_proj.base_layer.weight.mul_(2)
    after = run(path, encoded, 1.0).losses
    assert calls["pack"] == 2 and not after.equal(before)
    path.remove()
    assert after.equal(run(PackedForward(loaded, native), encoded, 1.0).losses)


def test_a_trained_or_sharded_weight_is_not_kept(native):
    layer = torch.nn.Linear(4, 4)
    assert PreparedWeights(native).lasting(layer) is None
    layer.requires_grad_(False)
    assert PreparedWeights(native, is_sharded=True).lasting(layer) is None
    assert PreparedWeights(native).lasting(layer) is not None


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_q_k_and_v_run_side_by_side_and_so_do_gate_and_up(model_of, native, monkeypatch, family):
    counts, computed = [], fused_linear._computed

    def counted(x, layers, kernels):
        counts.append(len(layers))
        return computed(x, layers, kernels)

    monkeypatch.setattr(fused_linear, "_computed", counted)
    folder = model_of(family)
    run(PackedForward(load(folder, Lora(r=4)), native), plain.encode(folder, tiny.rows(2)), 1.0)
    assert counts == [3, 1, 2, 1] * 2


@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj", "up_proj"]])
@pytest.mark.parametrize("names", [["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]])
def test_layers_side_by_side_have_pefts_outputs_and_gradients(model_of, native, names, targets, dropout):
    loaded = load(model_of("qwen2"), Lora(r=4, dropout=dropout, target_modules=targets))  # its q, k and v have a bias
    block = loaded.module.model.layers[0].train()
    layers = [getattr(block.self_attn, name, None) or getattr(block.mlp, name) for name in names]
    torch.manual_seed(0)
    weights = [weight for layer in layers for weight in layer.parameters() if weight.requires_grad]
    for weight in weights:
        weight.data.normal_(std=0.3)
    x = torch.randn(1, 53, 32)

    def results(forward, x):
        torch.manual_seed(1)
        out = torch.cat(forward(x.requires_grad_()), -1)
        grad = torch.randn(out.shape).to(out.dtype)
        return [each.float() for each in (out, *torch.autograd.grad(out, [x, *weights], grad))]

    ours = results(lambda x: fused_linear.side_by_side(layers, PreparedWeights(native), x), x)
    for layer in layers:
        layer.double()
        if dropout and hasattr(layer, "lora_dropout"):
            layer.lora_dropout["default"] = parity._SameMaskDropout(dropout)
    pefts = results(lambda x: [layer(x) for layer in layers], x.detach().double())
    torch.testing.assert_close(ours, pefts, rtol=1e-4, atol=1e-4)

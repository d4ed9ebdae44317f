"""The parity check against planted faults. Each must cost the kernel its place, or else the whole fast path."""

import functools
from dataclasses import replace

import pytest
import torch
from huggingface_hub.utils import _cache_assets
from transformers import AttentionInterface

from tests import plain, sessions, tiny
from tests.model.test_forward import CPU, FALL_BACK, assert_matches_eager, load, run
from truetune.errors import InputError
from truetune.job.base_model import find_model
from truetune.job.schema import Lora, Model
from truetune.kernels import cpu
from truetune.model.device import Device
from truetune.model.forward import fused_layers, fused_linear, packed, parity
from truetune.model.forward.obstacles import known_obstacle
from truetune.model.forward.parity import choose_forward
from truetune.model.weights.loading import load_model
from truetune.train.build import build_trainer

LORA = Lora(r=4, dropout=0)
WEIGHT, LORA_A, LORA_B = 3, 5, 6  # among the gradients of `_Linears`, those of its first layer


def plant(monkeypatch, function, index, spoil):
    """Spoils one of the gradients that an autograd function returns."""
    right = function.backward

    def backward(ctx, *of_outputs):
        grads = list(right(ctx, *of_outputs))
        grads[index] = None if grads[index] is None else spoil(grads[index])
        return tuple(grads)

    monkeypatch.setattr(function, "backward", staticmethod(backward))


def transposed(grad):
    return grad.T.reshape(grad.shape)


@pytest.mark.parametrize("spoil", [torch.neg, transposed, lambda grad: grad.roll(1, 0)])
@pytest.mark.parametrize(("index", "lora"), [(WEIGHT, None), (LORA_A, LORA), (LORA_B, LORA)])
def test_a_wrong_gradient_of_the_right_norm(llama, monkeypatch, index, lora, spoil):
    plant(monkeypatch, fused_linear._Linears, index, spoil)
    path, reason = choose_forward(load(llama, lora), CPU, 100)
    assert path.name == "plain"
    assert "gradient" in reason


def test_a_wrong_gradient_of_small_weights_among_large_ones(llama, monkeypatch):
    plant(monkeypatch, cpu.RMSNorm, 1, lambda grad: grad * 1.004)
    path, _ = choose_forward(load(llama), CPU, 100, (warnings := []).append)
    assert path.device.kernels.fallbacks == ("rms_norm",)
    assert "norm.weight" in warnings[0]


def test_kernels_that_fail_fall_back_alone_and_say_why(llama, monkeypatch):
    plant(monkeypatch, cpu.SwiGLU, 0, torch.neg)
    monkeypatch.setattr(cpu.Attention, "apply", lambda *_: {}["no such kernel"])
    path, reason = choose_forward(load(llama, LORA), CPU, 100, (warnings := []).append)
    assert (path.name, reason, path.device.environment["fallbacks"]) == ("fast", None, "attention swiglu")
    assert all(map(path.device.kernels.has_own, ["rms_norm", "rotary", "lora_matmul"]))
    assert [each.split()[1] for each in warnings] == ["attention", "swiglu"]
    assert "no such kernel" in warnings[0]
    assert_matches_eager(llama, LORA, CPU, "fast")


@pytest.mark.parametrize(("first_wrong", "longest"), [(64, 100), (128, 1000)])
@pytest.mark.parametrize("counted_in", ["example", "micro-batch"])
def test_a_fault_past_a_tile(llama, monkeypatch, first_wrong, longest, counted_in):
    def faulty(*arguments, batch, **options):
        out, _ = packed.packed_attention(*arguments, batch=batch, **options)
        count = batch.positions[0] if counted_in == "example" else torch.arange(out.shape[1])
        return out * torch.where(count >= first_wrong, 0.9, 1.0)[:, None, None], None

    monkeypatch.setitem(AttentionInterface._global_mapping, packed.PACKED, faulty)
    longest = longest if counted_in == "example" else 20
    assert choose_forward(load(llama, LORA), CPU, longest)[0].name == (
        "plain" if counted_in == "example" else "unpacked"
    )


def test_a_window_that_is_ignored(model_of, monkeypatch):
    def windowless(module, query, key, value, _, **options):
        return packed.packed_attention(module, query, key, value, packed.Window(None), **options)

    monkeypatch.setitem(AttentionInterface._global_mapping, packed.PACKED, windowless)
    assert choose_forward(load(model_of("mistral", sliding_window=48)), CPU, 100)[0].name == "plain"


def test_a_backward_pass_that_forgets_the_dropout_mask(llama, monkeypatch):
    right = fused_linear._Linears.forward

    def forgetful(ctx, *arguments):
        out = right(ctx, *arguments)
        *others, _, low = ctx.to_save
        ctx.save_for_backward(*others, None, low)
        return out

    dropping = Lora(r=4, dropout=0.05)
    assert choose_forward(load(llama, dropping), CPU, 100)[0].name == "fast"
    monkeypatch.setattr(fused_linear._Linears, "forward", staticmethod(forgetful))
    assert choose_forward(load(llama, LORA), CPU, 100)[0].name == "fast"
    path, reason = choose_forward(load(llama, dropping), CPU, 100)
    assert path.name == "plain"
    assert "under dropout" in reason


def test_a_set_up_that_fails_midway_leaves_the_model_as_it_was(llama, monkeypatch):
    def fails_at_the_second_layer(module, weights):
        if getattr(module, "layer_idx", 0):
            raise KeyError("midway")
        return fused_layers.fused_layer(module, weights)

    monkeypatch.setattr(packed, "fused_layer", fails_at_the_second_layer)
    loaded = load(llama, LORA)
    assert "midway" in choose_forward(loaded, CPU, 100)[1]
    assert not [module for module in loaded.module.modules() if "forward" in vars(module)]
    assert_matches_eager(llama, LORA, CPU, "plain")


def test_the_packed_forward_pass_follows_pefts_switches(llama):
    loaded, encoded = load(llama, LORA), plain.encode(llama, tiny.rows(3))
    path, _ = choose_forward(loaded, CPU, 100)
    torch.manual_seed(0)
    for weight in loaded.trained.values():
        weight.data.normal_(std=0.1)

    def loss():
        return run(path, encoded, None).losses.mean().item()

    base, adapted = plain.score(plain.load(llama), encoded)[0].item(), loss()
    assert adapted != pytest.approx(base, rel=1e-3)
    with loaded.adapter.disable_adapter():
        assert loss() == pytest.approx(base, rel=1e-5)
    assert loss() == adapted
    loaded.adapter.merge_adapter()
    assert loss() == pytest.approx(adapted, rel=1e-5)
    loaded.adapter.unmerge_adapter()
    assert loss() == pytest.approx(adapted, rel=1e-5)


@pytest.mark.parametrize("sinks", [0.5, 1, 2])
def test_a_fault_in_the_first_tokens_of_a_teacher_in_bf16(tmp_path, monkeypatch, sinks):
    """Dropped attention sinks matter most where a token sees few others."""
    folder, bf16 = tiny.save_model(tmp_path, "gpt_oss"), Device(torch.device("cpu"), "bf16")
    teacher = load_model(find_model(Model(name=str(folder))), bf16, frozen=True)
    path, reason = choose_forward(teacher, bf16, 1000)
    assert reason is None
    path.remove()

    def sinkless(*arguments, s_aux, **options):
        return packed.packed_attention(*arguments, **options)

    monkeypatch.setitem(AttentionInterface._global_mapping, packed.PACKED, sinkless)
    for layer in teacher.module.model.layers:
        layer.self_attn.sinks.fill_(sinks)
    assert "differ" in choose_forward(teacher, bf16, 1000)[1]


@pytest.mark.parametrize("family", sorted(FALL_BACK))
def test_what_check_foresees_without_weights_the_parity_check_finds_too(model_of, monkeypatch, family):
    assert known_obstacle((model := load(model_of(family))).module, 100).path == FALL_BACK[family]
    monkeypatch.setattr("truetune.model.forward.parity.known_obstacle", lambda *_: None)
    # A hybrid would pass with shared prefixes too, but its mixers would compute each for every example.
    assert choose_forward(model, CPU, 100)[0].name == FALL_BACK[family].replace("unshared", "fast")


def test_an_argument_that_our_attention_does_not_know_is_never_ignored(llama, monkeypatch):
    faint = functools.partial(packed.packed_attention, faint_bias=1e-9)
    monkeypatch.setitem(AttentionInterface._global_mapping, packed.PACKED, faint)
    path, reason = choose_forward(load(llama), CPU, 100)
    assert (path.name, reason) == ("plain", "its attention takes faint_bias, which ours doesn't know")


def test_a_job_may_refuse_a_plain_path_that_only_the_check_finds(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(_cache_assets, "HF_ASSETS_CACHE", str(tmp_path / "assets"))  # where no pass is remembered
    plant(monkeypatch, fused_linear._Linears, WEIGHT, torch.neg)
    with pytest.raises(InputError, match=r"train\.require_fast_path: this model would take the plain path.*gradient"):
        sessions.fresh(tiny.write_job(tmp_path, llama, tiny.rows(2)), "train.require_fast_path=true")


def test_a_clean_pass_is_remembered_for_that_model_and_environment_alone(tmp_path, llama, monkeypatch):
    session, checks, check = sessions.fresh(tiny.write_job(tmp_path, llama, tiny.rows(8), lora={})), [], parity._Check
    monkeypatch.setattr(parity, "_Check", lambda *arguments: checks.append(1) or check(*arguments))
    config, device = replace(session.config.trainer, pins={"model": str(tmp_path)}), session.trainer.device

    def trained(config, device):
        checks.clear()
        trainer, environment = build_trainer(config, device, {}, print)
        trainer.step(next(session.planned_steps("train")))
        return bool(checks), environment, [weight.tolist() for weight in trainer.model.trained.values()]

    first, second = trained(config, device), trained(config, device)
    assert (first[0], second[0]) == (True, False) and first[1:] == second[1:]
    assert trained(replace(config, pins={"model": "another"}), device)[0]
    assert trained(replace(config, lora=None), device)[0]
    assert trained(config, device.without(["swiglu"]))[0]

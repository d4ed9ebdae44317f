"""rsLoRA, DoRA, whole modules and patterns for targets, against PEFT in the plain loop; and AdamW's settings."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel

from tests import adapters, plain, sessions, tiny
from tests.finished import read_json
from truetune.export.trained import export_trained
from truetune.model.forward import fused_linear
from truetune.model.forward.prepared_weights import PreparedWeights

ROWS, VAL = tiny.rows(12), tiny.rows(5, "v")
TRAIN = {"batch_size": 4, "learning_rate": 0.01}
KINDS = [
    ("llama", {"use_rslora": True}),
    ("qwen2", {"use_dora": True}),  # with biases
    ("gpt2", {"use_dora": True, "use_rslora": True}),  # with transposed weights
    ("qwen2", {"modules_to_save": ["lm_head", "embed_tokens", "norm", "v_proj"]}),
]


def write_job(model, lora, **train):
    lora = None if lora is None else {"r": 4, "alpha": 6, "dropout": 0} | lora
    return tiny.write_job(Path(), model, ROWS, VAL, lora=lora, train=TRAIN | {"shuffle": False} | train)


def in_peft(session, base):
    Path("start").mkdir()
    export_trained(session.trainer.model, session.config.trainer.model, Path("start"))
    return PeftModel.from_pretrained(plain.load(base), "start", is_trainable=True)


def assert_alike(steps, expected):
    for name in ("loss", "grad_norm", "lr"):
        assert [step[name] for step in steps] == pytest.approx([step[name] for step in expected], rel=3e-4)


@pytest.mark.parametrize(("family", "lora"), KINDS)
def test_it_trains_as_peft_does_on_the_fast_path(model_of, family, lora):
    base = model_of(family)
    session = sessions.fresh(write_job(base, lora))
    model = in_peft(session, base)
    assert session.environment["path"] == "fast"
    assert torch.allclose(adapters.logits(model), adapters.logits(plain.load(base)), atol=1e-4)
    assert_alike(sessions.train(session), plain.train(model, plain.encode(base, ROWS), **TRAIN))


@pytest.mark.parametrize(("family", "lora"), [*KINDS[1:], ("llama", {"modules_to_save": ["lm_head"]})])
def test_the_adapter_and_the_merged_model_are_the_trained_one(model_of, family, lora):
    base, val = model_of(family), plain.encode(model_of(family), VAL)
    run, _ = sessions.finish(write_job(base, lora), "model.dtype=bf16")
    summary = read_json(run / "summary.json")
    attached = PeftModel.from_pretrained(plain.load(base), run / "adapter")
    assert plain.score(attached, val)[0].item() == pytest.approx(summary["final_val"]["loss"], abs=1e-4)
    assert plain.score(plain.load(run / "model"), val)[0].item() == pytest.approx(
        summary["shipped_val"]["loss"], abs=2e-4
    )
    assert read_json(run / "model/config.json").get("tie_word_embeddings") == read_json(base / "config.json").get(
        "tie_word_embeddings"
    )
    again, _ = sessions.finish(write_job(base, {}), f"model.adapter={run}", "name=again")
    assert read_json(again / "summary.json")["initial_val"] == summary["final_val"]


@pytest.mark.parametrize("saved", ["embed_tokens", "embed_tokens,lm_head"])
def test_new_tokens_go_with_whole_embeddings(model_of, saved):
    run, _ = sessions.finish(write_job(model_of("qwen2"), {"modules_to_save": saved}), "model.new_tokens=[cat]")
    loss = plain.score(plain.load(run / "model"), plain.encode(run / "model", VAL))[0].item()
    assert loss == pytest.approx(read_json(run / "summary.json")["final_val"]["loss"], abs=1e-4)


def test_dora_drops_out_as_peft_does(model_of, monkeypatch):
    session = sessions.fresh(write_job(model_of("qwen2"), {"use_dora": True, "dropout": 0.5}))
    sessions.train(session)
    layer, x = session.trainer.model.module.train().model.layers[0].self_attn.q_proj, torch.randn(1, 6, 32)
    keep = torch.rand(6, 32) < 0.5
    monkeypatch.setattr(fused_linear, "dropout_mask", lambda *_: (keep.to(torch.uint8), 0.5))
    found = fused_linear.fused_linear(layer, PreparedWeights(session.trainer.device))(x)
    layer.lora_dropout["default"].forward = lambda x: x * keep / 0.5
    assert torch.allclose(found, type(layer).forward(layer, x), atol=1e-5)


@pytest.mark.parametrize(
    ("lora", "expected"),
    [
        ({"target_modules": r".*\.1\.self_attn\.[qv]_proj"}, "1.self_attn.q_proj 1.self_attn.v_proj"),
        ({"exclude_modules": ["self_attn", "layers.0", "up_proj"]}, "1.mlp.down_proj 1.mlp.gate_proj"),
        ({"target_modules": "q_proj,o_proj", "exclude_modules": r".*(0\..*|o_proj)"}, "1.self_attn.q_proj"),
    ],
)
def test_targets_are_those_named_and_peft_finds_the_same(llama, lora, expected):
    session = sessions.fresh(write_job(llama, lora))
    for model in (session.trainer.model.module, in_peft(session, llama)):
        adapted = [name.partition("layers.")[2] for name, each in model.named_modules() if hasattr(each, "lora_A")]
        assert sorted(adapted) == expected.split()


def test_betas_warmup_ratio_and_spared_norms(model_of):
    base = model_of("qwen2")
    settings = {"betas": [0.5, 0.8], "warmup_ratio": 0.4, "weight_decay": 5, "weight_decay_on": "matrices", "epochs": 2}
    steps = sessions.train(sessions.fresh(write_job(base, None, **settings)))
    assert_alike(steps, plain.train(plain.load(base), plain.encode(base, ROWS), **TRAIN, **settings))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"lora.target_modules": "q_proj|v_proj"}, "must match a whole name, such as model.layers."),
        ({"lora.target_modules": "(q"}, "a regular expression that compiles"),
        ({"lora.exclude_modules": "qproj"}, "matches none of the targets"),
        ({"lora.exclude_modules": "layers"}, "leave nothing to adapt"),
        ({"lora.modules_to_save": "lmhead"}, "Did you mean lm_head?"),
        ({"lora.use_dora": True, "lora.target_modules": "embed_tokens"}, "is no linear layer"),
        ({"lora.use_dora": True, "lora.experts": True}, "no DoRA for stacked experts"),
        ({"train.warmup_ratio": 0.1, "train.warmup_steps": 5}, "one of the two"),
        ({"train.betas": [0.9, 1]}, "less than 1"),
    ],
)
def test_refusals(cli, llama, overrides, cause):
    overrides = [f"{key}={json.dumps(value)}" for key, value in overrides.items()]
    assert cause in cli("check", write_job(llama, {}), *overrides).refusal()

"""`model.quantize`, against PEFT on bitsandbytes' own layers; and checkpoints that are already quantised."""

import json
import math
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests import plain, sessions, tiny
from tests.finished import read_json
from truetune import compat
from truetune.export.trained import export_trained
from truetune.model.weights.quantised import quantised_layers

ROWS, VAL = tiny.rows(12), tiny.rows(5, "v")
TRAIN = {"batch_size": 4, "learning_rate": 0.01}
NF4 = "model.quantize=nf4"


def write_job(model, rows=ROWS, val=VAL, **sections):
    sections = {"lora": {"r": 4, "dropout": 0}, "train": TRAIN | {"shuffle": False}} | sections
    return tiny.write_job(Path(), model, rows, val, **sections)


def in_bitsandbytes(folder, **settings):
    compat.bitsandbytes()
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float32}
    options = {"dtype": torch.float32, "device_map": "cpu", "attn_implementation": "eager"}
    config = BitsAndBytesConfig(**settings or nf4)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, **options).train()


def loss_of(model, folder):
    return plain.score(model, plain.encode(folder, VAL))[0].item()


@pytest.mark.parametrize(
    ("family", "more", "path"),
    [("qwen2", [], "fast"), ("gpt2", [], "fast"), ("llama", ["lora.use_dora=true"], "fast"), ("bloom", [], "plain")],
)
def test_it_trains_as_peft_does_on_the_same_weights(model_of, monkeypatch, family, more, path):
    monkeypatch.setattr(
        "truetune.model.weights.quantised.CPU_PART", 1
    )  # so that a layer of over 64 rows has several parts
    base = model_of(family)
    session = sessions.fresh(write_job(base), NF4, *more)
    assert session.environment["path"] == path
    assert not [name for name, x in session.trainer.model.placement.weights.items() if "base_layer.weight" in name]
    Path("start").mkdir()
    export_trained(session.trainer.model, session.config.trainer.model, Path("start"))
    model = PeftModel.from_pretrained(in_bitsandbytes(base), "start", is_trainable=True)
    steps, expected = sessions.train(session), plain.train(model, plain.encode(base, ROWS), **TRAIN)
    for name in ("loss", "grad_norm"):
        assert [step[name] for step in steps] == pytest.approx([step[name] for step in expected], rel=2e-4)


@pytest.mark.parametrize("path", ["fast", "plain"])
def test_no_dense_weight_is_kept_for_the_backward_pass(llama, path):
    session, kept = sessions.fresh(write_job(llama), NF4, "lora.target_modules=q_proj", recorded={"path": path}), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(tuple(x.shape)) or x, lambda x: x):
        session.trainer.forward(sessions.examples(session.planned)[:1], grad_scale=1.0)
    assert kept
    assert not {(48, 32), (32, 48)} & set(kept)


@pytest.mark.parametrize(
    ("family", "more"),
    [
        (
            "llama",
            ["train.epochs=12", "model.dtype=bf16"],
        ),
        (
            "gpt2",
            ["train.epochs=12", "lora.use_dora=true", "lora.target_modules=c_attn"],
        ),
        (
            "qwen2",
            ["train.learning_rate=0", "lora.modules_to_save=v_proj"],
        ),
    ],
)
def test_the_better_merge_is_shipped(cli, model_of, family, more):
    base = model_of(family)
    run, _ = sessions.finish(write_job(base, val=None, rows=VAL), NF4, *more)
    summary = read_json(run / "summary.json")
    losses = summary["merged_val_loss"]
    assert losses["dense"] == pytest.approx(
        loss_of(PeftModel.from_pretrained(plain.load(base), run / "adapter"), base), abs=0.02
    )
    assert losses["dequantised"] == pytest.approx(summary["final_val"]["loss"], abs=0.02)
    assert losses[summary["merged_into"]] == min(losses.values()) == summary["shipped_val"]["loss"]
    note = read_json(run / "adapter/quantisation.json")
    assert loss_of(plain.load(run / "model"), base) == pytest.approx(summary["shipped_val"]["loss"], abs=3e-4)
    assert f"merged into the {summary['merged_into']} base" in (run / "model/merge.log").read_text()
    [other] = losses.keys() - {note["merge_into"]}
    (run / "adapter/quantisation.json").write_text(json.dumps(note | {"merge_into": other}))
    dtype = "bf16" if "model.dtype=bf16" in more else "fp32"
    assert (
        cli(
            "merge", "--base-model", base, "--adapters", run / "adapter", "--output", "other", "--dtype", dtype
        ).returncode
        == 0
    )
    assert loss_of(plain.load("other"), base) == pytest.approx(losses[other], abs=3e-4)


@pytest.mark.parametrize("top_k", [None, 8])
def test_a_quantised_teacher(llama, gemma, top_k):
    job = write_job(llama, lora=None, distill={"teacher": {"name": str(gemma)}, "top_k": top_k})
    dense = sessions.train(sessions.fresh(job))  # whose cache must not be taken for the other's
    steps = sessions.train(sessions.fresh(job, "distill.teacher.quantize=nf4"))
    taught = plain.distilled_from(in_bitsandbytes(gemma).dequantize(), top_k=top_k)
    expected = plain.train(plain.load(llama), plain.encode(llama, ROWS), **TRAIN, loss_of=taught)
    assert [step["loss"] for step in steps] == pytest.approx([step["loss"] for step in expected], rel=1e-3)
    assert steps[0]["loss"] != dense[0]["loss"]


def test_preference_tuning_and_task_metrics(llama):
    job = write_job(
        llama, tiny.preference_rows(8), None, preference={}, eval={"metrics": ["chrf"], "max_new_tokens": 3}
    )
    session = sessions.fresh(job, NF4, "train.epochs=2")
    losses = [step["loss"] for step in sessions.train(session)]
    assert len(quantised_layers(session.trainer.model.module)) == 14
    assert losses[-1] < losses[0] == pytest.approx(math.log(2))
    assert "val_chrf" in session.state.history[0]


def test_refusals_and_warnings(cli, llama, model_of):
    job = write_job(llama)
    assert "Add `lora: {}`" in cli("check", job, NF4, "lora=null").refusal()
    assert "can't shard weights that are quantised" in cli("check", job, NF4, "cluster.shard=true").refusal()
    assert (
        "experts stay"
        in cli("check", job, NF4, f"model.name={model_of('mixtral')}", "model.quantize_experts=false").stderr
    )
    with_config(awq := tiny.save_model(Path("awq")), {"quant_method": "awq", "bits": 4})
    assert "set model.quantize to nf4" in cli("check", job, f"model.name={awq}").refusal()


def test_check_suggests_it_for_a_model_that_does_not_fit(cli):
    config = read_json((base := tiny.save_model(Path("base"))) / "config.json")
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "head_dim": 1024}
    (base / "config.json").write_text(json.dumps(config | sizes))
    done = cli("check", write_job(base), "cluster.gpus_per_worker=1", "--memory", 12)
    assert NF4 in done.stderr
    assert "GiB" not in cli("check", "job.yaml", "cluster.gpus_per_worker=1", "--memory", 12, NF4).stderr


def with_config(folder, quantisation):
    config = read_json(folder / "config.json") | {"quantization_config": quantisation}
    (folder / "config.json").write_text(json.dumps(config))


def quantised_checkpoint(kind, folder):
    """Saves one, and returns the dense model that it stands for."""
    tiny.save_model(folder, *(["gpt_oss"] * (kind == "mxfp4")), intermediate_size=64)
    if kind in ("nf4", "int8"):
        nested = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        model = in_bitsandbytes(folder, **nested if kind == "nf4" else {"load_in_8bit": True})
        model.save_pretrained("saved")
        for name in ("config.json", "model.safetensors"):
            Path("saved", name).replace(folder / name)
        return model.dequantize(torch.float32)
    stored, expected = load_file(folder / "model.safetensors"), plain.load(folder)
    for name, weight in expected.named_parameters():
        if kind == "fp8" and name.endswith("_proj.weight"):
            stored[name] = (weight.data * 4).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = torch.full([size // 16 for size in weight.shape], 0.25)
            weight.data = stored[name].float() / 4
        elif kind == "mxfp4" and weight.ndim == 3:
            experts, inputs, outputs = stored.pop(name).shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
            stored[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
            stored[f"{name}_scales"] = torch.full(codes.shape[:3], 127 - 4, dtype=torch.uint8)
            values = torch.tensor([sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
            weight.data = (values[codes.long()] / 16).flatten(2).transpose(1, 2)
    save_file({name: each.clone() for name, each in stored.items()}, folder / "model.safetensors", {"format": "pt"})
    with_config(
        folder, {"quant_method": kind} | {"weight_block_size": [16, 16]} if kind == "fp8" else {"quant_method": kind}
    )
    return expected


@pytest.mark.parametrize(("kind", "lora"), [("nf4", "{}"), ("int8", "{}"), ("fp8", "null"), ("mxfp4", "{}")])
def test_a_quantised_checkpoint_trains_and_ships_dense(cli, kind, lora):
    expected = quantised_checkpoint(kind, base := Path("base"))
    run, _ = sessions.finish(write_job(base), f"lora={lora}")
    summary = read_json(run / "summary.json")
    assert summary["initial_val"]["loss"] == pytest.approx(loss_of(expected, base), abs=1e-3)
    assert "quantization_config" not in read_json(run / "model/config.json")
    assert loss_of(plain.load(run / "model"), base) == pytest.approx(summary["shipped_val"]["loss"], abs=1e-3)
    assert cli("verify", run).returncode == 0


def test_scales_that_transformers_would_drop_are_refused(cli):
    quantised_checkpoint("fp8", base := Path("base"))
    stored = {name.removesuffix("_inv"): x.clone() for name, x in load_file(base / "model.safetensors").items()}
    save_file(stored, base / "model.safetensors", {"format": "pt"})
    assert "can't be made dense" in cli("generate", base, "the").stderr

"""A model whose every weight is trained, as it is written."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from tests import plain, sessions, tiny
from tests.model import test_families
from truetune.export import writer
from truetune.export.shipped import validate_as_shipped
from truetune.export.trained import export_trained
from truetune.train.selection import Criterion


def export(base, *overrides):
    session = sessions.fresh(tiny.write_job(Path(), base, tiny.rows(4)), *overrides, recorded=sessions.EAGER)
    Path("saved").mkdir()
    export_trained(session.trainer.model, session.config.trainer.model, Path("saved"))
    return Path("saved")


def tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "with a vision tower"])
def test_an_untrained_model_comes_out_as_it_went_in(tmp_path, model_of, monkeypatch, family):
    monkeypatch.setattr(writer, "SHARD_BYTES", 30_000)
    is_tower = family not in tiny.FAMILIES
    base = tiny.save_with_vision_tower(tmp_path / "base") if is_tower else model_of(family, dtype=torch.bfloat16)
    saved, tokens = export(base), torch.tensor([[5, 6, 7]])
    assert len(list(saved.glob("*.safetensors"))) > 1
    torch.testing.assert_close(tensors(saved), tensors(base), rtol=0, atol=0)
    assert AutoConfig.from_pretrained(saved).dtype == AutoConfig.from_pretrained(base).dtype
    assert torch.equal(*(plain.load(each)(tokens).logits for each in (saved, base)))


def test_a_16_bit_models_fp32_tensors_and_its_licence_are_kept(tmp_path):
    base = tiny.save_model(tmp_path / "base", dtype=torch.bfloat16)
    before = tensors(base) | {"model.norm.weight": torch.linspace(6.901, 6.913, 32)}
    save_file(before, base / "model.safetensors")
    (base / "LICENSE").write_text("Do as you please.")
    saved = export(base)
    torch.testing.assert_close(tensors(saved), before, rtol=0, atol=0)
    assert (saved / "LICENSE").read_text() == "Do as you please."


def test_a_generation_config_that_transformers_would_refuse_to_save_gains_its_stop(tmp_path):
    base = tiny.save_model(tmp_path / "base")
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": 5, "temperature": 0.6}))
    saved = GenerationConfig.from_pretrained(export(base))
    assert (saved.eos_token_id, saved.temperature) == ([5, 0], GenerationConfig().temperature)


def test_a_base_that_loads_is_exported_whatever_its_files_are_called(tmp_path):
    base = tiny.save_model(tmp_path / "base")
    (base / "model.safetensors").rename(base / "model-v2.safetensors")
    config = json.loads((base / "config.json").read_text()) | {"transformers_weights": "model-v2.safetensors"}
    (base / "config.json").write_text(json.dumps(config))
    torch.testing.assert_close(plain.load(export(base)).state_dict(), plain.load(base).state_dict())


def test_code_from_another_folder_comes_with_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    base, code = tiny.save_model(tmp_path / "base"), tmp_path / "code"
    code.mkdir()
    (code / "modeling_own.py").write_text("import transformers\n\nclass Own(transformers.LlamaForCausalLM): ...\n")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(
        json.dumps(config | {"auto_map": {"AutoModelForCausalLM": "code--modeling_own.Own"}})
    )
    saved = export(base, "model.trust_remote_code=true")
    code.rename("gone")
    assert type(AutoModelForCausalLM.from_pretrained(saved, trust_remote_code=True)).__name__ == "Own"


@pytest.mark.parametrize("lora", [None, {}])
def test_the_bases_other_files_are_copied_byte_for_byte(tmp_path, lora):
    base = tiny.save_model(tmp_path / "base", dtype=torch.bfloat16)
    config = json.loads((base / "config.json").read_text())
    del config["rope_parameters"]  # as transformers 4 wrote it, and still reads it
    others = {
        "config.json": json.dumps(config | {"rope_theta": 500000.0}),
        "LICENSE.txt": "Ours.",
        "tokenizer.model": "x",
    }
    others["tokenizer_config.json"] = json.dumps(
        {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": tiny.EOS, "pad_token": tiny.EOS}
    )
    for name, text in (others | {"preprocessor_config.json": "{ }"}).items():
        (base / name).write_text(text)
    adapter, saved = test_families.export(
        sessions.fresh(tiny.write_job(tmp_path, base, tiny.rows(2), lora=lora)), tmp_path
    )
    for file in base.iterdir():
        assert file.name == "model.safetensors" or (saved / file.name).read_bytes() == file.read_bytes(), file.name
    assert not adapter or len({file.stat().st_mode for file in adapter.iterdir()}) == 1


def test_tensors_keep_the_names_and_dtypes_of_the_bases_files(tmp_path):
    """As GPT-2's own have no prefix, and some hold a tied head too."""
    base = tiny.save_model(tmp_path / "base", "gpt2")
    before = {name.removeprefix("transformer."): tensor for name, tensor in tensors(base).items()}
    before |= {"lm_head.weight": before["wte.weight"].clone(), "ln_f.bias": before["ln_f.bias"].half()}
    save_file(before, base / "model.safetensors", {"format": "pt"})
    torch.testing.assert_close(tensors(export(base)), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "stored", "overrides"),
    [
        ("llama", torch.bfloat16, ["lora.r=4"]),
        ("llama", torch.bfloat16, []),
        ("gpt2", torch.float32, ["lora.r=4", "model.dtype=bf16", "cluster.shard=true"]),
        ("mixtral", torch.float32, ["lora.experts=true", "model.dtype=fp16", "model.new_tokens=[<plan>]"]),
        ("llama", torch.bfloat16, ["model.dtype=fp32"]),
    ],
)
def test_the_shipped_figures_are_those_of_the_saved_model(tmp_path, model_of, group_of_one, family, stored, overrides):
    job = tiny.write_job(tmp_path, model_of(family, dtype=stored), tiny.rows(4), val := tiny.rows(5, "v"))
    session = sessions.fresh(job, "train.learning_rate=3e-4", *overrides)
    sessions.train(session)
    base, validation = session.config.trainer.model, partial(session.planned_steps, "val")
    saved = test_families.export(session, tmp_path)[1]
    shipped = validate_as_shipped(session.trainer, base, session.state, validation)["shipped_loss"]
    loss = plain.score(plain.load(saved), plain.encode(saved, val))[0].item()
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}.get(base.dtype, stored)
    assert {each.dtype for each in tensors(saved).values()} == {dtype} == {AutoConfig.from_pretrained(saved).dtype}
    assert shipped == pytest.approx(loss, rel=2e-6)
    assert (shipped == pytest.approx(Criterion().costs(session.state.history)[1], rel=2e-6)) == (dtype == torch.float32)


def test_a_weight_that_overflows_fp16_is_cut_to_its_largest(tmp_path):
    base = tiny.save_model(tmp_path / "base")
    (before := tensors(base))["model.norm.weight"][0] = 1e5
    save_file(before, base / "model.safetensors", {"format": "pt"})
    assert tensors(export(base, "model.dtype=fp16"))["model.norm.weight"][0] == 65504

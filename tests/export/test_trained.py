"""A model whose every weight is trained, as it is written."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from tests import bare, plain, tiny
from truetune.export import writer
from truetune.export.trained import export_trained


def export(base, *overrides):
    engine = bare.engine(tiny.write_job(Path(), base, tiny.rows(4)), *overrides, recorded=bare.EAGER)
    Path("saved").mkdir()
    export_trained(engine.trainer.model, engine.inputs.base, Path("saved"))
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
    assert (saved.eos_token_id, saved.temperature) == ([5, 0], 0.6)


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

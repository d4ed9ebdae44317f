"""A model whose every weight is trained, as it is written."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, GenerationConfig

from tests import bare, plain, tiny
from truetune.export import writer
from truetune.export.trained import export_trained


def export(base):
    engine = bare.engine(tiny.write_job(Path(), base, tiny.rows(4)), recorded=bare.EAGER)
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

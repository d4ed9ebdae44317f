import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests import plain, tiny
from truetune.engine.device import Device
from truetune.engine.model import load_network, save_adapter
from truetune.job.base_model import find_model
from truetune.job.schema import Lora, Model
from truetune.merge.adapter import merge_adapter

TOKENS = torch.arange(1, 25)[None]


def merged(folder, model, targets):
    """Saves and merges an adapter whose weights are far from zero. Returns the trained model's logits."""
    base = find_model(Model(name=str(model)))
    network = load_network(base, Lora(r=4, dropout=0, target_modules=targets), 0, Device(torch.device("cpu")))
    for weight in network.trained.values():
        weight.data.normal_(std=0.1)
    save_adapter(network.adapter, base, folder / "adapter")
    merge_adapter(base, folder / "adapter", folder / "merged")
    return network.model.eval()(TOKENS).logits


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("llama", "all-linear"),
        ("gpt2", "all-linear"),
        ("mixtral", "all-linear"),
        ("llama", "embed_tokens"),
        ("llama", "lm_head"),
        ("gpt2", "wte,lm_head,c_attn"),
        ("gemma2", "embed_tokens"),
    ],
)
def test_the_merged_model_and_the_saved_adapter_give_the_trained_logits(tmp_path, model_of, family, targets):
    model = model_of(family)
    expected = merged(tmp_path, model, targets)
    assert (plain.load(model)(TOKENS).logits - expected).abs().max() > 0.1
    for loaded in (plain.load(tmp_path / "merged"), PeftModel.from_pretrained(plain.load(model), tmp_path / "adapter")):
        torch.testing.assert_close(loaded(TOKENS).logits, expected, atol=1e-3, rtol=1e-3)
    assert not (tmp_path / "merged" / "adapter_config.json").exists()
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").pad_token == tiny.EOS


def test_a_bf16_base_is_added_to_in_fp32_and_rounded_once(tmp_path, model_of):
    model = model_of("llama", dtype=torch.bfloat16)
    merged(tmp_path, model, "q_proj")
    name = "model.layers.0.self_attn.q_proj"
    adapter = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    a, b = (adapter[f"base_model.model.{name}.lora_{side}.weight"] for side in "AB")
    expected = load_file(model / "model.safetensors")[f"{name}.weight"].float() + b @ a * (32 / 4)
    actual = load_file(tmp_path / "merged" / "model.safetensors")[f"{name}.weight"]
    assert actual.dtype == torch.bfloat16
    assert torch.equal(actual, expected.bfloat16())

"""A merged model has the logits that PEFT gives with the adapter attached."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import plain
from tests.adapters import attached, logits, save_adapter
from truetune.export import stored, trained
from truetune.export.merge.device import torch_product
from truetune.export.merge.weight_map import CONV1D_TYPES
from truetune.job.base_model import find_model
from truetune.job.schema import Lora, Model
from truetune.model.device import Device
from truetune.model.weights.loading import load_model
from truetune.storage.tensor_files import SINGLE

ALL, Q = {"target_modules": "all-linear"}, {"target_modules": ["q_proj"]}
DORA, TIE = {"use_dora": True}, {"ensure_weight_tying": True}
EMBEDDING, HEAD = {"target_modules": ["embed_tokens"]}, {"target_modules": ["lm_head"]}
BOTH_SAVED = {"modules_to_save": ["embed_tokens", "lm_head"]}
PATTERNS = {"rank_pattern": {"q_proj": 2, "^model.layers.1.mlp.up_proj": 7}, "alpha_pattern": {"layers.0.*_proj": 20}}
# The family, the settings, and whether the embedding and the head end up tied.
KINDS = {
    "plain": ("llama", ALL, True),
    "DoRA": ("llama", ALL | DORA, True),
    "DoRA with biases": ("phi", ALL | DORA, False),
    "rsLoRA and patterns": ("llama", ALL | PATTERNS | {"use_rslora": True}, True),
    "some layers": ("llama", Q | {"layers_to_transform": [1]}, True),
    "a regular expression": ("llama", {"target_modules": r".*\.0\..*[kv]_proj"}, True),
    "Conv1D": ("gpt2", ALL, True),
    "Conv1D with DoRA": ("gpt2", ALL | DORA, True),
    "Conv1D, embeddings and head": ("gpt2", {"target_modules": ["wte", "wpe", "attn.c_proj", "lm_head"]}, False),
    "a tied embedding": ("llama", EMBEDDING, False),
    "a tied head": ("llama", HEAD, False),
    "a scaled embedding with DoRA": ("gemma2", EMBEDDING | DORA, False),
    "tied on purpose": ("llama", EMBEDDING | TIE, True),
    "tied on purpose by the head": ("llama", HEAD | TIE, True),
    "all biases": ("phi", Q | {"bias": "all"}, False),
    "its own biases": ("qwen2", Q | {"bias": "lora_only", "lora_bias": True}, False),
    "saved modules": ("phi", Q | {"bias": "all", "modules_to_save": ["mlp", "final_layernorm"]}, False),
    "a saved tied head": ("llama", Q | {"modules_to_save": ["lm_head"]}, False),
    "a saved tied embedding": ("llama", Q | {"modules_to_save": ["embed_tokens"]}, False),
    "saved and tied on purpose": ("llama", Q | BOTH_SAVED | TIE, True),
    "a head with another name on disk": ("gpt_neox", ALL | {"modules_to_save": ["lm_head"]}, False),
    "grown": ("llama", Q | {"vocabulary": 330}, True),
    "grown, with a bias": ("phi", Q | {"vocabulary": 330}, False),
    "grown and saved": ("llama", Q | BOTH_SAVED | {"vocabulary": 330}, False),
    "grown, one side saved": ("llama", Q | {"modules_to_save": ["embed_tokens"], "vocabulary": 330}, False),
    "grown and adapted": ("llama", EMBEDDING | {"vocabulary": 330}, False),
    "trainable tokens": ("llama", Q | {"trainable_token_indices": [305, 3]}, True),
    "trainable new tokens": (
        "llama",
        Q | {"trainable_token_indices": {"embed_tokens": [325, 3]}, "vocabulary": 330},
        True,
    ),
    "trainable tokens of a head": ("llama", Q | {"trainable_token_indices": {"lm_head": [3]}}, False),
    "a parameter": ("llama", {"target_modules": [], "target_parameters": ["o_proj.weight"]}, True),
    "experts": ("mixtral", ALL, False),
    "saved experts": ("mixtral", Q | {"modules_to_save": ["experts"]}, False),
}


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(stored, "BLOCK", 500)


@pytest.fixture
def merge(cli):
    def merge(base, *adapters, output="merged", flags=()):
        outcome = cli(
            "merge", "--base-model", base, "--adapters", *adapters, "--output", output, "--dtype", "fp32", *flags
        )
        assert outcome.returncode == 0, outcome.stderr
        return outcome

    return merge


def assert_logits(folder, expected):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    torch.testing.assert_close(logits(model), expected, atol=1e-3, rtol=1e-3)
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_adapter(merge, model_of, kind):
    family, settings, tied = KINDS[kind]
    expected = attached(base := model_of(family), save_adapter("a", base, **settings), settings.get("vocabulary"))
    assert (logits(plain.load(base)) - expected[..., :320]).abs().max() > 0.05
    warnings = merge(base, "a").stderr
    model = assert_logits("merged", expected)
    assert model.config.tie_word_embeddings == tied
    assert ("no adapter brings a tokenizer" in warnings) if "vocabulary" in settings else "Warning" not in warnings


@pytest.mark.parametrize(
    "kinds",
    [
        ("plain", "DoRA", "DoRA"),
        ("Conv1D", "Conv1D with DoRA"),
        ("a tied head", "trainable tokens", "a tied embedding"),
        ("grown and saved", "plain", "a tied head"),
    ],
    ids=" + ".join,
)
def test_each_adapter_acts_on_the_merge_of_those_before_it(merge, model_of, kinds):
    before = base = model_of(KINDS[kinds[0]][0])
    for number, kind in enumerate(kinds):
        settings = KINDS[kind][1]
        expected = attached(
            before, save_adapter(str(number), before, seed=number, **settings), settings.get("vocabulary")
        )
        merge(base, *map(str, range(number + 1)), output=(before := Path(f"after {number}").absolute()))
        assert_logits(before, expected)


def test_a_later_adapters_whole_tensor_undoes_an_earlier_change_with_a_warning(merge, llama):
    merge(llama, save_adapter("a", llama, **EMBEDDING), output="first")
    expected = attached("first", save_adapter("b", llama, seed=1, **EMBEDDING))
    assert "replace what earlier adapters did" in merge(llama, "a", "b").stderr
    assert_logits("merged", expected)


def test_a_base_whose_files_lack_the_models_prefix(merge, model_of):
    base = shutil.copytree(model_of("gpt2"), Path("base").absolute())
    weights = {name.removeprefix("transformer."): each for name, each in load_file(base / SINGLE).items()}
    save_file(weights, base / SINGLE, {"format": "pt"})
    expected = attached(base, save_adapter("a", base, target_modules=["c_proj", "lm_head"]))
    merge(base, "a")
    assert_logits("merged", expected)


def test_shards_in_and_out(merge, llama):
    plain.load(llama).save_pretrained(base := shutil.copytree(llama, "base"), max_shard_size="20KB")
    Path(base, SINGLE).unlink(missing_ok=True)
    merge(base, save_adapter("a", llama, **ALL), flags=["--shard-gb", "0.00003"])
    assert len(list(Path("merged").glob("model-*.safetensors"))) > 2
    assert_logits("merged", attached(llama, "a"))


def test_experts_that_an_adapter_names_as_the_files_do(merge, model_of):
    base, name = model_of("mixtral"), "model.layers.1.block_sparse_moe.experts.2.w3"
    a, b = torch.randn(2, 32), torch.randn(48, 2)
    Path("a").mkdir()
    save_file(
        {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b},
        "a/adapter_model.safetensors",
    )
    Path("a/adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "target_modules": ["w3"]}))
    merge(base, "a")
    before, after = (load_file(Path(folder, SINGLE))[f"{name}.weight"] for folder in (base, "merged"))
    torch.testing.assert_close(after, before + b @ a * 4)


@pytest.mark.parametrize(
    ("family", "targets"), [("mixtral", "all-linear"), ("gpt2", "wte,lm_head,c_attn"), ("llama", "lm_head")]
)
def test_our_own_adapters_load_in_peft_and_merge(merge, model_of, family, targets):
    base = find_model(Model(name=str(model_of(family))))
    loaded = load_model(base, Device(torch.device("cpu")), Lora(r=4, dropout=0, target_modules=targets))
    for weight in loaded.trained.values():
        weight.data.normal_(std=0.1)
    trained.export_trained(loaded, base, Path("a"))
    assert "Warning" not in merge(base.folder, "a").stderr
    assert_logits("merged", expected := logits(loaded.module))
    torch.testing.assert_close(attached(base.folder, "a"), expected, atol=1e-3, rtol=1e-3)


def test_we_know_every_family_that_has_conv1d():
    sources = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    found = {path.parent.name for path in sources if re.search(rb"pytorch_utils import.*Conv1D", path.read_bytes())}
    assert found == {name.removesuffix("-gpt") for name in CONV1D_TYPES}


def test_torchs_product_is_numpys():
    left, right = np.random.default_rng(0).random((2, 5, 5), np.float32)
    np.testing.assert_allclose(torch_product("cpu")(left, right), left @ right, rtol=1e-5)

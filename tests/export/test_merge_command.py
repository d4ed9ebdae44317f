"""What `truetune merge` writes, says and refuses."""

import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from tests import chat_shapes, tiny
from tests.adapters import save_adapter
from tests.finished import read_json
from truetune.export.floats import narrow, widen

Q = "model.layers.0.self_attn.q_proj"
A, B = (f"base_model.model.{Q}.lora_{side}.weight" for side in "AB")
WEIGHTS, CONFIG = Path("a/adapter_model.safetensors"), Path("a/adapter_config.json")


@pytest.fixture
def merge(cli, llama):
    save_adapter("a", llama, target_modules=["q_proj", "up_proj"])

    def merge(*flags, base=llama, adapters=("a",)):
        return cli("merge", "--adapters", *adapters, "--base-model", base, "--output", "out", *flags)

    return merge


def edit(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))


def edit_tensors(changes):
    save_file({name: each for name, each in (load_file(WEIGHTS) | changes).items() if each is not None}, WEIGHTS)


@given(st.lists(st.floats(width=32) | st.sampled_from([1.00390625, 1.01171875]), min_size=1), st.booleans())
def test_rounding_is_torchs_but_that_it_stops_at_the_largest_number(values, brain):
    code, dtype = ("BF16", torch.bfloat16) if brain else ("F16", torch.float16)
    wide, largest = torch.tensor(values), torch.finfo(dtype).max
    rounded, overflows = narrow(wide.numpy(), code)
    np.testing.assert_array_equal(
        widen(rounded), torch.where(wide.isinf(), wide, wide.clamp(-largest, largest)).to(dtype).float()
    )
    assert overflows == sum(largest < abs(value) < np.inf for value in values)


@pytest.mark.parametrize(
    ("name", "dtype"), [(None, torch.bfloat16), ("float16", torch.float16), ("FP32", torch.float32)]
)
def test_two_adapters_are_added_in_fp32_and_rounded_once(merge, model_of, name, dtype):
    base = model_of("llama", dtype=torch.bfloat16)
    outcome = merge(*["--dtype", name] * bool(name), base=base, adapters="aa")
    before, after, factors = (
        load_file(base / "model.safetensors"),
        load_file("out/model.safetensors"),
        load_file(WEIGHTS),
    )
    update = kept = 0
    for key, weight in before.items():
        prefix = "base_model.model." + key.removesuffix("weight")
        if (a := factors.get(f"{prefix}lora_A.weight")) is None:
            assert torch.equal(after[key], weight.to(dtype))
            continue
        delta = factors[f"{prefix}lora_B.weight"].double() @ a.double() * (2 * 6 / 4)
        assert after[key].dtype == dtype
        if dtype == torch.float32:
            torch.testing.assert_close(after[key], (weight + delta).float(), rtol=0, atol=1e-6)
        else:  # one of the sum's two neighbours
            torch.testing.assert_close(after[key].double(), weight + delta, rtol=torch.finfo(dtype).eps, atol=1e-6)
        update, kept = update + delta.square().sum(), kept + ((after[key].double() - weight) * delta).sum()
    assert read_json(Path("out/merge_metadata.json"))["update_lost"] == pytest.approx(
        max(0, 1 - (kept / update).item()), abs=1e-5
    )
    assert AutoConfig.from_pretrained("out").dtype == dtype
    assert "Rounding" not in outcome.stderr


def test_an_update_that_overflows_is_refused(merge):
    edit(CONFIG, lora_alpha=1e7)
    assert "values overflow float16" in merge("--dtype", "fp16").refusal() and not Path("out").exists()
    assert merge("--dtype", "bf16").returncode == 0
    assert load_file("out/model.safetensors")[f"{Q}.weight"].abs().max() > 65504


def test_the_output_stands_alone_and_says_how_it_was_made(merge, llama):
    base = shutil.copytree(llama, Path("base"))
    shutil.copy(CONFIG, base)
    (base / "generation_config.json").unlink()
    (base / "chat_template.jinja").write_text(chat_shapes.CHATML)
    Path("out").mkdir()
    outcome = merge(base=base)
    assert f'Warning: a was made for "{llama}", not ' in outcome.stderr
    tokenizer = AutoTokenizer.from_pretrained("out")
    assert (tokenizer.pad_token, tokenizer.chat_template) == (tiny.EOS, chat_shapes.CHATML)
    assert GenerationConfig.from_pretrained("out").eos_token_id == 0

    def sha256(path):
        return hashlib.sha256(path.read_bytes()).hexdigest()

    made, log = read_json(Path("out/merge_metadata.json")), Path("out/merge.log").read_text()
    files = {path.name: sha256(path) for path in Path("out").iterdir() if not path.name.startswith("merge")}
    assert made["output_sha256"] == files
    assert CONFIG.name not in files
    assert made["input_sha256"]["base_model"]["model.safetensors"] == sha256(base / "model.safetensors")
    assert made["input_sha256"]["adapters"] == [{path.name: sha256(path) for path in (CONFIG, WEIGHTS)}]
    assert (made["base_model"], made["adapters_merged"], made["adapter_count"], made["dtype"]) == (
        "base",
        ["a"],
        1,
        "bfloat16",
    )
    count = sum(each.numel() for each in load_file(base / "model.safetensors").values())
    for text in (log, outcome.stdout):
        assert "rank 4, alpha 6\n  modules: q_proj (2), up_proj (2)\n" in text
        assert f"parameters: {count:,} in bfloat16\nsize on disk: " in text
    assert sorted(path.name for path in Path().iterdir()) == ["a", "base", "out"]


def test_an_adapters_tokenizer_is_kept_and_a_plain_merge_imports_no_torch(merge, llama):
    (tokenizer := chat_shapes.tokenizer(chat_shapes.QWEN)).pad_token = "<s>"
    tokenizer.save_pretrained("a")
    program = "import sys; sys.modules.update(torch=None, transformers=None, mlflow=None); import truetune.__main__"
    flags = ["--base-model", llama, "--adapters=a", "a", "--output", "out", "--device-map", "cpu"]
    subprocess.run([sys.executable, "-c", program, "merge", *flags], check=True)
    saved = AutoTokenizer.from_pretrained("out")
    assert (saved.pad_token, saved.chat_template, len(saved)) == ("<s>", chat_shapes.QWEN, len(tokenizer))


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        *(
            ({"init_lora_weights": name}, {}, "trained on a changed base")
            for name in ("pissa_niter_4", "olora", "loftq", "corda")
        ),
        ({"alora_invocation_tokens": [1]}, {}, "acts only after its invocation tokens"),
        ({"layer_replication": [[0, 2]]}, {}, "adds layers"),
        ({"use_qalora": True}, {}, '"use_qalora" is set'),
        ({"peft_type": None, "fine_tune_type": "lora"}, {}, "is an MLX adapter"),
        ({"peft_type": "IA3"}, {}, "only LoRA adapters"),
        ({"r": 8}, {}, "has the shape [4, 32], but the base and the adapter's config call for [8, 32]"),
        ({"r": "many"}, {}, 'r is "many"'),
        ({"rank_pattern": {"(": 2}}, {}, "no regular expression"),
        ({"use_dora": True}, {}, "lacks lora_magnitude_vector"),
        ({"target_modules": ["q_proj"]}, {}, "its config doesn't target"),
        ({}, {B: None}, "lacks lora_B.weight"),
        ({}, {B: torch.ones(31, 4)}, "call for [32, 4]"),
        ({}, {B: torch.full((32, 4), torch.nan)}, "holds NaN"),
        (
            {},
            {A.replace(".0.", ".7."): torch.ones(4, 32), B.replace(".0.", ".7."): torch.ones(32, 4)},
            "finds no place",
        ),
        ({}, {"base_model.model.score.weight": torch.ones(2, 32)}, 'the base has no "score.weight"'),
        ({}, {B.replace("weight", "bias"): torch.ones(32)}, "has none to add it to"),
        ({"modules_to_save": ["lm_head"]}, {"base_model.model.lm_head.weight": torch.ones(330, 32)}, "but not in both"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused_before_anything_is_written(merge, config, tensors, cause):
    edit(CONFIG, **config)
    edit_tensors(tensors)
    assert cause in merge().refusal()
    assert list(Path().iterdir()) == [Path("a")]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--dtype", "int8"], "Use one of fp32, fp16, bf16, float32"),
        (["--device-map", "cuda:99"], "there is no cuda:99"),
        (["--device-map", "tpu"], "Use auto, cpu"),
        (["--adapters", "./no/such/one"], '--adapters: "./no/such/one" is neither a folder nor'),
        (["--adapters", "."], "has no adapter_config.json"),
        (["--base-model", "./no/such/one"], '--base-model: "./no/such/one" is neither'),
        (["--base-model", "a"], "has no config.json"),
        (["--output", "./a/"], "is one of the inputs"),
        (["--output", "."], "already holds something"),
        (["--output", f"{CONFIG}/x"], "is a file or is read-only"),
        (["--mlflow", "sqlite:///x.db"], "Add --registered-model"),
        (["--registered-model", "a/b"], "has no / or :"),
    ],
)
def test_a_wrong_flag_is_refused(merge, flags, cause):
    assert cause in merge(*flags).refusal()
    assert list(Path().iterdir()) == [Path("a")]


def test_no_pickle_and_no_remote_code_runs_unasked(merge, llama):
    base = shutil.copytree(llama, Path("base"))
    (base / "own.py").write_text(
        "from pathlib import Path\nfrom transformers import LlamaConfig, LlamaForCausalLM\nPath('ran').touch()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    edit(
        base / "config.json",
        model_type="own",
        auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
    )
    assert "pass --trust-remote-code" in merge(base=base).refusal()
    assert not Path("ran").exists()
    assert merge("--trust-remote-code", base=base).returncode == 0
    assert Path("out/own.py").exists()
    WEIGHTS.rename("a/adapter_model.bin")
    assert "is never loaded" in merge("--output", "other").refusal()


def test_damaged_or_quantised_files_are_refused(merge, llama):
    base = shutil.copytree(llama, Path("base"))
    edit(base / "config.json", quantization_config={"bits": 4})
    assert "is quantised" in merge(base=base).refusal()
    WEIGHTS.write_bytes(WEIGHTS.read_bytes()[:-1])
    assert "can't be read as safetensors" in merge().refusal()


def test_a_later_adapter_takes_neither_tokens_nor_the_template_away(merge, llama):
    (base := shutil.copytree(llama, Path("base"))).joinpath("chat_template.jinja").write_text(chat_shapes.CHATML)
    tiny.tokenizer().save_pretrained(shutil.copytree("a", "b"))
    (grown := tiny.tokenizer()).add_tokens([f"<{n}>" for n in range(30)])
    grown.save_pretrained("a")
    assert "but the model has embeddings for 320" in merge(base=base, adapters="ab").stderr
    saved = AutoTokenizer.from_pretrained("out")
    assert (len(saved), saved.chat_template) == (len(grown), chat_shapes.CHATML)


def test_a_deeper_base_gets_a_warning(merge, model_of):
    assert "nothing for 2 of the modules that it targets" in merge(base=model_of("llama", num_hidden_layers=3)).stderr


def test_a_merge_that_cannot_finish_leaves_nothing(merge, llama):
    with FileLock(".out.lock"):
        assert "another merge is writing" in merge().refusal()
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000)); import truetune.__main__"
    tiny.tokenizer().save_pretrained("a")
    edit(Path("a/tokenizer_config.json"), pad_token=tiny.EOS)
    flags = ["--base-model", llama, "--adapters", "a", "--output", "out"]
    done = subprocess.run([sys.executable, "-c", limit, "merge", *flags], capture_output=True, text=True)
    assert (done.returncode, "File too large" in done.stderr) == (1, True)
    assert list(Path().iterdir()) == [Path("a")]

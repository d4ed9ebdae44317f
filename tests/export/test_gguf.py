"""`truetune export`, against the real llama.cpp."""

import json
import shutil
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from tokenizers.processors import TemplateProcessing
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from tests import chat_shapes, llama_cpp, plain, sessions, tiny
from tests.finished import mlflow_runs, read_json

AWKWARD = [
    "I'M sure it's McCoy's:  12345 + 6.70e3 = $1,000!\n\n/ (the cat)",
    "  leading, trailing  \t\r\n\n",
    "naïve café, 日本語, مرحبا and 👩‍👩‍👧 \u00a0\u2028",
    'def f(x):\n    return {"a": [x ** 2]}  # 100%',
    f"the{tiny.EOS} dog",
]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 1e4}
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0, 2.0, 3.0, 4.0], "long_factor": [5.0] * 4}
GEMMA = {"query_pre_attn_scalar": 8, "sliding_window": 5}
TEXT_MODEL = tiny.GROUPED | {"model_type": "llama", "vocab_size": tiny.VOCABULARY, "pad_token_id": 0}
MODELS = {
    "llama": ("llama", {"attention_bias": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 16}, "head_dim": 16}),
    "yarn": (
        "qwen2",
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 4.0,
                "original_max_position_embeddings": 64,
            },
            "max_position_embeddings": 256,
        },
    ),
    "longrope": ("phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 256}),
    "mistral": ("mistral", {"sliding_window": 256}),
    "gemma2": ("gemma2", GEMMA),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 6, "layer_types": None, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "qwen3_moe": (
        "qwen3_moe",
        {"norm_topk_prob": True, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    ),
    "granite": ("granite", {"embedding_multiplier": 3, "residual_multiplier": 0.5}),
} | {family: (family, {}) for family in ("mixtral", "qwen2", "qwen3", "phi3", "olmo2", "gpt2")}


def export(cli, model, *flags):
    done = cli("export", model, "--gguf", "out/model.gguf", *flags)
    assert done.returncode == 0, done.stderr
    return Path("out/model.gguf")


def error_of(post, model):
    """The largest difference among the likeliest tokens' log-probabilities."""
    prompt = list(range(40, 70))
    answer = post("completion", prompt=prompt, n_predict=1, n_probs=20, temperature=0)
    expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    return max(
        abs(x["logprob"] - expected[x["id"]].item()) for x in answer["completion_probabilities"][0]["top_logprobs"]
    )


def ascii_only(folder):
    """The server says nothing of a token that is half a character, so the tiny models must not choose one."""
    tokenizer = Tokenizer(
        models.BPE({tiny.EOS: 0} | {f"t{n}": n for n in range(1, 318)} | {"t": 318, "1": 319}, [("t", "1")])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=tiny.EOS).save_pretrained(folder)
    return folder


@llama_cpp.needed
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_computes_each_family_as_transformers_does(cli, name):
    folder = ascii_only(tiny.save_model(Path("model"), MODELS[name][0], **MODELS[name][1]))
    with llama_cpp.serving(export(cli, folder, "--type", "f32")) as post:
        assert error_of(post, plain.load(folder)) < 0.01


@llama_cpp.needed
@pytest.mark.parametrize(("type", "most"), [("f16", 0.02), ("bf16", 0.1), ("q8_0", 0.1), ("q4_k_m", 1)])
def test_each_type(cli, type, most):
    folder = ascii_only(
        tiny.save_model(Path("model"), spread=0.03, hidden_size=256, intermediate_size=256, head_dim=64)
    )
    file = export(cli, folder, "--type", type)
    stored = {each.name: each.tensor_type.name for each in gguf.GGUFReader(file).tensors}
    assert (stored["blk.0.attn_q.weight"], stored["output_norm.weight"]) == (type.upper().removesuffix("_M"), "F32")
    with llama_cpp.serving(file) as post:
        assert error_of(post, plain.load(folder)) < most


def trained_tokenizer(kind):
    words = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    lower, upper = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    ending, rest = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    pattern = {
        "qwen2": f"{ending}|{words % ''}",
        "llama-bpe": f"{ending}|{words % '{1,3}'}",
        "tekken": rf"{upper}*{lower}+|{upper}+{lower}*|\p{{N}}{rest}",
        "gpt-4o": rf"{upper}*{lower}+{ending}?|{upper}+{lower}*{ending}?|\p{{N}}{{1,3}}{rest}",
    }.get(kind)
    backend, options = (
        Tokenizer(models.BPE(byte_fallback=kind == "default", ignore_merges=kind in ("llama-bpe", "tekken"))),
        {},
    )
    special = [tiny.EOS]
    if kind == "default":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        special, options = [*special, *(f"<0x{byte:02X}>" for byte in range(256))], {"limit_alphabet": 30}
    else:
        first = (
            [pre_tokenizers.Split(Regex(pattern), "isolated")]
            if pattern
            else [pre_tokenizers.Digits(True)] * (kind == "smollm")
        )
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [*first, pre_tokenizers.ByteLevel(False, use_regex=not pattern)]
        )
        backend.decoder, options = decoders.ByteLevel(), {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    backend.train_from_iterator(AWKWARD[:4] * 3, trainers.BpeTrainer(vocab_size=380, special_tokens=special, **options))
    spec = json.loads(backend.to_str())
    backend = Tokenizer.from_str(json.dumps(spec | {"added_tokens": spec["added_tokens"][:1]}))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=tiny.EOS)


@llama_cpp.needed
@pytest.mark.parametrize("kind", ["gpt-2", "smollm", "qwen2", "llama-bpe", "tekken", "gpt-4o", "default"])
def test_llama_cpp_tokenises_as_the_original_does(cli, kind):
    (tokenizer := trained_tokenizer(kind)).save_pretrained(folder := tiny.save_model(Path("model"), vocab_size=384))
    file = export(cli, folder)
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.pre"].contents() == kind
    with llama_cpp.serving(file) as post:
        for text in AWKWARD:
            assert post("tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode(text)


@llama_cpp.needed
def test_a_chat_run_keeps_its_template_its_new_token_and_its_stop(cli):
    base = tiny.save_model(Path("base"), spread=0.02, vocab_size=340)
    chat_shapes.tokenizer(None).save_pretrained(base)
    rows = [
        tiny.chat_row(f"c{n}", chat_shapes.user(word), chat_shapes.assistant("<sure> cat"))
        for n, word in enumerate(tiny.WORDS[:4])
    ]
    Path("mine.jinja").write_text(chat_shapes.CHATML)
    job = tiny.write_job(Path(), base, rows, train={"epochs": 40, "learning_rate": 0.02})
    run, _ = sessions.finish(job, "model.chat_template=mine.jinja", "model.new_tokens=[<sure>]")
    tokenizer, asked = AutoTokenizer.from_pretrained(run / "model"), [chat_shapes.user("red")]
    with llama_cpp.serving(export(cli, run, "--type", "f16")) as post:
        prompt = post("apply-template", messages=asked)["prompt"]
        assert prompt == tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
        answer = post("completion", prompt=prompt, n_predict=20, temperature=0, return_tokens=True)
    assert (answer["tokens"], answer["stop_type"]) == (tokenizer.encode("<sure> cat<|im_end|>"), "eos")
    assert answer["content"] == "<sure> cat"
    assert 'PARAMETER stop "<|im_end|>"' in Path("out/Modelfile").read_text()


@llama_cpp.needed
@pytest.mark.slow
def test_the_demos_base_answers_alike(cli):
    name = "HuggingFaceTB/SmolLM2-135M"
    tokenizer, model = AutoTokenizer.from_pretrained(name), plain.load(name)
    with llama_cpp.serving(export(cli, name, "--type", "f16")) as post:
        for text in AWKWARD:
            assert post("tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode(text)
        prompt = "The capital of France is"
        answer = post("completion", prompt=prompt, n_predict=16, temperature=0, return_tokens=True)
    assert answer["tokens"] == plain.generate(model, tokenizer.encode(prompt), 16, [0])


@pytest.mark.parametrize("writes_bos", [True, False])
def test_a_chat_gets_a_bos_only_if_its_template_writes_one(cli, writes_bos):
    tokenizer = chat_shapes.tokenizer("{{ bos_token }}" * writes_bos + chat_shapes.CHATML)
    tokenizer.bos_token = tiny.EOS
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{tiny.EOS} $A", special_tokens=[(tiny.EOS, 0)])
    tokenizer.save_pretrained(folder := tiny.save_model(Path("model"), vocab_size=340))
    assert gguf.GGUFReader(export(cli, folder)).fields["tokenizer.ggml.add_bos_token"].contents() is writes_bos


@llama_cpp.needed
def test_smolvlms_text_model_is_exported_without_its_tower(cli):
    vision = tiny.SIZE | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    config = AutoConfig.for_model("idefics3", text_config=TEXT_MODEL, vision_config=vision, pad_token_id=0)
    (model := AutoModelForImageTextToText.from_config(config)).save_pretrained("model")
    ascii_only("model")
    with llama_cpp.serving(export(cli, "model", "--type", "f32")) as post:
        assert error_of(post, model) < 0.01


def test_check_refuses_a_model_with_a_tensor_that_the_file_has_no_place_for(cli):
    config = AutoConfig.for_model("fuyu", text_config=TEXT_MODEL, hidden_size=32)  # around a Llama
    AutoModelForCausalLM.from_config(config).save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    job = tiny.write_job(Path(), Path("model"), tiny.rows(4))
    assert "has no tensor for its" in cli("check", job, "export={}").refusal()


def test_a_tensor_that_transformers_ignores_is_left_out(cli, llama):
    expected, folder = export(cli, llama).read_bytes(), shutil.copytree(llama, Path(llama.name))
    save_file(load_file(folder / "model.safetensors") | {"mtp.0.weight": torch.ones(2)}, folder / "model.safetensors")
    assert export(cli, folder, "--overwrite").read_bytes() == expected


def test_a_job_can_ask_for_the_file_once_it_has_finished_too(cli, llama, store):
    job = tiny.write_job(Path(), llama, tiny.rows(4), lora={}, mlflow={"tracking_uri": store})
    run, _ = sessions.finish(job)
    assert cli("train", job, "export.gguf=f16").returncode == 0
    pin = read_json(run / "run.json")["outputs"]["gguf"]["model.gguf"]
    [tracked] = mlflow_runs(run)
    assert tracked.data.tags["truetune.gguf.sha256"] == pin
    logged = Path(tracked.info.artifact_uri.removeprefix("file://"), "gguf/model.gguf")
    assert logged.read_bytes() == export(cli, run, "--type=f16").read_bytes()
    assert "{{ .Prompt }}" in (run / "gguf/Modelfile").read_text()
    (run / "gguf/mine.txt").touch()
    assert 'holds "mine.txt"' in cli("train", job, "export.gguf=bf16").stderr
    (run / "gguf/mine.txt").unlink()
    cli("train", job, "export.gguf=bf16")  # of the same size
    assert logged.read_bytes() == (run / "gguf/model.gguf").read_bytes() != Path("out/model.gguf").read_bytes()
    (run / "gguf/model.gguf").write_text("damaged")
    assert "model.gguf has changed" in cli("verify", run).stderr


def test_refusals_write_nothing_and_lose_nothing(cli, llama, gemma, model_of, monkeypatch):
    assert 'its architecture is "bloom"' in cli("export", model_of("bloom"), "--gguf", "out/a.gguf").refusal()
    assert "its query_pre_attn_scalar is 4" in cli("export", gemma, "--gguf", "out/a.gguf").refusal()
    assert "there is no type" in cli("export", llama, "--gguf", "out/a.gguf", "--type", "q9").refusal()
    job = tiny.write_job(Path(), model_of("bloom"), tiny.rows(4))
    assert "export.gguf: " in cli("check", job, "export={}").refusal()
    monkeypatch.setenv("PATH", "")
    assert "needs llama-quantize" in cli("export", llama, "--gguf", "out/a.gguf", "--type", "q4_k_m").refusal()
    assert not Path("out").exists()
    Path("out").mkdir()
    Path("out/Modelfile").write_text("FROM mine")
    export(cli, llama)
    export(cli, llama, "--overwrite")
    assert sorted(path.name for path in Path("out").iterdir()) == ["Modelfile", "model.Modelfile", "model.gguf"]
    assert Path("out/Modelfile").read_text() == "FROM mine"
    Path("out/model.gguf").unlink()
    Path("out/model.Modelfile").write_text(Path("out/model.Modelfile").read_text() + "SYSTEM mine")
    assert "model.Modelfile is already there" in cli("export", llama, "--gguf", "out/model.gguf").refusal()
    assert not Path("out/model.gguf").exists()


def test_only_the_same_export_is_replaced_unasked(cli, llama):
    command, file, modelfile = ("export", llama, "--gguf=model.gguf"), Path("model.gguf"), Path("Modelfile")
    assert [cli(*command).returncode for _ in range(2)] == [0, 0]
    weights, ours = file.read_bytes(), modelfile.read_text()
    assert "model.gguf is already there" in cli(*command, "--type=f16").refusal()
    file.write_bytes(other := weights[:-1] + bytes([weights[-1] ^ 1]))
    modelfile.write_text(edited := ours + "SYSTEM mine\n")
    assert "model.gguf is already there" in cli(*command).refusal()
    assert (file.read_bytes(), Path("model.Modelfile").exists()) == (other, False)
    assert "--file model.Modelfile" in cli(*command, "--force").stdout
    assert (file.read_bytes(), modelfile.read_text()) == (weights, edited)
    assert (cli(*command, "--overwrite").returncode, modelfile.read_text()) == (0, ours)

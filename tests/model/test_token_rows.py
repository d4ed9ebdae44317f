"""`model.new_tokens`, and the stop tokens that a base has never seen."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from tests import chat_shapes, families, plain, sessions, tiny
from tests.chat_shapes import assistant, user
from tests.model.test_families import TRAIN, export, with_adapter
from truetune.export.trained import export_trained
from truetune.model.device import Device

TOKENS = len(tiny.tokenizer())
NEW = ["<plan>", "</plan>"]
ROWS = [row | {"target": f"<plan>{row['target']}</plan>"} for row in tiny.rows(4)]
LORA = {"r": 2, "dropout": 0}


def session_of(tmp_path, base, lora, *overrides, **options):
    sections = {"lora": lora, "train": TRAIN | {"shuffle": False}}
    job = tiny.write_job(tmp_path, base, ROWS, **sections)
    return sessions.fresh(job, f"model.new_tokens={json.dumps(NEW)}", *overrides, **options)


def grown(base, family):
    model = families.load(base, family)
    if len(model.get_input_embeddings().weight) < TOKENS + 2:
        model.resize_token_embeddings(TOKENS + 2)
        if (bias := model.get_output_embeddings().bias) is not None:
            bias.data[-2:] = 0
    return model


@pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "every weight"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("qwen3", {}), ("qwen3", {"vocab_size": 384}), ("phi", {}), ("gemma3", {})],
    ids=["tied", "untied", "spare rows", "a bias", "scaled, with a tower"],
)
def test_their_rows_are_trained_and_saved(tmp_path, family, settings, lora):
    base = families.save_model(tmp_path / "base", family, **{"vocab_size": TOKENS} | settings)
    session = session_of(tmp_path, base, lora)
    (start := tmp_path / "start").mkdir()
    export_trained(session.trainer.model, session.config.trainer.model, start)
    model = with_adapter(grown(base, family), start) if lora else families.load(start, family)
    examples, before = plain.encode(start, ROWS), model.get_input_embeddings().weight.detach().clone()
    assert examples[0][0][examples[0][1]] == TOKENS
    if not settings:
        torch.testing.assert_close(before[-1], before[:-2].mean(0))
    for step, expected in zip(sessions.train(session), plain.train(model, examples, **TRAIN), strict=True):
        assert {name: step[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    saved = families.load(folder := export(session, tmp_path)[1], family)
    assert (session.environment["path"], len(AutoTokenizer.from_pretrained(folder))) == ("fast", TOKENS + 2)
    torch.testing.assert_close(*(plain.supervised_logits(each, examples) for each in (saved, model)), rtol=0, atol=1e-3)
    if lora:
        assert (saved.get_input_embeddings().weight != before).any(1).nonzero().flatten().tolist() == [
            TOKENS,
            TOKENS + 1,
        ]


@pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "every weight"])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_sharding_changes_no_byte(tmp_path, model_of, group_of_one, family, lora):
    saved = []
    for shard in (False, True):
        session = session_of(tmp_path, model_of(family, vocab_size=TOKENS), lora, f"cluster.shard={shard}")
        sessions.train(session)
        (folder := tmp_path / str(shard)).mkdir()
        saved.append((export(session, folder)[1] / "model.safetensors").read_bytes())
    assert saved[0] == saved[1]


def test_in_bf16_the_rows_are_fp32_and_the_path_is_fast(tmp_path, model_of):
    session = session_of(tmp_path, model_of("qwen3", spread=0.05), LORA, device=Device(torch.device("cpu"), "bf16"))
    assert sessions.train(session) and session.environment["path"] == "fast"
    assert {weight.dtype for weight in session.trainer.model.trained.values()} == {torch.float32}


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("model.new_tokens=[a,a]", "each token once"), ("lora.target_modules=[lm_head]", "can't adapt the embedding")],
)
def test_refusals(cli, tmp_path, llama, setting, cause):
    job = tiny.write_job(tmp_path, llama, ROWS, lora={})
    assert cause in cli("check", job, "model.new_tokens=[<plan>]", setting).refusal()


def test_a_stop_token_that_the_base_does_not_stop_on_is_trained(cli, tmp_path):
    base = tiny.save_model(tmp_path / "base", vocab_size=340)
    (tokenizer := chat_shapes.tokenizer(chat_shapes.CHATML)).save_pretrained(base)
    job, stop = tiny.write_job(tmp_path, base, [chat_shapes.row("a", user("a"), assistant("b"))], lora={}), "<|im_end|>"
    assert f'"{stop}", which the base model doesn\'t stop on' in cli("check", job).stderr
    assert sessions.fresh(job).config.trainer.model.trained_tokens == (tokenizer.convert_tokens_to_ids(stop),)
    assert "name its head" in cli("check", job, "lora.target_modules=[q_proj,embed_tokens]").refusal()
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": tokenizer.convert_tokens_to_ids([stop])}))
    assert sessions.fresh(job).config.trainer.model.trained_tokens == ()


def test_a_template_and_its_messages_may_use_new_tokens(cli, tmp_path, llama):
    job = tiny.write_job(tmp_path, llama, [chat_shapes.row("a", user("a"), assistant("<plan>b"))], lora={})
    assert "model.new_tokens" in cli("check", job, "model.chat_template=chatml").refusal()
    said = cli("check", job, "model.chat_template=chatml", "model.new_tokens=[<|im_start|>,<|im_end|>,<plan>]")
    assert "⟦<plan>b<|im_end|>⟧" in said.stdout


def test_embeddings_for_each_layer_cannot_grow(cli, tmp_path):
    job = tiny.write_job(tmp_path, families.save_model(tmp_path / "base", "gemma4_text", vocab_size=TOKENS), ROWS)
    assert "an embedding for each layer" in cli("check", job, "model.new_tokens=[<plan>]").refusal()

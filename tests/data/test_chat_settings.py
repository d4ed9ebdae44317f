"""A template's arguments, a borrowed template, and the weights of a run from an earlier release."""

import json

import pytest
from transformers import AutoTokenizer

from tests import chat_shapes, sessions, tiny
from tests.chat_shapes import CHATML, QWEN, assistant, row, user
from tests.model.test_families import export
from truetune.job.file import load_job
from truetune.preflight.inputs import check_inputs

SWITCHED = QWEN + "{{ '<think>\n\n</think>\n\n' if add_generation_prompt and enable_thinking is false }}{{ note }}"
TURNS = [user("a"), assistant("b"), user("c"), assistant("d")]


def model_with(folder, template):
    chat_shapes.tokenizer(template).save_pretrained(tiny.save_model(folder, vocab_size=340))
    return folder


def answers(planned):
    return [planned.info.tokenizer.backend.decode(each.targets, False) for each in sessions.examples(planned)]


@pytest.mark.parametrize("lora", [{}, None])
def test_arguments_are_trained_with_and_saved(tmp_path, lora):
    job = tiny.write_job(tmp_path, model_with(tmp_path / "base", SWITCHED), [row("a", *TURNS[:2])], lora=lora)
    assert answers(sessions.plan(job)) == ["<think>\n\n</think>\n\nb<|im_end|>"]
    session = sessions.fresh(job, "model.chat_template_kwargs.enable_thinking=false")
    assert answers(session.planned) == ["b<|im_end|>"]
    saved = AutoTokenizer.from_pretrained(export(session, tmp_path)[1])
    options = {"add_generation_prompt": True, "tokenize": False}
    assert saved.apply_chat_template(TURNS[:1], **options).endswith("</think>\n\n")
    assert saved.apply_chat_template(TURNS[:1], **options, enable_thinking=True).endswith("assistant\n")


def test_an_arguments_text_stays_text(tmp_path):
    text = '") %}{{ 1 + 1 }}\\n\n é {#'
    job = tiny.write_job(tmp_path, model_with(tmp_path / "base", "{{ note }}" + CHATML), [row("a", *TURNS[:2])])
    settings = json.loads(job.read_text())
    settings["model"]["chat_template_kwargs"] = {"note": text}
    job.write_text(json.dumps(settings))
    assert check_inputs(load_job(job), job).model_info().tokenizer.template.render(TURNS).startswith(text + "<|im_")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("chat_template_kwargs.enable_thinkin=false", "Did you mean enable_thinking?"),
        ("chat_template_kwargs.messages=a", "a template's own arguments"),
        ("chat_template=nobody/nothing", 'model.chat_template: "nobody/nothing"'),
    ],
)
def test_refusals(cli, tmp_path, setting, cause):
    job = tiny.write_job(tmp_path, model_with(tmp_path / "base", SWITCHED), [row("a", *TURNS)])
    assert cause in cli("check", job, f"model.{setting}").refusal()


def test_another_models_template_is_borrowed(cli, tmp_path, llama):
    job = tiny.write_job(tmp_path, model_with(tmp_path / "base", None), [row("a", *TURNS)])
    lender = model_with(tmp_path / "lender", chat_shapes.GEMMA)
    assert answers(sessions.plan(job, f"model.chat_template={lender}")) == ["b<end_of_turn>d<end_of_turn>"]
    assert "has no chat template" in cli("check", job, f"model.chat_template={llama}").refusal()


def test_a_stopped_run_of_0_2_trains_the_weights_that_it_began_with_under_todays_masks(tmp_path):
    job = tiny.write_job(tmp_path, model_with(tmp_path / "base", QWEN), [row("a", *TURNS)], lora={})
    new = sessions.fresh(job)
    assert len(answers(new.planned)) == 2 and new.config.trainer.model.trained_tokens
    sessions.begin_as_release_0_2(job)
    old = sessions.begin(job)
    assert (answers(old.planned), old.config.trainer.model.trained_tokens) == (answers(new.planned), ())


def test_a_template_that_only_the_processor_has_is_used_and_saved(tmp_path):
    base = model_with(tmp_path / "base", None)
    (base / "chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    session = sessions.fresh(tiny.write_job(tmp_path, base, [row("a", *TURNS)]))
    assert AutoTokenizer.from_pretrained(export(session, tmp_path)[1]).chat_template == CHATML

"""A run's model on vLLM's own server, asked through OpenAI's client as the manual says."""

import json
from functools import partial
from pathlib import Path

import openai
import pytest
from transformers import AutoTokenizer

from tests import sessions, tiny
from tests.chat_shapes import assistant, user
from tests.prompted import KINDS, TEXT, TOOLS, chats
from tests.vllm_server import PROGRAM, vllm_server

WORDS = tiny.WORDS[:4]


@pytest.mark.parametrize("kind", KINDS)
def test_the_exported_template_gives_a_bare_question_the_tokens_of_training(cli, prompted, kind):
    run = prompted(kind)
    assert cli("export", run.folder, "--chat-template=it.jinja").returncode == 0
    tokenizer, template = AutoTokenizer.from_pretrained(run.folder / "model"), Path("it.jinja").read_bytes().decode()
    rendered = tokenizer.apply_chat_template([user(TEXT)], chat_template=template, add_generation_prompt=True)
    assert rendered["input_ids"] == run.prompt


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_named_templates_become_one_that_chooses_alike(cli, tools):
    tokenizer = AutoTokenizer.from_pretrained(model := tiny.save_model(Path("model")))
    tokenizer.chat_template = {"default": "\n{{ messages[0].content }}\n  ", "tool_use": " {{ tools | length }}!\n\n"}
    tokenizer.save_pretrained(model)
    assert cli("export", model, "--chat-template=it.jinja").returncode == 0
    render = partial(tokenizer.apply_chat_template, [user(TEXT)], tools=tools, tokenize=False)
    assert render(chat_template=Path("it.jinja").read_text()) == render()


def test_refusals_write_nothing(cli, llama, prompted):
    Path("mine.jinja").write_text("mine")
    assert "--overwrite" in cli("export", prompted("pairs").folder, "--chat-template=mine.jinja").refusal()
    assert "has no chat template" in cli("export", llama, "--chat-template=it.jinja").refusal()
    assert "--gguf FILE or --chat-template FILE" in cli("export", llama).refusal()
    assert {path.name: path.read_text() for path in Path().glob("*.jinja")} == {"mine.jinja": "mine"}


@pytest.mark.skipif(not PROGRAM, reason="TRUETUNE_TEST_VLLM names no program")
def test_a_bare_question_gets_the_tokens_of_training_and_the_answer_of_eval(cli, agent):
    rows = [chats([f"Say {word}"], "Be brief.", assistant(f"{word} {word}"))[0] | {"id": word} for word in WORDS]
    train = {"batch_size": 4, "epochs": 100, "learning_rate": 0.005, "eval_every": 100}
    job = tiny.write_job(Path(), agent, rows, train=train, data={"prompt_template": "Say {text}"})
    first = sessions.examples(sessions.plan(job))[0]
    run, _ = sessions.finish(job)
    assert cli("eval", run, "--data=train.jsonl", "--metric=exact_match", "--output=ours.jsonl").returncode == 0
    ours = [json.loads(line)["answer"] for line in Path("ours.jsonl").read_text().splitlines()]
    assert len(set(ours)) > 1

    flags = cli("export", run, "--chat-template=it.jinja").stdout.partition("flags: ")[2].split()
    with vllm_server(model := run.resolve() / "model", flags) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        asking = {"model": str(model), "max_tokens": 20, "extra_body": {"return_token_ids": True}}
        replies = [client.chat.completions.create(messages=[user(word)], **asking) for word in WORDS]
    assert replies[0].prompt_token_ids == first.tokens[: first.supervised.argmax()].tolist()
    assert [each.choices[0].message.content for each in replies] == ours

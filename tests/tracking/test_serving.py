"""MLflow's model is prompted and decoded as in training."""

import json
import shutil
from pathlib import Path

import mlflow
import pandas as pd
import pytest
from transformers import AutoTokenizer

from tests import chat_shapes, tiny
from tests.chat_shapes import assistant, user
from tests.finished import read_json
from tests.prompted import DECODING, KINDS, SYSTEM, TEMPLATE, TEXT, TOOLS, Prompted, earlier_release
from truetune.job.hashes import hash_file

ALONE = {"max_new_tokens": 6, "return_full_text": False}


@pytest.fixture
def logged(cli, store):
    """Sends a copy of a run to MLflow, and returns the address of its model."""

    def logged(folder):
        copy = shutil.copytree(folder, Path("sent"))
        assert (outcome := cli("sync", copy, "--mlflow", store)).returncode == 0, outcome.stderr
        client = mlflow.MlflowClient(store)
        [output] = client.get_run(read_json(copy / "summary.json")["mlflow_run_id"]).outputs.model_outputs
        return client.get_logged_model(output.model_id).artifact_location

    return logged


def chat(model, *messages, **request):
    answer = model.predict({"messages": list(messages), "max_tokens": 6, **request})
    return answer["usage"]["prompt_tokens"], answer["choices"][0]["message"]["content"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_text_and_a_chat_get_the_tokens_of_training(logged, prompted, kind):
    run = prompted(kind)
    model, expected = mlflow.pyfunc.load_model(address := logged(run.folder)), run.answer(6)
    texts = [TEXT] if kind == "apart" else [TEXT, (filled := TEMPLATE.replace("{text}", TEXT)), f"{filled} \n"]
    assert model.predict(texts, ALONE) == [expected] * len(texts)
    assert model.predict(TEXT, {"max_new_tokens": 6}) == [TEXT + expected if kind == "apart" else expected]
    assert chat(model, user(TEXT)) == (len(run.prompt), expected)
    package = Path(address.removeprefix("file://"))
    assert not [file for file in package.glob("*.*") if str(Path().absolute()) in file.read_text()]
    assert str(Path().absolute()) not in (package / "MLmodel").read_text()


def test_a_file_that_the_user_put_into_an_output_is_not_sent(logged, prompted):
    run = shutil.copytree(prompted("pairs").folder, Path("run"))
    for output in (each for each in ("model", "adapter") if (run / each).exists()):
        (run / output / "notes.txt").write_text("private")
    artifacts = Path(logged(run).removeprefix("file://")).parents[2]
    assert list(artifacts.rglob("config.json")) and not list(artifacts.rglob("notes.txt"))


def test_a_request_overrules_what_training_shared(logged, prompted):
    run = prompted("tools")
    model, tokenizer = mlflow.pyfunc.load_model(logged(run.folder)), AutoTokenizer.from_pretrained(run.folder / "model")
    question, result = user(TEMPLATE.replace("{text}", TEXT)), {"role": "tool", "content": "up"}

    def expected(messages, tools):
        prompt = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True).input_ids
        return len(prompt), run.answer(6, prompt)

    own, none = ({"role": "system", "content": text} for text in ("the", ""))
    assert chat(model, own, question, tools=TOOLS[1:]) == expected([own, question], TOOLS[1:])
    assert chat(model, none, question, tools=[]) == expected([question], None)
    as_trained = assistant("", tool_calls=[{"function": chat_shapes.FUNCTION}])  # a client sends arguments as text
    history = [{"role": "system", "content": SYSTEM}, question, as_trained, result]
    assert chat(model, user(TEXT), assistant(tool_calls=[chat_shapes.CALL]), result) == expected(history, TOOLS)
    as_text = [tokenizer.bos_token_id, *tiny.tokenizer().encode(TEXT)]
    assert model.predict(TEXT, ALONE | {"raw": True}) == [run.answer(6, as_text)]
    assert len({chat(model, question, temperature=2) for _ in range(3)}) > 1
    said = chat(model, question, max_tokens=12)[1]
    stop = next(char for char in said if char.isascii() and char.isalpha())
    assert chat(model, question, max_tokens=12, stop=[stop])[1] == said.partition(stop)[0]
    for request in (pd.DataFrame({"p": [TEXT]}), [question], "", {"messages": "a"}):
        with pytest.raises(mlflow.MlflowException, match=r"Send a text|make it a list"):
            model.predict(request)


def test_a_run_of_an_earlier_release_loses_its_bases_penalty(logged):
    run = earlier_release("pairs")
    config = run / "model/generation_config.json"
    config.write_text(json.dumps(json.loads(DECODING) | read_json(config)))
    record = read_json(run / "run.json")
    record["outputs"]["model"][config.name] = hash_file(config)
    (run / "run.json").write_text(json.dumps(record))
    tokenizer, address = AutoTokenizer.from_pretrained(run / "model"), logged(run)
    prompt = tokenizer.encode(TEXT, add_special_tokens=False)  # it trained with no BOS
    expected = Prompted(run, prompt).answer(6)
    assert mlflow.pyfunc.load_model(address).predict(TEXT, ALONE) == [expected] != [""]
    [answer] = mlflow.transformers.load_model(address, dtype="float32")(
        TEXT, max_new_tokens=6, add_special_tokens=False
    )
    assert answer["generated_text"] == TEXT + expected

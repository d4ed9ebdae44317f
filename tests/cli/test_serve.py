"""`truetune serve` through OpenAI's own client, and the chat of `truetune generate`."""

import base64
import io
import itertools
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import mlflow
import openai
import pytest
import requests
import uvicorn

from tests import agents, pictures, sessions, tiny
from tests.commands import TRUETUNE, free_port, wait_for
from tests.daemons import daemon
from tests.finished import read_json
from tests.prompted import TEXT
from truetune.cli.serving import api, chatting
from truetune.cli.serving.opened import OpenedModel
from truetune.cli.serving.responder import Responder

DOUBLING = {"name": "f", "parameters": {"type": "object", "properties": {"x": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": DOUBLING}]


def user(text):
    return [{"role": "user", "content": text}]


@contextmanager
def serving(model, key=None, is_closing=bool):
    """Yields a client of the routes, served by this process."""
    with ExitStack() as stack:
        opened, port = OpenedModel.of(str(model), False, stack), free_port()
        responder = Responder(opened, opened.load(sees=bool(opened.task.tokenizer.processors[0]), is_fast=False))
        (routes := api.Api(responder, "it", key)).is_closing = is_closing
        server = uvicorn.Server(uvicorn.Config(routes.app, port=port, log_level="error"))
        threading.Thread(target=server.run, daemon=True).start()
        stack.callback(setattr, server, "should_exit", True)
        wait_for(lambda: server.started, "the server")
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key or "none", max_retries=0)


def ask(client, text=TEXT, **more):
    return client.chat.completions.create(**{"model": "it", "messages": user(text), "max_tokens": 12} | more)


def test_the_command_answers_16_clients_as_it_would_each_alone(prompted, tmp_path):
    run, port = prompted("pairs"), free_port()
    client = openai.OpenAI(base_url=(url := f"http://127.0.0.1:{port}/v1"), api_key="none")
    command = [*TRUETUNE, "serve", str(run.folder), f"--port={port}"]
    with daemon(command, tmp_path / "serve.log", lambda: requests.get(f"{url}/models", timeout=300).ok):
        assert [each.id for each in client.models.list()] == [str(run.folder)]
        assert ask(client).choices[0].message.content == run.answer(12)

        def answer(number):
            return ask(client, f"a dog {number}", temperature=number % 2, seed=number).choices[0].message.content

        with ThreadPoolExecutor(16) as threads:
            together = list(threads.map(answer, range(16)))
        assert together == list(map(answer, range(16))) and len(set(together)) > 8


@pytest.mark.parametrize("kind", ["tools", "dated"])
def test_a_chat_has_trainings_prompt_and_a_stream_adds_up_to_the_answer(prompted, kind):
    with serving((run := prompted(kind)).folder) as client:
        whole = ask(client, max_tokens=40)
        text = whole.choices[0].message.content
        assert text == run.answer(40).strip()
        assert whole.usage.prompt_tokens == len(run.prompt)
        stop = next(text[n : n + 2] for n in range(9, 40) if text[n : n + 2].isalpha() and text[n : n + 2].isascii())
        for more, expected in (({}, text), ({"stop": stop}, text.partition(stop)[0].strip())):
            *chunks, last = ask(client, max_tokens=40, stream=True, stream_options={"include_usage": True}, **more)
            assert "".join(each.choices[0].delta.content or "" for each in chunks) == expected
            assert (more or len(chunks) > 3) and last.usage.prompt_tokens == len(run.prompt)


def test_a_completion_takes_its_text_as_it_is_and_json_can_be_required(prompted):
    with serving((run := prompted("apart")).folder) as client:
        assert client.completions.create(model="it", prompt=TEXT, max_tokens=9).choices[0].text == run.answer(9)
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [[1], [2]]}}}
        assert json.loads(ask(client, response_format=form, max_tokens=99).choices[0].message.content) in ([1], [2])
        with pytest.raises(openai.BadRequestError, match="trained on single prompts"):
            ask(client, messages=[{"role": "system", "content": "Be brief."}, *user(TEXT)])


def test_tool_calls_come_as_such_and_their_results_go_back(agent):
    with serving(agent) as client:
        [choice] = ask(client, "t1 cat", tools=TOOLS, max_tokens=99).choices
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "f")
        assert json.loads(call.function.arguments)["x"] in (1, 2, 3, 4)
        assert ask(client, "t1 cat", tools=TOOLS, max_tokens=20).choices[0].message.content.startswith("<tool_call>")
        deltas = [each.choices[0].delta for each in ask(client, "t1 cat", tools=TOOLS, max_tokens=99, stream=True)]
        assert not any(each.content for each in deltas)
        assert deltas[-1].tool_calls[0].function.arguments == call.function.arguments
        turns = [*user("t1 cat"), choice.message, {"role": "tool", "tool_call_id": call.id, "content": "4"}]
        assert ask(client, messages=turns, tools=TOOLS, max_tokens=99).choices[0].finish_reason == "stop"


def test_mlflows_served_model_returns_calls_too_and_suits_unity_catalog(agent):
    from mlflow.store._unity_catalog.registry.rest_store import UcModelRegistryStore

    job = agents.write_job(Path(), agent, lora={}, train={"max_steps": 1})
    run, _ = sessions.finish(job, f"mlflow.tracking_uri={(store := f'sqlite:///{Path.cwd()}/a.db')}", track=True)
    client = mlflow.MlflowClient(store)
    [logged] = client.get_run(read_json(run / "summary.json")["mlflow_run_id"]).outputs.model_outputs
    place = mlflow.artifacts.download_artifacts(client.get_logged_model(logged.model_id).artifact_location)
    UcModelRegistryStore._validate_model_signature(None, place)
    [choice] = mlflow.pyfunc.load_model(place).predict({"messages": user("t1 cat"), "tools": TOOLS})["choices"]
    assert (choice["finish_reason"], choice["message"]["tool_calls"][0]["function"]["name"]) == ("tool_calls", "f")


def test_images_come_as_data_urls_and_no_file_is_read(cli, tmp_path, capsys):
    model, part = pictures.save_model(tmp_path / "model", "llava"), pictures.picture(0)
    url = f"data:image/png;base64,{base64.b64encode(Path(part['path']).read_bytes()).decode()}"
    expected = cli("generate", model, "a cat", f"--image={part['path']}", "--max-new-tokens=12").stdout.strip()
    with serving(model) as client:
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "a cat"}]
        print(ask(client, parts).choices[0].message.content)
        assert capsys.readouterr().out.strip() == expected
        with pytest.raises(openai.BadRequestError, match="is no data URL"):
            ask(client, [part, parts[1]])


def test_a_classifier_gives_its_label_and_probability(cli, llama):
    run, _ = sessions.finish(tiny.write_job(Path(), llama, tiny.labelled_rows(6), classify={}))
    expected = cli("generate", run, TEXT)
    with serving(run) as client:
        [choice] = ask(client).choices
    assert choice.message.content == expected.stdout.strip() and f"{choice.probability:.4f}" in expected.stderr


def test_its_limits_and_its_key(cli, llama, monkeypatch):
    assert "TRUETUNE_SERVE_API_KEY" in cli("serve", llama, "--host=0.0.0.0").refusal()
    with serving(llama) as client:
        url = f"{client.base_url}completions"
        for headers in ({"Origin": "http://page.example"}, {"Host": "page.example"}):
            assert requests.post(url, json={"prompt": "a"}, headers=headers, timeout=60).status_code == 403
        assert requests.post(url, data=b" " * (api.MAX_BYTES + 1), timeout=60).status_code == 413
        for more, message in (
            ({"n": 2}, "n"),
            ({"extra_body": {"top_k": 5}}, "top_k.*support"),
            ({"frequency_penalty": 0.5}, "frequency_penalty.*support"),
            ({"text": "é" * 9999}, "Short"),
        ):
            with pytest.raises(openai.BadRequestError, match=message):
                ask(client, **more)
        with pytest.raises(openai.NotFoundError, match="Use /v1/chat/completions"):
            client.responses.create(model="it", input="a")
        monkeypatch.setattr(api, "MOST_WAITING", 0)
        with pytest.raises(openai.RateLimitError):
            ask(client)
    with serving(llama, "secret") as client:
        assert client.models.retrieve("it").id == "it"
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="other").models.list()


def test_a_server_that_is_stopping_passes_off_no_half_answer_as_whole(prompted):
    tokens = itertools.count()
    with serving(prompted("pairs").folder, is_closing=lambda: next(tokens) > 20) as client:
        stream = ask(client, max_tokens=40, stream=True)
        with pytest.raises(openai.APIError, match="is stopping"):
            list(stream)
        with pytest.raises(openai.InternalServerError, match=r"503.*is stopping"):
            ask(client)


def test_ctrl_c_in_the_terminals_chat_stops_one_answer_and_forgets_its_question(cli, prompted, monkeypatch):
    ctrl_c = partial(signal.default_int_handler, signal.SIGINT, None)  # a job in the background ignores the signal
    run, show, interrupts = prompted("dated"), chatting._show, [ctrl_c]
    alone = cli("generate", run.folder, TEXT, "--max-new-tokens=6").stdout.strip()
    monkeypatch.setattr(chatting, "_show", lambda x: interrupts.pop()() if interrupts else show(x))
    for ending in (0, 1):
        monkeypatch.setattr("sys.stdin", io.StringIO(f"a dog\n/help\n{TEXT}\n"))
        done = cli("generate", run.folder, "--max-new-tokens=6")
        assert (done.returncode, done.stdout.strip()) == (ending, "" if ending else alone)
        interrupts.append(partial(signal.raise_signal, signal.SIGTERM))


def test_the_terminals_chat_remembers_until_it_is_told_not_to(cli, prompted, monkeypatch):
    run = prompted("dated")
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{TEXT}\n{TEXT}\n/new\n{TEXT}\n"))
    shown, first = (
        cli("generate", run.folder, "--max-new-tokens=6").stdout,
        cli("generate", run.folder, TEXT, "--max-new-tokens=6"),
    )
    alone = first.stdout.strip() + "\n"
    assert shown.startswith(alone) and shown.endswith(alone) and shown.count(alone) == 2

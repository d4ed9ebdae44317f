"""Merged models in MLflow's registry."""

import json
import os
import shutil
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import mlflow

from tests import plain, tiny
from tests.adapters import save_adapter
from tests.commands import free_port
from tests.daemons import daemon
from tests.finished import read_json
from truetune.job.named_template import read_template


def test_a_merge_is_registered_once_and_served(cli, llama, tmp_path):
    uri, port = f"sqlite:///{tmp_path}/mlflow.db", free_port()
    llama = shutil.copytree(llama, tmp_path / "base")
    (llama / "chat_template.jinja").write_text(read_template("plain"))
    save_adapter("a", llama, target_modules="all-linear")

    def merge(output, *flags):
        inputs = ["--base-model", llama, "--adapters", "a", "--dtype", "fp32"]
        return cli("merge", *inputs, "--output", output, "--registered-model", "it's", "--mlflow", uri, *flags)

    assert "Run the same command again" in merge("one", "--mlflow", f"http://127.0.0.1:{port}").stderr
    for output in ("one", "one", "two"):
        assert merge(output).stdout.endswith("Registered as it's, version 1.\n")
    assert "already holds something" in merge("one", "--dtype", "bf16").refusal()
    [version] = mlflow.MlflowClient(uri, uri).search_model_versions()
    assert (version.tags["truetune.base_model"], version.tags["truetune.adapters"]) == ("base", '["a"]')

    def ask(path, body=None):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", body, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as answer:
            return answer.read()

    def is_up():
        with suppress(OSError):
            return ask("ping")

    serve = [
        sys.executable,
        "-m",
        "mlflow",
        "models",
        "serve",
        "-m",
        "models:/it's/1",
        "--env-manager=local",
        f"--port={port}",
    ]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with daemon(serve, tmp_path / "serve.log", is_up, env=os.environ | {"MLFLOW_TRACKING_URI": uri, "PATH": path}):
        body = {"inputs": "the cat", "params": {"max_new_tokens": 4, "do_sample": False}}
        [answer] = json.loads(ask("invocations", json.dumps(body).encode()))["predictions"]
        body["params"]["return_full_text"] = False
        [alone] = json.loads(ask("invocations", json.dumps(body).encode()))["predictions"]
        messages = [{"role": "user", "content": "the cat"}]
        chat = json.loads(ask("invocations", json.dumps({"messages": messages, "max_tokens": 3}).encode()))
        body["inputs"] = ["the cat", "a"]
        listed = json.loads(ask("invocations", json.dumps(body).encode()))["predictions"]
    prompt = tiny.tokenizer()("### User:\nthe cat\n\n### Assistant:\n", return_tensors="pt").input_ids
    said = tiny.tokenizer().decode(plain.load("one").generate(prompt, max_new_tokens=3)[0, prompt.shape[1] :])
    assert (len(listed), listed[0]) == (2, alone)
    assert (chat["choices"][0]["message"], "the cat" + alone) == ({"role": "assistant", "content": said}, answer)
    tokens = plain.load("one").generate(**tiny.tokenizer()("the cat", return_tensors="pt"), max_new_tokens=4)
    assert answer == tiny.tokenizer().decode(tokens[0], skip_special_tokens=True)


def test_a_deleted_experiment_is_no_outage(cli, llama, tmp_path):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    client = mlflow.MlflowClient(uri)
    client.delete_experiment(client.create_experiment("gone"))
    save_adapter("a", llama, target_modules="all-linear")
    inputs = ["--base-model", llama, "--adapters", "a", "--dtype", "fp32", "--output", "out"]
    merged = cli("merge", *inputs, "--registered-model", "m", "--mlflow", uri, "--experiment", "gone")
    assert merged.returncode == 2
    assert "mlflow experiments restore" in merged.stderr
    assert "Run the same command again" not in merged.stderr


def test_a_run_is_an_adapter_and_its_version_has_its_pins(cli, lora_run, llama, store):
    flags = ["merge", "--base-model", llama, "--dtype", "fp32", "--adapters"]
    assert cli(*flags, lora_run.folder, "--output", "out").stderr == ""
    ours, runs = (read_json(Path(folder, "merge_metadata.json")) for folder in ("out", lora_run.folder / "model"))
    assert ours["output_sha256"].items() >= runs["output_sha256"].items()
    assert read_json(Path("out/prompting.json")) == read_json(lora_run.folder / "model/prompting.json")

    record = read_json(lora_run.folder / "run.json")
    [version] = mlflow.MlflowClient(store, store).search_model_versions(
        f"run_id = '{read_json(lora_run.folder / 'summary.json')['mlflow_run_id']}'"
    )
    assert version.tags["truetune.base_model.pin"] == record["pins"]["model"]["pin"]
    assert version.tags["truetune.data.train.sha256"] == record["job"]["data"]["train"]["sha256"]

    copy = shutil.copytree(lora_run.folder, Path("copy"))
    (copy / "adapter/adapter_config.json").write_text("{}")
    assert "adapter_config.json has changed since the run ended" in cli(*flags, copy, "--output", "other").refusal()

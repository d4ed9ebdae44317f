"""What leaves a finished run, for its readers and for MLflow, and what is held back."""

import json
import math
import shutil
import sqlite3
import sys
import threading
import urllib.request
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import mlflow
import pytest

from tests import sessions, tiny
from tests.finished import read_json
from truetune.job.method import FINE_TUNING
from truetune.signals.anomalies import AnomalyDetector
from truetune.tracking import store as our_store


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    our_store.connect(our_store.uri_of(database := tmp_path_factory.mktemp("store") / "mlflow.db"), "Default")
    return database


@pytest.fixture
def finish(llama, empty_store):
    """Finishes a run in the present folder, whose default store is made already."""

    def finish(*overrides, rows=None, **sections):
        Path("runs").mkdir(exist_ok=True)
        if not Path("runs/mlflow.db").exists():
            shutil.copy(empty_store, "runs")
        sections = {"lora": {"r": 2}, "mlflow": {"registered_model": "m"}} | sections
        return sessions.finish(tiny.write_job(Path(), llama, rows or tiny.rows(4), **sections), *overrides)

    return finish


def published(folder, uri=None):
    """Returns the client, the run and the registered versions."""
    client = mlflow.MlflowClient(uri := uri or our_store.resolve_uri(None), uri)
    run = client.get_run(read_json(folder / "summary.json")["mlflow_run_id"])
    return client, run, client.search_model_versions(f"run_id = '{run.info.run_id}'")


def test_mlflow_gets_the_adapter_the_figures_and_the_settings_as_they_were_used(cli, finish):
    folder, _ = finish("train.max_steps=10", "train.batch_size=1", "model.dtype=bf16", rows=tiny.rows(50))
    assert cli("sync", folder).returncode == 0
    (client, run, [version]), shipped = published(folder), read_json(folder / "summary.json")["shipped_val"]
    assert (run.data.params["train.warmup_steps"], run.data.params["train.epochs"]) == ("2", "0.2")
    assert int(run.data.params["trainable_parameters"]) == 2 * 2 * (64 + 48 + 48 + 64 + 3 * 80)
    assert "adapter/adapter_model.safetensors" in [
        file.path for file in client.list_artifacts(run.info.run_id, "adapter")
    ]
    metrics = {each.key: each.value for each in client.get_logged_model(run.outputs.model_outputs[0].model_id).metrics}
    assert metrics == {f"shipped_train_sample_{name}": value for name, value in FINE_TUNING.shown(shipped).items()}
    assert f"{shipped['loss']:.4f}" in version.description
    assert read_json(folder / "run.json")["registered"] == "models:/m/1"


def test_a_damaged_model_is_not_published_and_a_deleted_one_is_merged_again(cli, finish):
    folder, _ = finish()
    whole = (weights := folder / "model" / "model.safetensors").read_bytes()
    weights.write_bytes(whole[:1000])
    assert "model.safetensors has changed. Delete that folder" in cli("sync", folder).refusal()
    _, run, versions = published(folder)
    assert (list(versions), run.outputs.model_outputs) == ([], [])
    shutil.rmtree(folder / "model")
    assert (cli("sync", folder).returncode, cli("verify", folder).returncode) == (0, 0)
    assert (weights.read_bytes(), len(published(folder)[2])) == (whole, 1)


def test_a_dead_model_is_not_registered(cli, finish):
    folder, warnings = finish("train.learning_rate=2e6", "train.max_steps=12", "lora.r=16")
    summary = read_json(folder / "summary.json")
    assert summary["final_val"]["loss"] == pytest.approx(math.log(tiny.VOCABULARY), rel=1e-4)
    assert (summary["diverged"], summary["loss_improved"], "diverged" in warnings[1]) == (True, False, True)
    assert "will wreck the model" in warnings[0]
    assert "will wreck the model" in cli("check", "job.yaml", "name=new", "train.learning_rate=2e4").stderr
    del summary["diverged"]  # as in an earlier release's run
    (folder / "summary.json").write_text(json.dumps(summary))
    cli("sync", folder)
    _, run, versions = published(folder)
    assert (list(versions), run.data.tags["truetune.diverged"]) == ([], "true")


@pytest.mark.parametrize(
    ("fault", "overrides"),
    [
        ("worse_than_start", ["train.learning_rate=3", "lora=null"]),
        ("never_stops", ["eval={metrics: [exact_match], max_new_tokens: 4}"]),
    ],
)
def test_a_model_that_is_worse_or_never_stops_is_logged_but_not_registered(cli, finish, fault, overrides):
    folder, _ = finish(*overrides)
    assert cli("sync", folder).returncode == 0
    client, run, versions = published(folder)
    model = client.get_logged_model(run.outputs.model_outputs[0].model_id)
    assert (list(versions), model.status, model.tags[f"truetune.{fault}"]) == ([], "READY", "true")


def test_a_gradient_that_stays_at_zero_is_an_anomaly_unless_all_is_learnt():
    for loss, expected in {5.8: [None, None, "no_gradient", None], 0.0: [None] * 4}.items():
        detector = AnomalyDetector()
        found = [detector.check({"loss": loss, "grad_norm": 0.0}) for _ in range(4)]
        assert [each and each["anomaly"] for each in found] == expected


def test_a_project_with_an_awkward_path_keeps_its_store_when_it_moves(cli, finish, tmp_path, monkeypatch):
    (first := tmp_path / "projects" / "why?%20#").mkdir(parents=True)
    monkeypatch.chdir(first)
    assert cli("sync", finish()[0]).returncode == 0
    finish("name=unsent")
    monkeypatch.chdir(moved := first.rename(first.with_name("moved")))
    assert cli("sync", "runs/unsent").returncode == 0
    assert list(first.parent.iterdir()) == [moved]
    assert len(list(moved.glob("runs/mlartifacts/**/model.safetensors"))) == 2
    client, *_ = published(moved / "runs" / "tiny")
    assert Path(client.get_model_version_download_uri("m", "1").removeprefix("file://"), "MLmodel").is_file()


def test_artifacts_in_a_store_whose_library_is_missing_cost_no_curves(cli, finish, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    folder, _ = finish("mlflow.experiment=Default")
    with closing(sqlite3.connect("runs/mlflow.db")) as store, store:
        store.execute("UPDATE experiments SET artifact_location = 's3://bucket/artifacts'")
    assert "needs the package boto3" in cli("sync", folder).stderr
    run = published(folder)[1]
    assert (run.info.status, "total_training_time_s" in run.data.metrics) == ("FINISHED", True)


def test_a_busy_server_is_asked_again(cli, finish, server, monkeypatch):
    faults = {"/logged-models": 429, "/runs/update": 502}

    class Proxy(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, answer = next((faults.pop(end) for end in list(faults) if self.path.endswith(end)), None), b""
            if not status:
                headers = {"Content-Type": self.headers.get("Content-Type", "application/octet-stream")}
                request = urllib.request.Request(server.uri + self.path, body or None, headers, method=self.command)
                try:
                    response = urllib.request.urlopen(request)
                except urllib.error.HTTPError as error:
                    response = error
                status, answer = response.status, response.read()
            self.send_response(status)
            self.send_header("Content-Length", len(answer))
            self.end_headers()
            self.wfile.write(answer)

        do_GET = do_POST = do_PUT = do_PATCH = forward

    monkeypatch.setattr(our_store, "PAUSES_S", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        outcome = cli("sync", folder := finish()[0], "--mlflow", f"http://127.0.0.1:{proxy.server_port}")
        proxy.shutdown()
    assert (outcome.returncode, faults) == (0, {}), outcome.stderr
    _, run, versions = published(folder, server.uri)
    assert (run.info.status, len(versions)) == ("FINISHED", 1)


def test_artifacts_that_a_user_put_elsewhere_stay_there(empty_store, tmp_path):
    uri, elsewhere = our_store.uri_of(Path(shutil.copy(empty_store, tmp_path))), tmp_path / "disk" / "mlartifacts"
    elsewhere.mkdir(parents=True)
    mlflow.MlflowClient(uri).create_experiment("theirs", elsewhere.as_uri(), our_store.EXPERIMENT_TAGS)
    client, number = our_store.connect(uri, "theirs")
    assert client.get_experiment(number).artifact_location == elsewhere.as_uri()


def test_a_published_run_may_lose_its_files(cli, finish):
    folder, _ = finish()
    assert cli("sync", folder).returncode == 0
    shutil.rmtree(folder / "adapter")
    (folder / "model" / "generation_config.json").write_text("{}")
    assert cli("sync", folder).returncode == 0

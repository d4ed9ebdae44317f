"""A registry apart from the store, one that refuses, and Databricks as far as a stand-in can show."""

import json
import os
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote_plus

import mlflow
import pytest

from tests import sessions, tiny
from tests.browser import mlflow_ui
from tests.finished import read_json
from tests.storage.stand_ins import StandIn
from truetune.tracking import logged_model, store


class Workspace(StandIn):
    """Has the experiment /Users/me/truetune, and a version that the run `mine` has in Unity Catalog."""

    def answer(self, request, body):
        asked = unquote_plus(request.path) + body.decode()
        replies = {
            "scim/v2/Me": {"userName": "me"},
            "=/Users/me/truetune": {"experiment": {"experiment_id": "7", "lifecycle_stage": "active"}},
            "filter=name = 'a.b.c'": {"model_versions": [{"name": "a.b.c", "version": "3", "run_id": "mine"}]},
        }
        reply = next((reply for sign, reply in replies.items() if sign in asked), None)
        return 200 if reply else 400, {}, json.dumps(reply or {"error_code": "INVALID_PARAMETER_VALUE"}).encode()


def finish(llama, *overrides):
    job = tiny.write_job(Path(), llama, tiny.rows(8), tiny.rows(2, "v"), mlflow={"registered_model": "mine"})
    fit = ["train.epochs=6", "train.learning_rate=0.01", "eval={metrics: [f1], max_new_tokens: 40}"]
    run, _ = sessions.finish(job, *fit, *overrides, track=True)
    return mlflow.MlflowClient(store.resolve_uri(None)).get_run(read_json(run / "summary.json")["mlflow_run_id"])


@pytest.fixture(autouse=True)
def _any_model_is_fit(monkeypatch):
    monkeypatch.setattr(logged_model, "faults_of", lambda summary: {})


def test_the_registry_may_be_another_store_and_the_ui_opens_on_the_runs_figures(llama, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", registry := f"sqlite:///{tmp_path}/registry.db")
    run = finish(llama)
    [version] = mlflow.MlflowClient(registry, registry).search_model_versions()
    assert (version.name, version.run_id) == ("mine", run.info.run_id)
    with mlflow_ui(tmp_path, os.environ) as page:
        page.goto((tmp_path / "ui.log").read_text().partition("starting at ")[2].split()[0])
        for name in ("val_f1", "val_loss"):
            page.get_by_role("columnheader").filter(has_text=name).first.wait_for()


def test_a_refused_registration_leaves_a_finished_run_with_its_logs(llama, monkeypatch, capsys):
    with Workspace().serving() as refusing:
        monkeypatch.setenv("MLFLOW_REGISTRY_URI", refusing.url)
        run = finish(llama)
    assert refusing.requests and run.info.status == "FINISHED"
    assert list(Path(run.info.artifact_uri.removeprefix("file://"), "logs").iterdir())


def test_on_databricks_an_experiment_is_a_path_and_a_version_is_found_by_its_name(cli, llama, monkeypatch):
    with Workspace().serving() as workspace:
        monkeypatch.setenv("DATABRICKS_HOST", workspace.url)
        monkeypatch.setenv("DATABRICKS_TOKEN", "token")
        monkeypatch.setenv("MLFLOW_ENABLE_DB_SDK", "false")
        client, experiment = store.connect("databricks", "truetune")
        assert experiment == "7"
        assert logged_model._version_of_run(SimpleNamespace(client=client, run_id="mine"), "a.b.c").version == "3"
        job = tiny.write_job(
            Path(), llama, tiny.rows(4), mlflow={"tracking_uri": "databricks", "registered_model": "c"}
        )
        assert "catalog.schema.model" in cli("check", job).refusal()

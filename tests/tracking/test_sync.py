"""Outages of a real MLflow server, and syncs that are cut short."""

import mlflow
import pytest

from tests.commands import free_port, truetune
from tests.finished import read_json
from tests.tracking.copies import unsent_copy
from truetune.tracking import store as our_store


@pytest.fixture
def run(lora_run, server, tmp_path):
    """A finished run that the server has not heard of."""
    return unsent_copy(lora_run, tmp_path / "run", server.uri)


@pytest.fixture
def expected(lora_run):
    return lora_run.results()


def test_a_dead_server_fails_sync_but_not_train(cli, run):
    dead = f"http://user:secret@127.0.0.1:{free_port()}"
    trained = truetune("train", run.job, f"output={run.folder}", f"mlflow.tracking_uri={dead}")
    assert f"Connection refused). Nothing is lost: run `truetune sync {run.folder}`" in trained.stderr
    synced = cli("sync", run.folder, "--mlflow", dead)
    assert synced.returncode == 1
    assert "secret" not in trained.stderr + synced.stderr + (run.folder / "run.json").read_text()


def test_sync_gives_up_on_a_hanging_server_and_can_then_be_repeated(cli, run, expected, server, monkeypatch):
    with server.hanging(), monkeypatch.context() as patch:
        patch.setenv(our_store.TIMEOUT, "1")
        assert "timed out" in cli("sync", run.folder).stderr
    for _ in range(2):
        assert cli("sync", run.folder).returncode == 0
        assert run.results() == expected


@pytest.mark.parametrize(
    "call",
    [
        *("create_run", "log_inputs", "log_batch", "create_logged_model", "log_outputs", "log_model_artifacts"),
        *("finalize_logged_model", "create_registered_model", "create_model_version", "log_artifacts"),
    ],
)
def test_a_sync_that_loses_an_answer_is_completed_by_the_next(cli, run, expected, server, monkeypatch, call):
    real = getattr(mlflow.MlflowClient, call)

    def answer_is_lost(*arguments, **options):
        real(*arguments, **options)
        raise TimeoutError

    with monkeypatch.context() as patch:
        patch.setattr(mlflow.MlflowClient, call, answer_is_lost)
        assert cli("sync", run.folder).returncode == 1
    assert cli("sync", run.folder).returncode == 0
    assert run.results() == expected
    name = read_json(run.folder / "run.json")["run_id"]
    assert len(mlflow.MlflowClient(server.uri, server.uri).search_model_versions(f"name = '{name}'")) == 1


def test_requests_that_a_server_acts_on_late_leave_no_twins(cli, run, expected, server):
    assert cli("sync", run.folder).returncode == 0
    client = mlflow.MlflowClient(server.uri)
    ours = client.get_run(read_json(run.folder / "summary.json")["mlflow_run_id"])
    for _ in range(3):
        client.create_run(ours.info.experiment_id, tags={"truetune.run_id": ours.data.tags["truetune.run_id"]})
        client.create_logged_model(ours.info.experiment_id, "model", ours.info.run_id)
    assert cli("sync", run.folder).returncode == 0
    assert run.results() == expected
    assert read_json(run.folder / "summary.json")["mlflow_run_id"] == ours.info.run_id


def test_a_run_stays_in_its_first_experiment(cli, run, expected, server):
    assert cli("sync", run.folder).returncode == 0
    overrides = [f"output={run.folder}", f"mlflow.tracking_uri={server.uri}", "mlflow.experiment=other"]
    assert "not up to date" not in truetune("train", run.job, *overrides).stderr
    assert run.results() == expected


def test_a_deleted_experiment_is_no_outage(cli, server, tmp_path):
    client = mlflow.MlflowClient(server.uri)
    client.delete_experiment(number := client.create_experiment("gone"))
    (tmp_path / "a.log").write_text("step 1 loss 2.5\n")
    refusal = cli("logs", "a.log", "--mlflow", server.uri, "--experiment", "gone").refusal()
    assert f"`mlflow experiments restore --experiment-id {number}`" in refusal

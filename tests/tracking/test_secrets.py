"""No credential of a tracking URI is printed, recorded or sent, and rows go only where the job lets them."""

import json
import shutil
import tempfile
import uuid
from pathlib import Path

import mlflow
import pytest

from tests import sessions, tiny
from tests.commands import ROOT, free_port
from tests.finished import read_json
from truetune.job.file import load_job, repeatable_override
from truetune.launch.run import with_store
from truetune.signals.event import Event
from truetune.tracking.rows import gets_rows
from truetune.tracking.store import describe_outage
from truetune.tracking.sweep_run import publish_sweep

DEMO = ROOT / "jobs" / "demo.yaml"
STOPPED = ROOT / "tests/compatibility/releases/0.3.0-eb39e1e/stopped/grpo"
ROW = "house cat likes"  # in a prompt of that run
PASSWORDS = ["hunter2", "hun/ter2", "12/hunter2", "hun@ter2", "hun#ter2", "hun%2Fter2", "hun?t=er2", "h@un/t#er2%40"]


@pytest.fixture
def remote(server):
    """The tests' server, at an address that isn't loopback's."""
    return server.uri.replace("127.0.0.1", "0.0.0.0")


def stopped_run(**settings):
    """Returns a failed run of an earlier release, with a row's text in each place that can hold one."""
    folder = Path(shutil.copytree(STOPPED, "run"))
    record = read_json(folder / "run.json") | {"run_id": uuid.uuid4().hex, "warnings": [f"It reads {ROW}."]}
    record["job"]["mlflow"] |= settings
    (folder / "run.json").write_text(json.dumps(record))
    (folder / "failure.json").write_text(json.dumps({"status": "FAILED", "cause": f"KeyError: {ROW}", "timestamp": 1}))
    (folder / "rejections.jsonl").write_text(json.dumps({"id": ROW}))
    (folder / "logs/attempt-001/worker-0.log").write_text(f"Warning: scoring {ROW}\n")
    with (folder / "logs/attempt-001/worker-0.jsonl").open("a") as log:
        print(Event(1, "trainer", "error", {"message": f"No score for {ROW}"}).to_json(), file=log)
    return folder


def sent(server, folder):
    """Returns a folder's MLflow run, and the text of each artifact and of all else that the run holds."""
    client, query = (
        mlflow.MlflowClient(server.uri),
        f"tags.`truetune.run_id` = '{read_json(folder / 'run.json')['run_id']}'",
    )
    [run] = client.search_runs([client.get_experiment_by_name("truetune").experiment_id], query)
    files = Path(client.download_artifacts(run.info.run_id, "", tempfile.mkdtemp(dir=".")))
    return run, {"run": str(run.to_dictionary())} | {
        str(path.relative_to(files)): path.read_text(errors="replace") for path in files.rglob("*") if path.is_file()
    }


@pytest.mark.parametrize(
    ("uri", "recorded"),
    [
        *((f"https://me:{password}@host:5000/a", "https://host:5000/a") for password in PASSWORDS),
        *((f"postgresql://me:{password}@db/x", "postgresql://db/x") for password in PASSWORDS),
        ("https://hunter2@[::1]:5000", "https://[::1]:5000"),
        ("https://host/a?token=hunter2&anything=hunter2", "https://host/a"),
        ("https://host/#access=hunter2", "https://host/"),
        ("postgresql://db/x?sslpassword=hun@ter2&sslmode=require&user=me", "postgresql://db/x?sslmode=require&user=me"),
        ("mssql+pyodbc:///?odbc_connect=PWD%3Dhunter2", "mssql+pyodbc:///"),
        ("mssql://db/x;password=hunter2", "mssql://db/x"),
        ("https://me:hun@ter/2@host", "https://***"),  # the host could be ter
        ("https://me:hunter2", "https://***"),
        ("sqlite:////home/me@work/mlflow.db?timeout=9&key=hunter2", "sqlite:////home/me@work/mlflow.db?timeout=9"),
        ("sqlite:///~/x.db", f"sqlite:///{Path.home()}/x.db"),
    ],
)
def test_only_what_is_known_to_be_safe_is_recorded(uri, recorded):
    assert with_store(load_job(DEMO, [f"mlflow.tracking_uri={uri}"]))[0].mlflow.tracking_uri == recorded


@pytest.mark.parametrize(
    "arguments",
    [
        ["check", DEMO, 'mlflow.tracking_uri="postgresql://me:hunter2@db'],
        ["check", DEMO, "mlflow.tracking_uri=me:hunter2@host:5000"],
        ["check", DEMO, "mlflow.tracking_uri=[http://host?auth=hunter2]"],
        ["check", DEMO, "mlflow.tracking_url=http://host?auth=hunter2"],
        ["check", DEMO, "mlflow={tracking_uri:http://me:hunter2@host.org}"],
        ["check", DEMO, "http://me:hunter2@host?a=b"],
        ["check", DEMO, "hf_token=hunter2"],
        ["check", DEMO, "output=s3://id:12/hunter2@bucket/a"],
        ["check", DEMO, "output=s3://bucket/a?credential=hunter2"],
        ["sync", "run", "http://me:hunter2@host"],
    ],
    ids=lambda arguments: arguments[-1],
)
def test_a_refusal_quotes_no_secret(cli, monkeypatch, arguments):
    monkeypatch.chdir(ROOT)
    outcome = cli(*arguments)
    assert outcome.returncode == 2 and "hunter2" not in outcome.stdout + outcome.stderr


def test_a_command_to_repeat_holds_no_secret():
    for override in ("mlflow.tracking_uri='http://me:hunter2@host'", "mlflow={tracking_uri: 'http://host?t=hunter2'}"):
        assert load_job(DEMO, [repeatable_override(override)]).mlflow.tracking_uri == "http://host"


@pytest.mark.parametrize("login", ["me:hunter/2hunter@", "me:hunter#2hunter@", "hunter2@"])
def test_an_outage_is_reported_for_the_right_host_and_without_the_password(cli, login):
    address = f"127.0.0.1:{free_port()}"
    said = cli("sync", stopped_run(), "--mlflow", f"http://{login}{address}?token=hunter3").stderr
    assert f"http://{address} " in said and "Connection refused" in said and "hunter" not in said


def test_a_secret_that_a_library_quotes_is_starred_out(cli, server, monkeypatch):
    error = OSError('could not translate host name "t%2Fer2@db"')
    assert describe_outage(error, "postgresql://me:hun@T/ER2@db/x") == 'could not translate host name "***@db"'
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "hunter2\n")
    outcome = cli("sync", stopped_run(), "--mlflow", server.uri)
    assert outcome.returncode == 1 and "header" in outcome.stderr and "hunter2" not in outcome.stderr


@pytest.mark.parametrize("form", ["http://me:hun/hunter2@{}", "http://{}?token=hunter2"])
def test_a_secret_that_an_earlier_release_recorded_is_not_sent_on(cli, server, monkeypatch, form):
    address = server.uri.removeprefix("http://")
    folder = stopped_run(tracking_uri=form.format(address))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@{address}")
    assert cli("sync", folder).stdout == f"{server.uri} is up to date.\n"
    _, texts = sent(server, folder)
    assert {"run.json", "job.yaml"} <= texts.keys()
    assert [name for name, text in texts.items() if "hunter2" in text] == []


def test_a_store_whose_address_is_not_recorded_comes_from_the_environment(cli, server, monkeypatch):
    folder = stopped_run(tracking_uri="http://***")
    assert "Name the store with --mlflow" in cli("sync", folder).refusal()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    assert cli("sync", folder).returncode == 0


@pytest.mark.parametrize(
    ("rows", "is_remote", "is_sent"),
    [(None, True, False), (True, True, True), (None, False, True), (False, False, False)],
)
def test_rows_go_only_where_the_job_lets_them(cli, server, remote, rows, is_remote, is_sent):
    folder = stopped_run(rows=rows)
    assert cli("sync", folder, "--mlflow", remote if is_remote else server.uri).returncode == 0
    run, texts = sent(server, folder)
    logs = {"logs/attempt-001/worker-0.jsonl", "logs/attempt-001/worker-0.log"}
    quoting = {"run", "run.json", "failure.json", "rejections.jsonl", "samples.json", "warnings.json", *logs}
    assert {name for name, text in texts.items() if ROW in text} - {"rollouts.json"} == (quoting if is_sent else set())
    assert ("rollouts.json" in texts) == is_sent
    assert (run.info.status, "reward" in run.data.metrics) == ("FAILED", True)
    assert ("`mlflow.rows=true`" in run.data.tags["mlflow.note.content"]) == (not is_sent)


def test_a_finished_run_sends_its_answers_once_the_job_says_so(cli, server, remote, llama):
    rows = [tiny.chat_row(name, *conversation(name)) for name in ("the", "cat", "dog")]
    settings = {"eval": {"metrics": ["chrf"], "max_new_tokens": 2}, "mlflow": {"tracking_uri": remote}}
    job = tiny.write_job(Path(), llama, rows[:2], rows[2:], **settings)
    folder = sessions.finish(job, "model.chat_template=plain")[0].absolute()
    assert cli("sync", folder).returncode == 0
    assert [name for name, text in sent(server, folder)[1].items() if ROW in text] == []
    assert cli("train", job, "model.chat_template=plain", "mlflow.rows=true").returncode == 0
    assert {name for name, text in sent(server, folder)[1].items() if ROW in text} == {
        "run.json",
        "answers.json",
        "report.html",
    }


def conversation(word):
    turns = {"system": ROW, "user": word, "assistant": ROW}
    return [{"role": role, "content": content} for role, content in turns.items()]


@pytest.mark.parametrize(
    ("uri", "artifacts", "is_here"),
    [
        ("sqlite:////a.db", "file:///a/b", True),
        ("sqlite:////a.db", "s3://bucket/a", False),
        ("http://me:p@localhost:5000", "mlflow-artifacts:/1", True),
        ("http://[::1]:5000", "/a/b", True),
        ("http://127.0.0.1:5000", "s3://bucket/a", False),
        ("http://127.0.0.1:5000", "mlflow-artifacts://example.org/1", False),
        ("http://127.0.0.1.example.org", "mlflow-artifacts:/1", False),
        ("http://localhost:1@example.org", "mlflow-artifacts:/1", False),
        ("postgresql://localhost/x?host=example.org", "/a/b", False),
        ("databricks", "dbfs:/a", False),
    ],
)
def test_which_stores_are_on_this_machine(uri, artifacts, is_here):
    assert gets_rows(None, uri, artifacts) == is_here


def test_another_trainers_log_gives_a_remote_store_only_its_figures(cli, server, remote):
    Path("a.log").write_text(f"step 1 loss 2.5\nWarning: skipping {ROW}\nstep 2 loss nan\n")
    run_id = cli("logs", "a.log", "--mlflow", remote).stderr.split()[2]
    client = mlflow.MlflowClient(server.uri)
    run, problems = client.get_run(run_id), Path(client.download_artifacts(run_id, "warnings.json", ".")).read_text()
    assert ROW not in problems + str(run.to_dictionary())
    assert "loss is nan." in problems and "Held back" in run.data.tags["mlflow.note.content"]


def test_a_sweep_quotes_no_error_of_its_trials(server, remote):
    result = {"best": None, "trials": [{"output": "a", "state": "failed", "cause": ROW}]}
    publish_sweep({"id": uuid.uuid4().hex, "name": "sweep"}, result, remote, "sweeps", pytest.fail)
    client = mlflow.MlflowClient(server.uri)
    [run] = client.search_runs([client.get_experiment_by_name("sweeps").experiment_id])
    text = Path(client.download_artifacts(run.info.run_id, "sweep.json", ".")).read_text()
    assert "failed" in text and ROW not in text

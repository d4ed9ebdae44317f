"""What `truetune eval` keeps in a run's folder, and sends to its run in MLflow."""

import json
import subprocess
import sys
import time
from pathlib import Path

import mlflow
import pytest

from tests import sessions, tiny
from tests.commands import free_port
from tests.finished import mlflow_runs, read_json
from tests.vllm_server import vllm_server
from truetune.runs.folder import RunFolder
from truetune.storage.location import locate
from truetune.tracking import figures
from truetune.tracking.mlflow_run import MlflowRun

TRAIN, VAL, TEST = tiny.rows(4), tiny.rows(3, "v"), tiny.rows(5, "e")


@pytest.fixture
def run_in(llama):
    """Makes a finished run that records a store, and by default is known to it."""

    def run_in(uri, is_sent=True):
        run, _ = sessions.finish(tiny.write_job(Path(), llama, TRAIN, VAL, lora={}, mlflow={"tracking_uri": uri}))
        if is_sent:
            MlflowRun(RunFolder(locate(run)), uri)
        return run

    return run_in


@pytest.fixture(autouse=True)
def pin():
    return tiny.write_manifest(Path("news.jsonl"), TEST)["sha256"]


def points(run):
    """Returns every value that the run's store has of each metric."""
    [found] = mlflow_runs(run)
    client = mlflow.MlflowClient(read_json(run / "run.json")["job"]["mlflow"]["tracking_uri"])
    return {name: [x.value for x in client.get_metric_history(found.info.run_id, name)] for name in found.data.metrics}


def test_figures_are_sent_once_and_never_mix(cli, llama, run_in, store, pin):
    run, where = run_in(store), f"news-{pin[:8]}"
    Path("m.py").write_text("def size(answer, **_): return len(answer)")
    command = ["eval", llama, run, "--data=news.jsonl", "--metric=m.py:size", "--json"]
    printed = json.loads(cli(*command).stdout)
    first, own, interval = points(run), printed["models"][1], printed["intervals"][1]
    [size] = [name for name in first if name.startswith("test_size/") and name.count("/") == 1]
    expected = {f"test_loss/{where}": own["loss"], size: own["size"]}
    expected |= {f"{size}/{end}": interval[end] for end in ("low", "high")}
    assert {name: first[name] for name in expected} == {name: [value] for name, value in expected.items()}
    tags = mlflow_runs(run)[0].data.tags
    assert json.loads(tags[f"truetune.{size}"]).items() >= {"manifest": "news.jsonl", "sha256": pin, "rows": 5}.items()
    kept = "".join(path.read_text() for path in run.glob("figures/*"))
    assert not any(row["prompt"] in kept + str(tags) for row in TEST)

    cli("eval", run / "model", *command[3:])
    assert points(run) == first

    cli("eval", run, *command[3:], "--answer=.")
    Path("m.py").write_text("def size(answer, **_): return -1")
    cli("eval", run, *command[3:])
    tiny.write_manifest(Path("news.jsonl"), TEST[:3])
    cli("eval", run, "--data=news.jsonl")
    later = points(run)
    assert later.items() >= first.items() and all(len(values) == 1 for values in later.values())
    kinds = [name.partition("/")[0] for name in later if name.count("/") == 1]
    assert (kinds.count("test_size"), kinds.count("test_loss")) == (3, 2)
    assert cli("verify", run).returncode == 0


def test_answers_from_a_server_or_held_to_labels_have_figures_of_their_own(cli, run_in, store):
    run = run_in(store)
    with vllm_server(run.resolve() / "model", is_real=False) as server:  # the merged model, and not its base
        for more in ([], [f"--sampler-url={server.url}"], ["--labels=a,b"], ["--labels=a,c"]):
            done = cli("eval", run, "--data=news.jsonl", "--metric=f1", "--max-new-tokens=3", *more)
            assert done.returncode == 0, done.stderr
    assert len([name for name in points(run) if name.startswith("test_f1/") and name.count("/") == 1]) == 4


def test_only_new_rows_are_test_rows(cli, run_in):
    run = run_in("sqlite:///absent.db", is_sent=False)

    def origin(rows, *flags):
        tiny.write_manifest(Path("rows.jsonl"), rows)
        assert "its store doesn't have the run" in cli("eval", run, "--data=rows.jsonl", *flags).stderr
        [kept] = run.glob("figures/*")
        found = read_json(kept)["origin"]
        kept.unlink()
        return found

    assert [origin(rows) for rows in (VAL, VAL[:2], TRAIN[:2], VAL + TEST)] == ["val", "val", "train", "mixed"]
    assert [origin(TRAIN + TEST), origin(TRAIN + TEST, "--keep-seen")] == ["test", "mixed"]
    Path("train.jsonl").unlink()
    marked = [row | {"metadata": {"source_split": "test"}} for row in TEST]
    assert [origin(rows) for rows in (TRAIN, TRAIN[:2], marked)] == ["train", "unchecked", "test"]
    assert not Path("absent.db").exists()


def test_sync_sends_what_a_dead_store_missed_to_another(cli, run_in, store, pin, monkeypatch):
    address = f"127.0.0.1:{free_port()}"
    run = run_in(f"http://{address}", is_sent=False)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://user:secret@{address}")
    done = cli("eval", run, "--data=news.jsonl", "--json")
    assert f"Connection refused). Nothing is lost: run `truetune sync {run}`" in done.stderr
    assert done.returncode == 0 and "secret" not in done.stderr
    assert cli("sync", run, "--mlflow", store).returncode == 0
    metrics = mlflow.MlflowClient(store).get_run(read_json(run / "summary.json")["mlflow_run_id"]).data.metrics
    assert metrics[f"test_loss/news-{pin[:8]}"] == json.loads(done.stdout)["models"][0]["loss"]

    [kept] = run.glob("figures/*")
    kept.write_text(json.dumps(read_json(kept) | {"format_version": 2}))
    assert "Upgrade Truetune" in cli("sync", run, "--mlflow", store).refusal()


def test_a_hanging_server_is_waited_for_once_and_the_next_eval_catches_up(cli, run_in, server, monkeypatch):
    run = run_in(server.uri)
    with server.hanging(), monkeypatch.context() as patch:
        patch.setattr(figures, "WAIT_S", 1)
        started = time.monotonic()
        done = cli("eval", run, run / "adapter", "--data=news.jsonl")
        assert time.monotonic() - started < 10  # the time limit of a single request
    assert (done.returncode, done.stderr.count("no answer within 1 s")) == (0, 2)
    cli("eval", run, "--data=val.jsonl")
    assert sorted(name.partition("/")[0] for name in points(run)) == ["test_loss", "test_loss", "val_loss"]


def test_a_folder_that_cannot_be_written_still_gets_its_figures_to_mlflow(cli, run_in, store, pin):
    run = run_in(store)
    (run / "figures").touch()  # which stops root too, as permissions don't
    done = cli("eval", run, "--data=news.jsonl")
    assert done.returncode == 0 and "can't keep the figures" in done.stderr
    assert list(points(run)) == [f"test_loss/news-{pin[:8]}"]


@pytest.mark.slow
def test_a_model_that_is_no_run_needs_no_mlflow(llama):
    program = "import sys; sys.modules['mlflow'] = None; from truetune.cli.app import main; main()"
    subprocess.run([sys.executable, "-c", program, "eval", llama, "--data=news.jsonl"], check=True)
    assert not Path("runs").exists()

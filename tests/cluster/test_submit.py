"""`ray job submit` to a `ray start` head that has the dependencies and not the package."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import mlflow
import psutil
import pytest

from tests import plain, sessions, tiny
from tests.commands import wait_for
from tests.finished import VAL
from tests.ray_head import ray_head
from tests.s3_server import CREDENTIALS
from truetune.storage.location import copy_tree, files_in, locate

ROWS = tiny.rows(23)
TRAIN = {"batch_size": 6, "epochs": 6, "learning_rate": 0.001}


@pytest.fixture(scope="module")
def head(s3):
    with ray_head("--num-cpus=2", "--num-gpus=0") as head:
        yield head


def test_the_head_lacks_the_package_and_asks_for_its_token(head):
    environment = psutil.Process(head.process.pid).environ()
    found = subprocess.run(["python", "-c", "import truetune"], env=environment, capture_output=True, text=True)
    assert "No module named 'truetune'" in found.stderr
    refused = head.job("list", RAY_AUTH_TOKEN="0" * 64)
    assert refused.returncode != 0
    assert "token" in refused.stderr.lower()


@pytest.mark.slow
def test_a_sharded_job_on_s3_is_stopped_and_resumed_and_follows_the_plain_loop(
    cli, head, server, remote, tmp_path, llama
):
    train = TRAIN | {"shuffle": False, "packs_per_step": 3, "checkpoint_every": 1}  # saving slows it, for the stop
    job = tiny.write_job(tmp_path, llama, ROWS, VAL, train=train, cluster={"shard": True})
    copy_tree(locate(tmp_path), remote)
    copy_tree(locate(llama), remote / "base")
    run = remote / "run"
    places = [f"data.{split}.path={remote}/{split}.jsonl" for split in ("train", "val")]
    command = ["train", job, *places, f"model.name={remote}/base", f"output={run}", f"mlflow.tracking_uri={server.uri}"]

    with ThreadPoolExecutor() as pool:
        first = pool.submit(head.submit, *command, "cluster.workers=2", name="first")
        wait_for(lambda: first.done() or any(run.glob("checkpoints/step-*/checkpoint.json")), "a checkpoint", pause=0.5)
        assert not first.done(), first.result().stdout
        assert "was stopped" in head.job("stop", "first").stdout
    saved = max(int(path.name[5:]) for path in run.glob("checkpoints/step-*"))
    assert f"Stopped after step {saved}, which is saved." in first.result().stdout

    second = head.submit(*command, "cluster.workers=1", name="second")
    assert second.returncode == 0, second.stdout
    assert f"Resuming after step {saved}." in second.stdout
    assert "Job 'second' succeeded" in second.stdout
    logs = "".join(each.stdout + each.stderr for each in (first.result(), second))
    assert len(logs.splitlines()) < 300
    assert "Warning" not in logs

    reference, val = plain.load(llama), plain.encode(llama, VAL)
    expected = [step["loss"] for step in plain.train(reference, plain.encode(llama, ROWS), **TRAIN)]
    events = map(json.loads, cli("logs", run, "--json").stdout.splitlines())
    losses = [event["data"]["loss"] for event in events if event["event_type"] == "training_step"]
    assert losses == pytest.approx(expected, abs=1e-4)
    with (run / "model").local_copy() as model:
        assert plain.score(plain.load(model), val)[0].item() == pytest.approx(
            plain.score(reference, val)[0].item(), abs=1e-4
        )
    assert cli("verify", run).returncode == 0

    other = f"sqlite:///{tmp_path}/other.db"
    for uri in (server.uri, other):
        assert uri == server.uri or cli("sync", run, f"--mlflow={uri}").returncode == 0
        client = mlflow.MlflowClient(uri)
        found = client.get_run(json.loads((run / "summary.json").read_bytes())["mlflow_run_id"])
        assert (found.info.status, len(found.outputs.model_outputs)) == ("FINISHED", 1)
        points = sorted(client.get_metric_history(found.info.run_id, "loss"), key=lambda point: point.step)
        assert [point.value for point in points] == losses

    stored = [*files_in(run).values(), *files_in(tmp_path).values()]
    assert tmp_path / "other.db" in stored
    everything = logs.encode() + b"".join(path.read_bytes() for path in stored)
    assert not any(secret.encode() in everything for secret in CREDENTIALS.values())


@pytest.mark.slow
def test_a_sweep_on_s3_is_stopped_and_resumed_and_its_winner_has_a_local_runs_bytes(
    cli, head, server, remote, tmp_path, llama
):
    job = tiny.write_job(tmp_path, llama, ROWS, VAL, train=TRAIN | {"checkpoint_every": 1}, lora={"r": 2})
    copy_tree(locate(tmp_path), remote)
    copy_tree(locate(llama), remote / "base")
    swept = remote / "swept"
    command = ["sweep", job, "--try=train.learning_rate=1e-5,1e30,0.01", "--halving", f"model.name={remote}/base"]
    command += [f"data.{split}.path={remote}/{split}.jsonl" for split in ("train", "val")]
    command += [f"output={swept}", f"mlflow.tracking_uri={server.uri}", "mlflow.registered_model=submitted"]

    with ThreadPoolExecutor() as pool:
        first = pool.submit(head.submit, *command, name="sweep")
        wait_for(lambda: first.done() or any(swept.glob("trials/*/checkpoints/*/checkpoint.json")), "a save", pause=0.5)
        assert not first.done(), first.result().stdout
        assert "was stopped" in head.job("stop", "sweep").stdout
    second = head.submit(*command)
    assert second.returncode == 0, second.stdout
    assert "Traceback" not in first.result().stdout + second.stdout

    sweep = json.loads((swept / "sweep.json").read_bytes())
    assert [trial["state"] for trial in sweep["trials"]] == ["finished", "diverged", "finished"]
    assert sweep["best"] == sweep["trials"][2]["output"]
    local, _ = sessions.finish(job, "train.learning_rate=0.01")
    for file in ("adapter/adapter_model.safetensors", "model/model.safetensors"):
        assert (locate(sweep["best"]) / file).read_bytes() == (local / file).read_bytes()
    assert cli("generate", swept, "the").stdout == cli("generate", local, "the").stdout != ""
    assert len(mlflow.MlflowClient(server.uri).search_model_versions("name='submitted'")) == 1


@pytest.mark.slow
def test_a_manifest_that_the_upload_left_out_fails_the_job_with_status_2(head, remote, tmp_path, llama):
    tiny.write_job(tmp_path, llama, ROWS)
    (tmp_path / ".gitignore").write_text("*.jsonl\n")
    places = ["data.train.path=train.jsonl", f"output={remote}", "mlflow.tracking_uri=http://127.0.0.1:1"]
    outcome = head.submit("train", "job.yaml", *places, options=[f"--working-dir={tmp_path}"])
    assert outcome.returncode == 1
    assert "train.jsonl: the manifest (data.train.path) is not in the job's upload" in outcome.stdout
    assert "exit code 2" in outcome.stdout

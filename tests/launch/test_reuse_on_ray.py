"""`--from`, `forget` and a sweep over lengths through the real command: on several workers, on S3 and after a kill."""

import json
import os
import shlex
import signal
import subprocess

import pytest

from tests import sessions, tiny
from tests.commands import TRUETUNE, truetune, wait_for
from tests.finished import Run, read_json
from truetune.job.hashes import hash_files
from truetune.runs.folder import read_json as read_stored


@pytest.fixture
def job(tmp_path, llama, store):
    train = {"lr_scheduler": "wsd", "epochs": 2, "batch_size": 4, "packs_per_step": 2, "learning_rate": 0.02}
    sections = {"lora": {"r": 2}, "train": train, "mlflow": {"tracking_uri": store}, "output": str(tmp_path / "two")}
    return tiny.write_job(tmp_path, llama, tiny.rows(40), tiny.rows(4, "v"), **sections)


def without_reuse(run):
    results = run.results()
    return results["summary"].pop("reused_steps"), results


def test_a_third_epoch_on_two_sharded_workers_is_a_fresh_run_in_mlflow_too(cli, cluster, job, tmp_path):
    sessions.finish(job, "train.samples=4")
    suggested = cli("train", job, "train.epochs=3").refusal().partition("same command with: ")[2].partition(" (or")[0]
    done = truetune(
        "train", job, "train.epochs=3", "cluster.workers=2", "cluster.shard=true", *shlex.split(suggested), env=cluster
    )
    assert "Reusing 18 steps" in done.stderr
    fresh, _ = sessions.finish(job, "train.epochs=3", "train.samples=4", f"output={tmp_path}/fresh", track=True)
    assert without_reuse(Run(job, tmp_path / "two-next")) == (18, without_reuse(Run(job, fresh))[1])

    sizes = {each["output"]: each["size"] for each in json.loads(cli("runs", tmp_path, "--json").stdout)}
    assert sizes[str(fresh)] == sum(each.stat().st_size for each in fresh.rglob("*") if each.is_file())
    (fresh / "adapter/adapter_model.safetensors").write_bytes(b"damaged")
    assert "isn't pruned" in cli("runs", tmp_path, "--prune").stderr
    assert list(fresh.glob("checkpoints/step-*"))
    assert not list(tmp_path.glob("two*/checkpoints/step-*"))
    assert cli("verify", tmp_path / "two-next").returncode == 0


def test_a_run_on_s3_is_reused_on_s3(job, remote, tmp_path):
    sessions.train(first := sessions.begin(job, f"output={remote}/two"))
    first.finish()
    sessions.train(longer := sessions.begin(job, "train.epochs=3", f"output={remote}/three", from_run=f"{remote}/two"))
    assert longer.finish()["reused_steps"] == 18
    fresh, _ = sessions.finish(job, "train.epochs=3", f"output={tmp_path}/fresh")
    assert hash_files(remote / "three", ["*/*model.safetensors"]) == hash_files(fresh, ["*/*model.safetensors"])


@pytest.mark.slow
def test_forget_on_s3_is_killed_and_resumed_and_then_replayed_without_the_old_run(s3, job, remote, tmp_path):
    sessions.train(first := sessions.begin(job, f"output={remote}/old"))
    first.finish()
    late = [sessions.examples(first.planned)[at].id for at in first.planned.data.training.order(1)[-2:]]
    command = ["forget", f"{remote}/old", "--id", *late, "--output", f"{remote}/new"]
    with subprocess.Popen([*TRUETUNE, *command], start_new_session=True) as process:
        wait_for(lambda: list((remote / "new/checkpoints").glob("step-*/checkpoint.json")), "a checkpoint")
        os.killpg(process.pid, signal.SIGKILL)
    done = truetune(*command)
    assert f"the old run, {remote}/old" in done.stdout
    assert read_stored(remote / "new/summary.json")["reused_steps"] == 8
    (remote / "old").remove_tree()
    (tmp_path / "train.jsonl").unlink()
    assert "the replay gave the same bytes" in truetune("verify", f"{remote}/new", "--replay").stdout


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--halving"]])
def test_a_sweeps_trials_that_differ_in_length_share_their_steps(cluster, job, tmp_path, flags):
    truetune("sweep", job, "--try", "train.epochs=3,1,2", "cluster.workers=1", *flags, env=cluster)
    trials = {each["overrides"]["train.epochs"]: each for each in read_json(tmp_path / "two/sweep.json")["trials"]}
    finished = {epochs: tmp_path / each["output"] for epochs, each in trials.items() if each["state"] == "finished"}
    reused = {epochs: read_json(run / "summary.json")["reused_steps"] for epochs, run in finished.items()}
    assert any(reused.values()) if flags else reused == {1: 0, 2: 8, 3: 18}
    for epochs, run in finished.items():
        fresh, _ = sessions.finish(job, f"train.epochs={epochs}", f"output={tmp_path}/fresh-{epochs}")
        assert Run(job, run).adapter == Run(job, fresh).adapter

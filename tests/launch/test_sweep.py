"""`truetune sweep` on the shared cluster: halving, divergence, a kill, and what MLflow and the other commands see."""

import json
import os
import shlex
import signal
import subprocess
from pathlib import Path

import mlflow
import pytest

from tests import tiny
from tests.commands import TRUETUNE, truetune, wait_for
from tests.finished import Run, mlflow_runs, read_json


@pytest.mark.slow
def test_halving_ends_with_the_bytes_of_an_ordinary_run(cli, cluster, lora_run, store, tmp_path):
    flags = [
        "--try",
        "train.learning_rate=1e-5,1e30,0.01",
        "--halving",
        f"output={tmp_path}/swept",
        "cluster.workers=1",
    ]
    command = ["sweep", lora_run.job, *flags, "mlflow.registered_model=swept"]
    done = truetune(*command, env=cluster)
    sweep = read_json(tmp_path / "swept/sweep.json")
    slow, diverged, best = (Run(lora_run.job, Path(trial["output"])) for trial in sweep["trials"])
    assert [trial["state"] for trial in sweep["trials"]] == ["finished", "diverged", "finished"]
    assert [trial["overrides"] for trial in sweep["trials"]] == [{"train.learning_rate": x} for x in (1e-5, 1e30, 0.01)]
    assert "train.learning_rate=1e30 has diverged" in done.stderr
    assert sweep["best"] == str(best.folder)
    assert best.results() == lora_run.results()
    assert sweep["trials"][2]["score"] == read_json(lora_run.folder / "summary.json")["final_val"]["loss"]
    assert [line.split()[1] for line in done.stdout.splitlines()[:4]] == ["train.learning_rate", "0.01", "1e-5", "1e30"]
    again = shlex.split(done.stdout.rpartition("by itself: truetune train ")[2])
    assert "train.learning_rate=0.01" in again
    assert cli("check", *again).returncode == 0

    client = mlflow.MlflowClient(store)
    [parent] = {mlflow_runs(each.folder)[0].data.tags["mlflow.parentRunId"] for each in (slow, diverged, best)}
    assert client.get_run(parent).info.status == "FINISHED"
    assert client.get_run(parent).data.metrics == {"best_val_loss": sweep["trials"][2]["score"]}
    assert f"`val_loss` {sweep['trials'][2]['score']:.4f}" in client.get_run(parent).data.tags["mlflow.note.content"]
    assert [version.run_id for version in client.search_model_versions("name='swept'")] == [
        mlflow_runs(best.folder)[0].info.run_id
    ]
    for arguments in (
        ["verify", slow.folder],
        ["sync", slow.folder],
        ["generate", slow.folder, "the", "--max-new-tokens=2"],
    ):
        assert cli(*arguments).returncode == 0
    assert not (slow.folder / "model").exists()
    assert not client.get_run(mlflow_runs(slow.folder)[0].info.run_id).outputs.model_outputs
    assert cli("generate", tmp_path / "swept", "the").stdout == cli("generate", lora_run.folder, "the").stdout
    listed = {each["output"]: each for each in json.loads(cli("runs", tmp_path, "--json").stdout)}
    assert [listed[trial["output"]]["state"] for trial in sweep["trials"]] == ["finished", "diverged", "finished"]

    (slow.folder / "model").mkdir()  # as a kill in its merge would leave it
    assert cli(*command, "--all").stdout == done.stdout  # in this process, so with no Ray
    assert slow.results()["weights"] != best.results()["weights"]
    assert [run.folder.joinpath("logs/attempt-003").exists() for run in (slow, best)] == [False, False]

    narrower = cli("sweep", lora_run.job, "--try=train.learning_rate=0.00001", *command[5:])  # the worst, spelt anew
    ranked = read_json(tmp_path / "swept/sweep.json")
    assert [trial["output"] for trial in ranked["trials"]] == [str(slow.folder), str(best.folder)]
    assert ranked["best"] == str(best.folder)
    assert [line.split()[1] for line in narrower.stdout.splitlines()[1:3]] == ["0.01", "0.00001"]
    assert narrower.stdout.splitlines()[-2:] == done.stdout.splitlines()[-2:]


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_broken_sweep_resumes_and_repeats_no_finished_trial(cluster, lora_run, tmp_path, how):
    command = ["sweep", lora_run.job, "--try", "train.learning_rate=0.02,0.01", f"output={tmp_path}/swept"]
    first, second = (tmp_path / f"swept/trials/learning_rate-{rate}" for rate in ("0.02", "0.01"))
    with subprocess.Popen([*TRUETUNE, *command], env=os.environ | cluster) as driver:  # two workers each, so in turn
        wait_for(lambda: list(second.glob("checkpoints/step-*")), "the second trial's checkpoint")
        driver.send_signal(how)
    assert (first / "summary.json").exists()
    assert not (second / "summary.json").exists()
    truetune(*command, "--all", env=cluster)
    assert [len(list(each.glob("logs/attempt-*"))) for each in (first, second)] == [1, 2]
    assert Run(lora_run.job, second).results() == lora_run.results()


@pytest.mark.slow
def test_trials_share_a_teacher_cache_and_a_stopped_one_can_be_finished(cluster, llama, gemma):
    distill = {"teacher": {"name": str(gemma)}, "top_k": 8}
    job = tiny.write_job(Path(), llama, tiny.rows(24), tiny.rows(4, "v"), distill=distill, train={"keep": "best"})
    command = ["sweep", job, "--try", "train.learning_rate=1e-5,3e-3"]
    assert ": 0 parts made" in truetune(*command, "--halving", env=cluster).stderr
    assert [(x["state"], x["step"]) for x in read_json(Path("runs/tiny/sweep.json"))["trials"]] == [
        ("stopped", 2),
        ("finished", 3),
    ]
    truetune(*command, env=cluster)
    assert "the same bytes" in truetune("verify", "runs/tiny/trials/learning_rate-1e-5", "--replay", env=cluster).stdout


@pytest.mark.slow
def test_a_trial_that_the_data_refuses_stops_the_sweep_before_any_starts(cluster, llama):
    job = tiny.write_job(Path(), llama, tiny.rows(8), tiny.rows(4, "v"))
    refused = truetune("sweep", job, "--try", "data.max_seq_len=128,4", env=cluster, expect=2)
    assert "With data.max_seq_len=4: train.jsonl line 1" in refused.stderr
    assert not Path("runs/tiny").exists()

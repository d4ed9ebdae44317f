"""Runs that are broken into, each against the same job's unbroken run."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest

from tests.commands import logged, truetune
from tests.finished import Run, mlflow_runs, read_json
from tests.processes import Training, kill, ray_actors
from truetune.launch.cluster.private_ray import private_ray

# Ray Train would wait a minute for the lost node's worker before it tried with fewer.
IMPATIENT = {"RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "0.2", "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "12"}


@pytest.mark.parametrize("kind", ["lora_run", pytest.param("full_run", marks=pytest.mark.slow)])
def test_killing_the_whole_tree_and_resuming_on_three_workers_changes_nothing(request, cli, cluster, tmp_path, kind):
    unbroken, folder = request.getfixturevalue(kind), tmp_path / "run"
    with Training(unbroken.job, folder, "cluster.workers=2") as first:
        first.wait_for_step(1)
        family = first.family()
        first.wait_for_step(14)
        kill(reversed(family))
        first.end(-signal.SIGKILL)
    newest = max(int(path.name[5:]) for path in folder.glob("checkpoints/step-*"))
    assert 12 <= newest < 40

    with Training(unbroken.job, folder, "cluster.workers=3", cluster=cluster) as second:
        second.wait_until(lambda: "tokens per step" in second.stderr, "the plan")
        assert "another command is using this run" in cli("train", unbroken.job, f"output={folder}").refusal()
        stderr = second.end(0).stderr
    assert f"Resuming after step {newest}." in stderr
    assert "Workers: 3" in stderr
    assert "may differ" not in stderr
    assert Run(unbroken.job, folder).results() == unbroken.results()


@pytest.mark.slow
def test_sigterm_a_lost_controller_and_a_damaged_checkpoint_change_nothing(cluster, lora_run, tmp_path):
    folder = tmp_path / "run"
    with Training(lora_run.job, folder, "cluster.workers=1", "train.checkpoint_every=1", cluster=cluster) as first:
        first.wait_for_step(6)
        first.process.terminate()
        stderr = first.end(1).stderr
    last = first.events("training_step")[-1]["step"]
    assert f"Stopped after step {last}, which is saved." in stderr
    assert read_json(folder / "failure.json")["status"] == "KILLED"
    assert [run.info.status for run in mlflow_runs(folder)] == ["KILLED"]
    assert logged(folder, "error") == []  # Ray Train prints a traceback for any end but a return

    newest = folder / "checkpoints" / f"step-{last:06d}"
    os.truncate(newest / "optimizer.safetensors", 100)
    others = ray_actors("TrainController")  # of earlier commands on this cluster
    with Training(lora_run.job, folder, "cluster.workers=1", cluster=cluster) as second:
        second.wait_for_step(last + 4)
        [controller] = [each for each in ray_actors("TrainController") if each not in others]
        controller.kill()
        stderr = second.end(1).stderr
    assert f"Passing over the damaged checkpoint {newest}: optimizer.safetensors has changed." in stderr
    assert f"Resuming after step {last - 1}." in stderr
    assert "controller was lost. Run the same command again" in stderr

    truetune("train", lora_run.job, f"output={folder}", "cluster.workers=1", env=cluster)
    assert Run(lora_run.job, folder).results() == lora_run.results()


@pytest.mark.slow
def test_a_lost_worker_and_a_hanging_mlflow_need_no_second_train(cluster, server, lora_run, tmp_path):
    folder = tmp_path / "run"
    with Training(lora_run.job, folder, f"mlflow.tracking_uri={server.uri}", cluster=cluster) as training:
        training.wait_for_step(14)
        assert mlflow_runs(folder)
        with server.hanging():
            ray_actors("RayTrainWorker")[0].kill()
            stderr = training.end(0).stderr
    assert "was lost" in stderr
    assert f"run `truetune sync {folder}`" in stderr
    assert [path.name for path in sorted(folder.glob("logs/*"))] == ["attempt-001", "attempt-002"]
    assert "Resuming after step" in stderr

    truetune("sync", folder)
    assert Run(lora_run.job, folder).results() == lora_run.results()


@pytest.mark.slow
def test_a_range_of_workers_saves_on_a_preemption_notice_and_carries_on_with_fewer(lora_run, tmp_path):
    folder, start = tmp_path / "run", [sys.executable, Path(__file__).parents[1] / "second_node.py"]
    # Saving every step slows the run down enough for the notice to come in the middle of it.
    overrides = ["cluster.workers=[1, 2]", "train.checkpoint_every=1"]
    with (
        private_ray(cpus=1, gpus=0) as started,
        subprocess.Popen(start, env=os.environ | (joining := started()), stdin=PIPE, stdout=PIPE) as node,
    ):
        assert node.stdout.readline() == b"up\n"
        with Training(lora_run.job, folder, *overrides, cluster=joining | IMPATIENT) as training:
            training.wait_for_step(1)
            os.write(node.stdin.fileno(), b"\n")
            training.wait_until(lambda: "about to be taken away" in training.stderr, "the notice")
            kill(psutil.Process(node.pid).children(recursive=True))
            stderr = training.end(0).stderr
    assert [data["workers"] for data in training.events("init")] == [2, 1], stderr
    assert Run(lora_run.job, folder).results() == lora_run.results()

"""What each release stored opens and resumes. The folders in releases/ are never changed."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests import sessions, tiny
from tests.commands import TRUETUNE, logged, truetune
from tests.finished import read_json
from tools.make_fixture import SWEEP
from truetune.job.schema import Job, flatten
from truetune.runs.upgrade import upgrade
from truetune.storage.location import files_in

RELEASES = Path(__file__).with_name("releases")
LATEST = RELEASES / "0.3.0-eb39e1e"
JOBS = ["pairs", "chat", "dpo", "grpo", "qlora"]


@pytest.mark.parametrize(
    "release",
    [
        pytest.param(path, id=path.name, marks=[pytest.mark.slow] * (path.name in ("0.1.0", "0.2.0-sharded", "0.3.0")))
        for path in sorted(path.parent for path in RELEASES.glob("*/ending.json"))
    ],
)
def test_a_stopped_run_resumes_to_the_end_that_its_release_reached(cli, cluster, release):
    shutil.copytree(release, ".", dirs_exist_ok=True)
    saved, ending = int(max(Path("run/checkpoints").iterdir()).name[5:]), read_json(Path("ending.json"))
    assert 0 < saved < ending["total_steps"]
    cache = {name: path.stat().st_mtime_ns for name, path in files_in(Path(), "teacher-cache/*/part-*").items()}
    assert bool(cache) == ("top_k" in Path("job.yaml").read_text())

    truetune("train", "job.yaml", env=cluster)

    steps = [event["data"]["step"] for event in logged("run", "training_step")]
    assert steps == list(range(1, ending["total_steps"] + 1))  # none was taken twice
    final = read_json(Path("run/summary.json"))["final_val"]
    assert final["loss"] == pytest.approx(ending["final_val"]["loss"], abs=1e-4)
    assert {name: path.stat().st_mtime_ns for name, path in files_in(Path(), "teacher-cache/*/part-*").items()} == cache
    assert cli("verify", "run").returncode == 0


@pytest.mark.parametrize("path", sorted(RELEASES.rglob("run.json")), ids=lambda path: str(path.relative_to(RELEASES)))
def test_no_key_that_makes_the_model_is_left_to_todays_default(path):
    """If this fails, add the new key to BEFORE_THE_KEY in runs/upgrade.py."""
    job = upgrade(read_json(path))["job"]
    read = Job.model_validate(job)
    assert {key for key in read.identity() if key not in flatten(job) and not key.endswith("kwargs")} == set()


def unpack(state):
    shutil.copytree(LATEST, ".", dirs_exist_ok=True)
    Path(state).rename("runs")


def as_it_ended(name):
    return read_json(LATEST / "finished" / name / "summary.json")


@pytest.mark.parametrize("name", JOBS)
def test_a_stopped_run_goes_on_with_the_defaults_that_it_began_with(name):
    unpack("stopped")
    session = sessions.begin(Path(f"{name}.yaml"))
    assert 0 < session.state.step < 30
    sessions.train(session)
    losses = [point["val_loss"] for point in session.state.history if "val_loss" in point]
    assert losses[-1] == pytest.approx(as_it_ended(name)["final_val"]["loss"], abs=1e-4)
    if name != "grpo":  # on another processor, one draw may fall otherwise
        ended = load_file(LATEST / "finished" / name / "checkpoints/step-000030/weights.safetensors")
        torch.testing.assert_close(
            {key: x.detach() for key, x in session.trainer.model.trained.items()}, ended, rtol=0, atol=1e-4
        )


@pytest.mark.parametrize("name", [*JOBS, "sweep"])
def test_a_finished_run_verifies_and_answers(cli, name):
    unpack("finished")
    for run in Path("runs", name).rglob("run.json"):
        assert cli("verify", run.parent).returncode == 0
    assert cli("generate", f"runs/{name}", "the cat", "--max-new-tokens", 2).returncode == 0
    assert {each.split()[1] for each in cli("runs").stdout.splitlines()[1:]} == {"finished"}


@pytest.mark.parametrize("name", ["pairs", *(pytest.param(each, marks=pytest.mark.slow) for each in JOBS[1:])])
def test_a_stopped_run_of_the_latest_release_ends_through_the_command(cli, cluster, name):
    unpack("stopped")
    done = truetune("train", f"{name}.yaml", env=cluster)
    assert (
        "The bytes may differ from those of an unbroken run: " in done.stderr and 'truetune was "0.3.0"' in done.stderr
    )
    assert 'data.pair_tokens="apart"' in done.stderr
    summary = read_json(Path("runs", name, "summary.json"))
    assert summary["final_val"]["loss"] == pytest.approx(as_it_ended(name)["final_val"]["loss"], abs=1e-4)
    assert cli("verify", f"runs/{name}").returncode == 0


@pytest.mark.slow
def test_a_stopped_sweep_ends_with_the_winner_that_its_release_chose(cluster):
    unpack("stopped")
    truetune("sweep", "sweep.yaml", *SWEEP, env=cluster)
    ours, theirs = (read_json(folder / "sweep/sweep.json") for folder in (Path("runs"), LATEST / "finished"))
    assert ours["best"] == theirs["best"]
    assert [x["score"] for x in ours["trials"]] == pytest.approx([x["score"] for x in theirs["trials"]], abs=1e-4)


@pytest.mark.slow
def test_a_finished_run_replays_to_its_loss_and_the_release_is_named_if_the_bytes_differ(cluster):
    unpack("finished")
    done = subprocess.run(
        [*TRUETUNE, "verify", "runs/chat", "--replay"], env=os.environ | cluster, capture_output=True, text=True
    )
    assert done.returncode == 0 or 'truetune was "0.3.0"' in done.stderr.partition("The replay gave other bytes.")[2]
    loss = float(re.findall(r"step 30: val_loss ([\d.]+)", done.stderr)[0])
    assert loss == pytest.approx(read_json(Path("runs/chat/summary.json"))["final_val"]["loss"], abs=2e-4)


def test_a_mixture_of_0_2_keeps_the_targets_that_peft_chose(model_of):
    job = tiny.write_job(Path(), model_of("mixtral"), tiny.rows(4), lora={"r": 2, "dropout": 0})
    assert not any("experts" in name for name in sessions.fresh(job).trainer.model.trained)
    sessions.begin_as_release_0_2(job)
    trained = sessions.begin(job).trainer.model.trained
    assert trained["model.layers.0.mlp.experts.base_layer.lora_A.default.weight"].shape == (16, 32)
    assert "model.layers.0.mlp.gate.lora_A.default.weight" in trained

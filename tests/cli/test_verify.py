"""`truetune verify`, on copies of a finished run."""

import json
import shutil

import pytest

from tests.commands import truetune
from tests.finished import read_json


@pytest.fixture
def run(lora_run, llama, tmp_path):
    """A run folder whose record points at copies of its data and its base model."""
    folder = lora_run.copy(tmp_path / "run").folder
    record = read_json(folder / "run.json")
    record["pins"]["model"]["name"] = str(shutil.copytree(llama, tmp_path / "base"))
    for split in ("train", "val"):
        record["pins"][split]["file"] = str(shutil.copy(record["pins"][split]["file"], tmp_path))
    (folder / "run.json").write_text(json.dumps(record))
    return folder


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)


def test_an_untouched_run_passes(cli, run):
    outcome = cli("verify", run)
    assert outcome.returncode == 0
    *lines, verdict = outcome.stdout.splitlines()
    assert {line[8:20].strip() for line in lines} == {
        *("train data", "val data", "base model", "adapter", "model", "checkpoint")
    }
    assert verdict.endswith("matches its record.")


@pytest.mark.parametrize(
    ("part", "file"),
    [
        ("train data", "train.jsonl"),
        ("val data", "val.jsonl"),
        ("base model", "base/model.safetensors"),
        ("base model", "base/tokenizer.json"),
        ("adapter", "run/adapter/adapter_model.safetensors"),
        ("model", "run/model/model.safetensors"),
        ("model", "run/model/config.json"),
        ("checkpoint", "run/checkpoints/step-000040/weights.safetensors"),
    ],
)
def test_one_changed_bit_is_named(cli, run, tmp_path, part, file):
    flip_a_bit(tmp_path / file)
    outcome = cli("verify", run)
    assert outcome.returncode == 1
    assert f"{part}: {file.rpartition('/')[2]} has changed." in outcome.stderr
    assert outcome.stdout.count("DIFFERS") == 1


def test_missing_and_added_files_are_named(cli, run):
    (run / "adapter" / "adapter_config.json").rename(run / "model" / "adapter_config.json")
    stderr = cli("verify", run).stderr
    assert "adapter: adapter_config.json can't be read" in stderr
    assert "model: adapter_config.json has been added" in stderr


def test_what_can_not_be_verified_is_refused(cli, run, tmp_path):
    assert "not a run folder" in cli("verify", tmp_path).refusal()
    assert "Add --replay" in cli("verify", run, "--from=39").refusal()
    assert "no checkpoint of step 7. Choose from 0, " in cli("verify", run, "--replay", "--from=7").stderr
    (run / "summary.json").unlink()
    assert "isn't finished" in cli("verify", run).refusal()


def test_a_replay_from_a_checkpoint_gives_the_same_bytes_and_leaves_no_trace(cluster, run):
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    outcome = truetune("verify", run, "--replay", "--from=36", "--workers=1", env=cluster)
    assert "Resuming after step 36" in outcome.stderr
    assert outcome.stdout.endswith("the replay gave the same bytes.\n")
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_replay_keeps_the_recorded_kernels_warns_of_changes_and_can_fail(cluster, run):
    record = read_json(run / "run.json")
    record["device"] |= {"path": "plain", "matmul": "torch", "threads": 2}
    record["versions"]["torch"] = "1.0"
    (run / "run.json").write_text(json.dumps(record))
    outcome = truetune("verify", run, "--replay", "--workers=1", env=cluster, expect=1)
    assert "plain path" in outcome.stderr
    [warning] = [line for line in outcome.stderr.splitlines() if "The bytes may differ" in line]
    assert 'cluster.cpus_per_worker was 2 and is now 1; torch was "1.0" and is now' in warning
    assert "kernel" not in warning
    assert "The replay gave other bytes. replay: adapter/adapter_model.safetensors differs" in outcome.stderr

"""`truetune runs` and `truetune cache`."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
from huggingface_hub.utils import _cache_assets

from tests import sessions, tiny
from tests.finished import read_json
from truetune.runs.folder import RunFolder
from truetune.storage.location import locate
from truetune.storage.usage import USED


def test_runs_lists_each_state(cli, llama):
    done, _ = sessions.finish(tiny.write_job(Path(), llama, tiny.rows(16), tiny.rows(2, "v")))
    for name in ("running", "stopped", "failed", "damaged\x1b[2J"):
        shutil.copytree(done, f"runs/{name}", ignore=shutil.ignore_patterns("summary.json"))
    Path("runs/failed/failure.json").write_text('{"status": "FAILED", "cause": "Out of memory."}')
    Path("runs/damaged\x1b[2J/run.json").write_text("{")
    with RunFolder(locate("runs/running")).lock():
        listed = {Path(each["output"]).name: each for each in json.loads(cli("runs", "--json").stdout)}
    assert {name: each["state"] for name, each in listed.items()} == {
        "tiny": "finished",
        "damaged\x1b[2J": "damaged",
    } | {name: name for name in ("running", "stopped", "failed")}
    loss, shown = read_json(done / "summary.json")["final_val"]["loss"], cli("runs")
    assert any("2/2" in line and f"val_loss {loss:.4f} at step 2" in line for line in shown.stdout.splitlines())
    assert "\x1b" not in shown.stdout + shown.stderr
    assert "is not a folder" in cli("runs", "nowhere").refusal()


@pytest.mark.parametrize(
    "damage", ["[]", "null", "{}", {"job": None}, {"job": {"train": 3}}, {"pins": []}, {"format_version": "a"}]
)
def test_one_damaged_record_hides_no_other_run(cli, lora_run, damage):
    for name in ("good", "bad"):
        shutil.copytree(lora_run.folder, f"runs/{name}")
    record = Path("runs/bad/run.json")
    record.write_text(damage if isinstance(damage, str) else json.dumps(read_json(record) | damage))
    listed = {Path(each["output"]).name: each["state"] for each in json.loads(cli("runs", "--json").stdout)}
    assert listed == {"good": "finished", "bad": "damaged"}


def test_runs_says_when_the_best_step_is_not_the_saved_one(cli, llama):
    val = [tiny.row("v", "a", " zzz qqq xxx")]  # which training makes less likely
    train = {"epochs": 20, "batch_size": 4, "learning_rate": 0.01, "keep": "last"}
    sessions.finish(tiny.write_job(Path(), llama, tiny.rows(4), val, train=train))
    assert "(its model is from step 20)" in cli("runs").stdout


def test_runs_finds_the_best_step_in_the_logs(cli, lora_run):
    [listed] = json.loads(cli("runs", lora_run.folder, "--json").stdout)
    epochs = read_json(lora_run.folder / "summary.json")["epochs"]
    assert listed["best"]["val_loss"] == min(epoch["val_loss"] for epoch in epochs)
    assert listed["best"].keys() == {"val_loss", "val_f1"}


def test_cache_prunes_what_is_old_and_nothing_of_the_users(cli, llama, gemma, monkeypatch, tmp_path):
    monkeypatch.setattr(_cache_assets, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    distill = {"teacher": {"name": str(gemma)}, "top_k": 4}
    job = tiny.write_job(Path(), llama, tiny.rows(4), distill=distill, data={"cache": "runs/teacher-cache"})
    first = sessions.train(sessions.begin(job, "output=runs/first"))[0]["loss"]
    parts = list(Path("runs").glob("*/*/part-*"))
    (mine := Path("runs/teacher-cache", f"v1-{'0' * 32}", "notes.txt")).parent.mkdir()
    mine.write_text("mine")
    assert {line.split()[0] for line in cli("cache").stdout.splitlines()[1:-1]} >= {"teacher", "tokens"}
    assert "Deleted 0 of" in cli("cache", "--prune").stdout
    for path in (*parts, parts[0].with_name(USED), mine):
        os.utime(path, (0, time.time() - 31 * 86400))
    assert "Deleted 1 of 2 entries" in cli("cache", "runs/teacher-cache", "--prune").stdout
    assert (mine.exists(), parts[0].exists(), len(list(Path("runs").glob("*/*/*.arrow")))) == (True, False, 1)
    cli("cache", "--prune", "--older-than=0", "--kind=tokens")
    assert not list(Path("runs").glob("*/*/*.arrow"))
    assert sessions.train(sessions.begin(job, "output=runs/second"))[0]["loss"] == first
    assert "Choose from tokens" in cli("cache", "--kind=token").refusal()

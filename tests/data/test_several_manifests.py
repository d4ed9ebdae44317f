"""A split that is a list of manifests."""

import json
from pathlib import Path

import pytest

from tests import sessions, tiny
from truetune.job.file import load_job

ROWS = tiny.rows(11)


def write_job(folder, model, *parts):
    pins = [tiny.write_manifest(folder / f"{n}.jsonl", rows) for n, rows in enumerate(parts)]
    return tiny.write_job(folder, model, ROWS, tiny.rows(2, "v"), data={"train": pins})


def test_they_train_as_one_file_does(tmp_path, llama):
    one = sessions.fresh(tiny.write_job(tmp_path, llama, ROWS))
    no_last_newline = "\n".join(map(json.dumps, ROWS[:4])).encode()
    several = sessions.fresh(write_job(tmp_path, llama, no_last_newline, ROWS[4:]))
    assert [step["loss"] for step in sessions.train(several)] == [step["loss"] for step in sessions.train(one)]
    assert several.planned.data.indexes["train"].where(4) == f"{tmp_path}/1.jsonl line 1"


@pytest.mark.parametrize(
    ("second", "parts"),
    [
        ([ROWS[5], ROWS[2]], ['1.jsonl line 2: id "t2" is already on line 3 of', "0.jsonl"]),
        ([ROWS[5], tiny.row("v1")], ['val.jsonl line 2: id "v1" is also in', "1.jsonl line 2"]),
        ([tiny.row("long", "x" * 2000)], ["1.jsonl line 1: the row is 2,004 tokens"]),
    ],
)
def test_a_fault_names_its_own_file(cli, tmp_path, llama, second, parts):
    message = cli("check", write_job(tmp_path, llama, ROWS[:4], second)).refusal()
    assert all(part in message for part in parts), message


def test_each_has_its_pin_and_its_overrides(cli, tmp_path, llama):
    pins = [tiny.write_manifest(Path(f"{n}.jsonl"), [ROWS[n]])["sha256"] for n in range(2)]
    job = Path("job.yaml")
    job.write_text(f"name: a\nmodel: {{name: {llama}}}\ndata:\n  train:\n  - 0.jsonl  # old\n  - path: 1.jsonl\n")
    assert "0.jsonl: has no pin (data.train.0.sha256)" in cli("check", job).refusal()
    assert cli("pin", job).returncode == 0
    assert [pin.sha256 for pin in load_job(job).data.train] == pins
    assert "# old" in job.read_text()
    assert "1.jsonl: its SHA-256 isn't" in cli("check", job, f"data.train.1.sha256={pins[0]}").refusal()
    assert "data.train is a list of 2" in cli("check", job, "data.train.path=x").refusal()
    assert "at least one manifest" in cli("check", job, "data.train=[]").refusal()
    job.write_text(job.read_text().replace("path: 1", "paht: 1"))
    assert 'line 6: unknown key "data.train.1.paht". Did you mean data.train.1.path?' in cli("check", job).refusal()

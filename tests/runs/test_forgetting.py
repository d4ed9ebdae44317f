"""`truetune forget` makes a run that doesn't depend on the removed rows, and holds none of their text."""

import json
import shutil

import pytest

from tests import sessions, tiny
from tests.runs.test_reuse import all_of, models, objective_job, plain_job, run, summary  # noqa: F401
from truetune import load_manifest
from truetune.errors import InputError
from truetune.job.hashes import hash_files
from truetune.preflight.forgetting import write_without
from truetune.runs.folder import RunFolder
from truetune.runs.verification import verify
from truetune.storage.location import locate

SECRET = "zqxjv"


def forget(source, ids, output):
    write_without(RunFolder(locate(source)), ids, RunFolder(locate(output)))
    return sessions.finish(output / "job.yaml", "train.samples=4", from_run=source)[0]


def steps_of(job):
    """Returns the ids in each step of a job."""
    planned = sessions.plan(job)
    ids = [each.id for each in sessions.examples(planned)]
    return [[ids[at] for at in batch.positions] for batch in planned.data.training.batches()]


@pytest.mark.parametrize(
    "objective",
    [
        "lora",
        "dpo",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("every weight", "cached teacher", "grpo")),
    ],
)
def test_two_runs_that_differed_only_in_the_rows_end_alike(tmp_path, models, objective):  # noqa: F811
    job, _ = objective_job(objective, tmp_path, models)
    job["train"] |= {"checkpoint_every": 1, "epochs": 1}
    del job["data"]["val"]  # so that a sample of the train rows is measured, the forgotten ones among them
    source = run(tmp_path, "old", job, None, "train.samples=4")
    before = steps_of(tmp_path / "old.yaml")
    ids = set(before[4])  # a whole step
    job["data"]["train"][0]["rows"] = [
        each | {"id": f"{SECRET}{each['id']}", "prompt": f"{SECRET} " * 30 + each["prompt"]}
        if each["id"] in ids
        else each
        for each in job["data"]["train"][0]["rows"]
    ]
    other = run(tmp_path, "other", job, None, "train.samples=4")
    assert all_of(source)["files"] != all_of(other)["files"]

    one, two = forget(source, ids, tmp_path / "one"), forget(other, {SECRET + each for each in ids}, tmp_path / "two")
    assert (
        all_of(one)
        == all_of(two)
        == all_of(sessions.finish(one / "job.yaml", f"output={tmp_path}/fresh", "train.samples=4")[0])
    )
    assert hash_files(one / "data") == hash_files(two / "data")
    assert steps_of(one / "job.yaml") == [[each for each in step if each not in ids] for step in before]
    if objective != "cached teacher":  # whose entries may round otherwise beside other rows
        assert summary(one)["reused_steps"] == 4
    holders = {
        run: [each for each in run.rglob("*") if each.is_file() and SECRET.encode() in each.read_bytes()]
        for run in (other, two)
    }
    assert holders[other]
    assert not holders[two]


def test_the_defaults_are_chosen_again_without_the_rows(tmp_path, models):  # noqa: F811
    """One of the runs had a text of many windows, which made its data large and its packs many."""
    results, defaults = [], []
    for name, text in {"short": "a cat", "long": "the red dog sees a cat " * 300}.items():
        job = plain_job(models, [*tiny.rows(5), tiny.text_row("gone", text)]) | {"train": {"batch_size": 1}}
        job["data"]["max_seq_len"] = 40
        job["data"]["train"][0]["rows"][-1]["text"] = text * (3 if name == "long" else 1)
        source = run(tmp_path, name, job)
        defaults.append(json.loads((source / "run.json").read_text())["job"]["train"]["epochs"])
        results.append(all_of(forget(source, {"gone"}, tmp_path / f"{name}-forgotten")))
    assert defaults == [3, 1]
    assert results[0] == results[1]


def test_the_new_folder_stands_alone_with_its_stages_and_its_validation_rows(tmp_path, models):  # noqa: F811
    job = plain_job(models, epochs=1)
    job["data"]["train"] += [
        {"rows": tiny.rows(6, "n"), "stage": 2},
        job["data"]["train"][0] | {"stage": 2, "repeat": 0.2},
    ]
    source = run(tmp_path, "old", job)
    result = forget(source, {"n3", "v1"}, tmp_path / "new")
    assert summary(result)["reused_steps"] >= 10
    assert summary(result)["val_examples"] == 2
    pin = json.loads((result / "run.json").read_text())["pins"]["val.0"]
    assert [row.id for row in load_manifest(pin["file"], sha256=pin["sha256"], split="val")] == ["v0", "v2"]
    again = forget(result, {"t0"}, tmp_path / "again")
    assert (again / "data/train-1.jsonl").read_text().count("forgotten") == 1
    assert (again / "data/train-2.jsonl").read_text().count("forgotten") == 1
    shutil.rmtree(source)
    shutil.rmtree(tmp_path / "old-data")
    moved = result.rename(tmp_path / "moved")
    assert [finding.faults for finding in verify(RunFolder(locate(moved))) if finding.faults] == []


def test_an_exact_copy_must_be_forgotten_too(tmp_path, models):  # noqa: F811
    rows = [*tiny.rows(4), tiny.rows(1)[0] | {"id": "copy", "metadata": {"n": 1}}]
    source, output = (
        RunFolder(locate(run(tmp_path, "old", plain_job(models, rows)))),
        RunFolder(locate(tmp_path / "new")),
    )
    with pytest.raises(InputError, match='exact copies of those to forget: "copy"'):
        write_without(source, {"t0"}, output)
    assert not output.path.exists()
    write_without(source, {"t0", "copy"}, output)
    assert rows[0]["prompt"] not in (tmp_path / "new/data/train.jsonl").read_text()


def test_mistakes_are_refused_before_anything_is_lost(tmp_path, models):  # noqa: F811
    rows = [*tiny.rows(4), tiny.rows(1)[0] | {"id": "twin", "target": " a dog"}]
    source = RunFolder(locate(run(tmp_path, "old", plain_job(models, rows))))
    output = RunFolder(locate(tmp_path / "new"))
    with pytest.raises(InputError, match=r'no row of .* has the id "t9"'):
        write_without(source, {"t1", "t9"}, output)
    assert not output.path.exists()
    for inside in (source.path, source.path / "below"):
        with pytest.raises(InputError, match="is the old run"):
            write_without(source, {"t1"}, RunFolder(inside))
    assert write_without(source, {"t0"}, output).same_prompt == ["twin"]
    written = hash_files(output.path)
    with pytest.raises(InputError, match="holds another run, or other data"):
        write_without(source, {"t1"}, output)
    write_without(source, {"t0"}, output)
    assert hash_files(output.path) == written

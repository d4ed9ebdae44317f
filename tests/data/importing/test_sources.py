"""Importing several files, folders and standard input."""

import io
import json
from pathlib import Path

import pytest

from tests.chat_shapes import assistant, user
from tests.data.importing.files import read


def write(*names):
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        name.write_text(json.dumps({"text": str(name)}) + "\n")


@pytest.fixture
def take(cli):
    return lambda *arguments: cli("data", "import", *arguments, "--output", "out.jsonl", "--overwrite")


def texts(outcome):
    assert outcome.returncode == 0, outcome.stderr
    return [row["text"] for row in read()]


def test_files_globs_and_folders_keep_their_order(take):
    write(*(names := ["d/part-2.jsonl", "d/part-10.jsonl"]), "d/.hidden.jsonl", "d/_SUCCESS", "d/README.md")
    assert texts(take("d")) == texts(take("d/part-*")) == texts(take("**/part-*.jsonl")) == names
    assert texts(take(*names[::-1])) == names[::-1]
    assert "is named twice" in take("d", names[0]).refusal()


def test_a_folder_gives_one_split_and_says_what_it_left(take):
    write("d/train.jsonl", "d/test.jsonl", "d/valid/0.jsonl")
    outcome = take("d")
    assert texts(outcome) == ["d/train.jsonl"] and "2 other files were not read" in outcome.stderr
    assert texts(take("d", "--split", "val")) == ["d/valid/0.jsonl"]


@pytest.mark.parametrize("names", [["d/*.jsonl"], ["d/dev.jsonl", "d/more.jsonl", "d/test.jsonl", "d/train.jsonl"]])
def test_a_glob_gives_one_split_whoever_expands_it(take, names):
    write("d/dev.jsonl", "d/more.jsonl", "d/test.jsonl", "d/train.jsonl")
    assert '--split with one of ["test", "train", "validation"]' in take(*names).refusal()
    assert texts(take(*names, "--split", "train")) == ["d/more.jsonl", "d/train.jsonl"]
    assert texts(take(*names, "--split", "validation")) == ["d/dev.jsonl"]
    assert len(texts(take(*names, "--split", "all"))) == 4


@pytest.mark.parametrize(
    ("stems", "missing"),
    [
        (["train-00000-of-00003", "train-00002-of-00003"], 1),
        (["c4.00001-of-00002"], 0),
        (["a_1_of_3", "a_2_of_3"], 3),
        (["part-00000-f3", "part-00002-a1"], 1),
        (["0001", "0002", "0004"], 3),
        (["2024-01", "2024-03", "2024-04"], None),
        (["train_2021", "train_2023"], None),
        (["shard1", "shard2"], None),
    ],
)
def test_a_missing_shard_is_refused(take, stems, missing):
    write(*(names := [f"d/{stem}.jsonl" for stem in stems]))
    for arguments in (["d"], ["d/*"], *([names] if names[1:] else [])):
        if missing is not None:
            assert f"lacks number {missing}." in take(*arguments).refusal()
            arguments = [*arguments, "--allow-missing-shards"]
        assert texts(take(*arguments)) == names
    assert texts(take(names[0])) == names[:1]


def test_a_file_named_as_a_test_split_is_not_trained_on(take):
    write("sums_test.jsonl", "eval.jsonl", "latest.jsonl")
    assert texts(take("sums_test.jsonl")) and read()[0]["metadata"] == {"source_split": "test"}
    assert "--split train" in take("sums_test.jsonl", "--val-output", "val.jsonl").refusal()
    assert "--split validation" in take("eval.jsonl").refusal()
    for arguments in ["sums_test.jsonl", "--split=train"], ["eval.jsonl", "--split=validation"], ["latest.jsonl"]:
        assert texts(take(*arguments)) and "metadata" not in read()[0]


@pytest.mark.parametrize(
    ("names", "argument", "cause"),
    [
        ([], "nothing", "nothing: is missing"),
        ([], "data/train.jsonl", "data/train.jsonl: is missing"),
        ([], "*.csv", "no file matches"),
        (["d/a.bin"], "d", "no file of a known format"),
        (["d/a.jsonl", "d/a.csv"], "d", "several formats"),
        (["d/test.jsonl"], "d", 'has no split "train"'),
        (["d/train_sft.jsonl", "d/train_prefs.jsonl"], "d", '["train_prefs", "train_sft"]'),
        (["d/x/train.jsonl", "d/y/train.jsonl"], "d", "Pass --subset"),
        (["d/train-00000-of-00002.jsonl"], "d", "has 1 of the 2 shards"),
        (["a.jsonl", "out.jsonl"], "*.jsonl", "is also an input"),
    ],
)
def test_refusals(take, names, argument, cause):
    write(*names)
    assert cause in take(argument).refusal()


def test_a_skipped_row_names_its_file(take):
    write("a.jsonl")
    Path("b.csv").write_text("prompt,completion\n1,\n2,3\n")
    assert take("a.jsonl", "b.csv", "--skipped", "bad.jsonl").returncode == 0
    assert [(each["file"], each["place"]) for each in read("bad.jsonl")] == [("b.csv", "line 2")]
    assert [row.get("target") for row in read()] == [None, "3"]


def test_standard_input(take, monkeypatch):
    def piped(content, *flags):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
        return take("-", *flags)

    assert texts(piped(b'{"text": "a"}')) == texts(piped(b"text\na", "--format", "csv")) == ["a"]
    assert "standard input: isn't JSON" in piped(b"text\na").refusal()


def test_what_datasets_saves(take):
    datasets = pytest.importorskip("datasets")
    chat = [user("a"), assistant("b", reasoning_content="c")]
    kinds = {"chat": datasets.List(datasets.Json()), "label": datasets.ClassLabel(names=["cold", "warm"])}
    features = datasets.Features(kinds | {"text": datasets.Value("string")})
    rows = datasets.Dataset.from_list([{"chat": chat, "label": n, "text": f"t{n}"} for n in (1, 0)], features)
    datasets.DatasetDict(train=rows, test=rows.select([1])).save_to_disk("d", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk("d")["train"].map(lambda row: row)  # leaves a cache beside the shards
    rows.to_parquet("a.parquet")

    def targets(*arguments):
        assert take(*arguments, "--prompt", "text", "--target", "label").returncode == 0
        return [row["target"] for row in read()]

    assert targets("d") == targets("d/train") == targets("a.parquet") == ["warm", "cold"]
    assert targets("d", "--split", "test") == ["cold"]
    assert targets("d", "--class-numbers") == ["1", "0"]
    assert take("d", "--messages", "chat").returncode == 0
    assert read()[0]["messages"] == chat


def test_a_glob_and_a_folder_in_a_bucket(take, remote):
    for name in "ba":
        (remote / f"{name}.jsonl").write_bytes(json.dumps({"text": name}).encode())
    assert texts(take(remote)) == texts(take(f"{remote}/*.jsonl")) == ["a", "b"]


def test_splits_of_any_name_stay_apart(take):
    write("d/sft/0.jsonl", "d/prefs/0.jsonl", "e/train-1.jsonl", "e/train_part2.jsonl", "e/extra.jsonl", "f/a.jsonl")
    Path("d/dataset_dict.json").write_text('{"splits": ["sft", "prefs"]}')
    assert '["prefs", "sft"]' in take("d").refusal()
    assert texts(take("d", "--split", "sft")) == ["d/sft/0.jsonl"]
    assert texts(take("e")) == ["e/train-1.jsonl", "e/train_part2.jsonl"]
    assert texts(take("e", "--split", "extra")) == ["e/extra.jsonl"]
    assert "Correct --split" in take("f", "--split", "typo").refusal()


def test_a_test_folder_is_refused_and_files_that_are_set_aside_are_warned_of(take):
    write("d/test/source.jsonl", "d/test/_a.jsonl")
    assert "held-out" in take("d/test").refusal()
    outcome = take("d/test", "--split", "test")
    assert texts(outcome) == ["d/test/source.jsonl"]
    assert "_a.jsonl" in outcome.stderr

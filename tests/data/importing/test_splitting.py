"""Samples, labels in proportion, and adding manifests to a job."""

import hashlib
from collections import Counter
from pathlib import Path

import pytest

from tests.data.importing.files import NAMED, delimited, pairs, read
from truetune.errors import InputError
from truetune.job.additions import with_manifest
from truetune.job.document import parse
from truetune.job.file import load_job
from truetune.job.schema import ManifestPin

SIZES = {"ant": 100, "bee": 60, "cod": 30, "doe": 10}
SORTED = [(f"{label} {n}: ", label) for label, size in SIZES.items() for n in range(size)]


def labels(name="out.jsonl"):
    return Counter(row.get("target") or row["messages"][-1]["content"] for row in read(name))


@pytest.mark.parametrize("flags", [(), ("--chat",)])
def test_labels_keep_their_shares_in_every_split(run, flags):
    said = run("a.csv", delimited(SORTED), *NAMED, *flags, "--val-output=v", "--test-output=t", "--test-fraction=.2")
    for name, tenths in ("out.jsonl", 7), ("v", 1), ("t", 2):
        assert labels(name) == {label: size * tenths // 10 for label, size in SIZES.items()}
    assert ['"cod"', "21", "3", "6"] in map(str.split, said.stdout.splitlines())


def test_a_prompt_with_two_labels_stays_on_one_side_and_a_rare_label_is_trained_on(imported):
    rows = [*SORTED, *((prompt.upper(), "bee") for prompt, _ in SORTED[:50]), ("eel: ", "eel")]
    train = imported("a.csv", delimited(rows), *NAMED, "--val-output=v", "--val-fraction=0.6")
    assert not {row["prompt"].lower() for row in train} & {row["prompt"].lower() for row in read("v")}
    assert labels()["eel"] == 1 and abs(len(read("v")) - 0.6 * len(rows)) <= 2


def test_a_sample_follows_its_seed_and_not_the_order_of_the_file(imported):
    def drawn(rows, *flags):
        return pairs(imported("a.csv", delimited(rows), *NAMED, "--sample", *flags))

    first = drawn(SORTED, 20)
    assert labels() == {label: size // 10 for label, size in SIZES.items()}
    assert drawn(SORTED[::-1], 20, "--seed=0") == first[::-1] and drawn(SORTED, 20, "--seed=1") != first
    assert [label for _, label in drawn(SORTED, 4)] == list(SIZES)
    assert drawn(SORTED, 999) == SORTED
    assert len(drawn([(prompt, prompt) for prompt, _ in SORTED], 30, "--val-output=v")) == 27


def test_a_limit_says_what_it_left(run):
    def said(limit, ending=""):
        return run("a.csv", delimited(SORTED) + ending, *NAMED, "--overwrite", "--limit", limit).stderr

    assert "only 2 of the 4 labels" in said(120) and "--sample 120" in said(120)
    assert said(200) == ""
    assert "there are more" in said(200, '"broken') and len(read()) == 200


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize(
    "data",
    [
        "\n  train:  # one\n    path: a  # two\n    # three\n    sha256: '00'\n    repeat: 2\n\n  # four\n  cache: c",
        "\n  train: a, b  # one\n  val:  # two",
        "\n  train:\n  - a  # one\n  - path: b\n    sha256: '00'  # two\n  val: [c, d,]",
        " {train: {path: a, sha256: '00'}, val: null}  # one",
        " {train: a}",
    ],
)
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_job_keeps_its_text_when_a_manifest_is_added(data, split, ending):
    text = f"name: j\ndata:{data}\n# five\nlora: {{}}".replace("\n", ending)
    edited = with_manifest(text, Path("j.yaml"), split, ManifestPin(path="new: 1", sha256="11"))
    old, new = (parse(each, "").values["data"].get(split) for each in (text, edited))
    added = {"path": "new: 1", "sha256": "11"}
    assert new == (added if old is None else [*old, added] if isinstance(old, list) else [old, added])
    assert [line.partition("#")[2] for line in edited.split(ending) if "#" in line] == [
        line.partition("#")[2] for line in text.split(ending) if "#" in line
    ]


def test_an_edit_that_would_change_another_key_is_refused():
    with pytest.raises(InputError, match="by hand"):
        with_manifest("data:\n  train: &a [x]\n  val: *a\n", Path("j.yaml"), "train", ManifestPin(path="b", sha256="1"))


def test_one_command_adds_manifests_to_a_job(cli, llama):
    def take(name, rows, *flags):
        Path("a.csv").write_text(delimited(rows))
        return cli("data", "import", "a.csv", *NAMED, f"--output={name}", f"--val-output={name}-val", *flags)

    take("one", SORTED, "--job=j.yaml", "--model", llama)
    job = Path("j.yaml")
    job.write_text(job.read_text().replace("max_seq_len: 1024", "max_seq_len: 40  # mine"))
    before = job.read_text()
    more = [(prompt, f"{n} again") for n, (prompt, _) in enumerate(SORTED)] + [("long " * 50, "x")]
    assert "--add-to j.yaml" in take("two", more, "--job=j.yaml", "--model", llama).refusal()
    assert "--id-prefix" in take("two", SORTED, "--add-to=j.yaml").refusal()
    assert job.read_text() == before and not Path("two").exists()
    for rows in more[1:], more, more:
        assert take("two", rows, "--add-to=j.yaml", "--overwrite").returncode == 0
    data = load_job(job).data
    assert [(pin.path, pin.sha256) for pin in data.pins.values()] == [
        (name, hashlib.sha256(Path(name).read_bytes()).hexdigest()) for name in ("one", "two", "one-val", "two-val")
    ]
    assert {row["prompt"] for row in read("two-val")} == {row["prompt"] for row in read("one-val")}
    assert data.max_seq_len > 40 and "# mine" in job.read_text()
    assert cli("check", "j.yaml").returncode == 0

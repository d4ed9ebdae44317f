"""`truetune data generate`, and the import of the prompts that it reads."""

import hashlib
import json
import re
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from tests import plain, sessions, tiny
from tests.commands import truetune
from truetune.cli.data import generating
from truetune.data.tokenize.question import Question
from truetune.evaluation.evaluator import Evaluator
from truetune.evaluation.written_rows import _message

ROWS, ROOM = tiny.prompt_rows(12), 6
FLAGS = ["--data=prompts.jsonl", "--output=out.jsonl", f"--max-new-tokens={ROOM}", "--batch-size=4"]
TURNS = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """A model that writes whole words, and ends some answers within ROOM."""
    model = plain.load(folder := tiny.save_model(tmp_path_factory.mktemp("teacher"), "phi"))
    with torch.no_grad():
        model.lm_head.bias[1:257] = -20
        model.lm_head.bias[0] = 2.5
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def here(monkeypatch):
    """Has the teacher answer in this process. Gets each batch that it is asked."""
    asked = []

    def map_here(method, candidate, batches, *_):
        evaluator = Evaluator(candidate, False, print)
        return (asked.append(batch) or method(evaluator, batch) for batch in batches)

    monkeypatch.setattr(generating, "ray_cluster", lambda *_: nullcontext())
    monkeypatch.setattr("truetune.launch.evaluation.map_on_cluster", map_here)
    return asked


def written(name="out.jsonl"):
    return list(map(json.loads, Path(name).read_bytes().splitlines()))


def test_two_ray_workers_write_the_teachers_greedy_answers_and_go_on_from_what_is_saved(
    cli, teacher, llama, cluster, here
):
    tiny.write_manifest(Path("prompts.jsonl"), ROWS)
    printed = truetune("data", "generate", teacher, *FLAGS, "--workers=2", env=cluster).stdout
    model, tokenizer, whole = (
        plain.load(teacher),
        AutoTokenizer.from_pretrained(teacher),
        Path("out.jsonl").read_bytes(),
    )
    answers = {each["id"]: plain.generate(model, tokenizer.encode(each["prompt"]), ROOM, [0]) for each in ROWS}
    expected = {name: tokenizer.decode(x[:-1]) for name, x in answers.items() if x[-1] == 0 and len(x) > 1}
    assert {row["id"]: row["target"] for row in written()} == expected
    assert 0 < len(expected) < len(ROWS)
    assert f"{len(expected)} rows, sha256 {hashlib.sha256(whole).hexdigest()}" in printed
    assert f"{sum(each[-1] != 0 for each in answers.values())} cut off" in printed
    assert sessions.train(sessions.fresh(tiny.write_job(Path(), llama, whole)))

    lost, damaged, _ = sorted(Path("out.jsonl.answers").glob("v2-*/*"))
    lost.unlink()
    damaged.write_bytes(damaged.read_bytes().replace(b": [", b": [1"))
    Path("out.jsonl").unlink()
    assert "4 of 12 answers are already written" in cli("data", "generate", teacher, *FLAGS).stderr
    assert (len(here), Path("out.jsonl").read_bytes()) == (2, whole)


def test_scorers_choose_among_samples_and_can_change_with_no_new_answers(cli, teacher, here):
    tiny.write_manifest(Path("prompts.jsonl"), ROWS)
    flags = "data", "generate", teacher, *FLAGS, "--samples=3", "--temperature=1", "--overwrite"
    assert cli(*flags).returncode == 0
    every, asked = written(), len(here)
    assert len({row["id"].partition("/")[0] for row in every}) < len(every)
    assert "below --min-score" in cli(*flags, "--metric", tiny.write_reward(Path()), "--min-score=2").stdout
    good = [row["id"] for row in every if sum(row["target"].encode()) % 5 >= 2 and row["metadata"]["n"] % 3]
    assert [row["id"] for row in written()] == good != []
    assert len(here) == asked
    outcome = cli(*flags, "--metric", tiny.write_reward(Path()), "--min-score=9")
    assert (outcome.returncode, [row["id"] for row in written()]) == (1, good)
    cli(*flags, "--seed=1")
    assert len(here) == 2 * asked and written() != every


def test_an_edited_output_or_another_requests_is_kept(cli, teacher, here):
    tiny.write_manifest(Path("prompts.jsonl"), ROWS)
    command, output = ("data", "generate", teacher, *FLAGS), Path("out.jsonl")
    assert [cli(*command).returncode for _ in range(2)] == [0, 0]
    whole, asked = output.read_bytes(), len(here)
    assert "out.jsonl is already there" in cli(*command, "--temperature=1").refusal()
    assert (output.read_bytes(), len(here)) == (whole, asked)
    output.write_bytes(edited := whole.partition(b"\n")[2])
    assert (cli(*command).returncode, output.read_bytes()) == (2, edited)
    assert (cli(*command, "--overwrite").returncode, output.read_bytes()) == (0, whole)
    shutil.rmtree("out.jsonl.answers")
    assert (cli(*command).returncode, output.read_bytes()) == (0, whole)


def test_a_conversations_last_answer_is_the_teachers_and_alone_is_learned(cli, teacher, here):
    tiny.write_manifest(Path("prompts.jsonl"), [tiny.chat_row("c", *TURNS), ROWS[0] | {"prompt": TURNS[:3]}])
    flags = "--chat-template=plain", "--samples=8", "--temperature=1", "--max-new-tokens=20"
    assert cli("data", "generate", teacher, *FLAGS, *flags).returncode == 0
    assert {row["id"].partition("/")[0] for row in written()} == {"c", "t0"}
    for row in written():
        assert row["messages"][:-1] == [TURNS[0], TURNS[1] | {"weight": 0}, TURNS[2]]
        assert row["messages"][-1]["content"] != "d"


@pytest.mark.parametrize("text", ["<think>\nwhy\n</think>\n\nso", "why</think>so"])
def test_reasoning_is_kept_apart_from_the_answer(text):
    assert _message(Question("", [], [], "", None, {}, "</think>"), text) == {
        "content": "so",
        "reasoning_content": "why",
    }


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (ROWS, ["--samples=2"], "at temperature 0 they would all be one answer"),
        (ROWS, ["--temperature=nan"], "--temperature: it must be 0"),
        (ROWS, ["--min-score=1"], "go with a scorer"),
        (ROWS, ["--metric=exact_match"], "is a prompt alone"),
        (ROWS, ["--output=prompts.jsonl"], "is also --data"),
        (ROWS, ["--output=notes.txt"], "holds something else"),
        ([tiny.text_row("x", "a cat")], [], "line 1: for .*, the row is plain text"),
        ([tiny.chat_row("c", *TURNS) | {"tools": [{"function": {"name": "f"}}]}], [], "line 1: the row has tools"),
    ],
)
def test_refusals_come_before_any_answer(cli, teacher, here, rows, flags, message):
    tiny.write_manifest(Path("prompts.jsonl"), rows)
    Path("notes.txt").write_text("mine")
    assert re.search(message, cli("data", "generate", teacher, *FLAGS, *flags).refusal())
    assert not here and not Path("out.jsonl.answers").exists()


@pytest.mark.parametrize(
    ("source", "flags", "prompt", "metadata"),
    [
        ({"prompt": "a"}, [], "a", None),
        ({"prompt": TURNS[:3]}, ["--prompt=prompt"], TURNS[:3], None),
        ({"prompt": TURNS[:3]}, [], TURNS[:3], None),
        ({"messages": TURNS[:1]}, [], TURNS[:1], None),
        ({"conversations": [{"from": "human", "value": "a"}]}, [], TURNS[:1], None),
        ({"q": "a", "n": [4]}, ["--prompt=Q: {q}", "--keep=n"], "Q: a", {"n": [4]}),
        (
            {"q": "a"},
            ["--prompt=q", "--system=Be brief."],
            [{"role": "system", "content": "Be brief."}, TURNS[0]],
            None,
        ),
    ],
)
def test_prompts_alone_are_imported(cli, source, flags, prompt, metadata):
    Path("source.jsonl").write_text(json.dumps(source))
    assert "They have no target" in cli("data", "import", "source.jsonl", "--output=out.jsonl", *flags).stdout
    [row] = written()
    assert (row["schema_version"], row["prompt"], row.get("metadata")) == ("truetune-prompt-v1", prompt, metadata)
    assert cli("data", "import", "out.jsonl", "--output=again.jsonl").returncode == 0
    assert written("again.jsonl") == [row]


def test_a_prompt_beside_a_column_that_may_be_its_answer_is_not_guessed_to_be_alone(cli, llama):
    Path("source.jsonl").write_text(json.dumps({"prompt": "a", "solution": "b"}))
    command = "data", "import", "source.jsonl", "--output=out.jsonl"
    assert "Name them with --prompt and --target" in cli(*command).refusal()
    assert (
        "needs a teacher or a reward" in cli(*command, "--prompt=prompt", "--job=j.yaml", f"--model={llama}").refusal()
    )

"""`truetune eval`."""

import json
import shutil
from pathlib import Path

import pytest
import sacrebleu
import torch

from tests import chat_shapes, plain, sessions, tiny
from tests.commands import truetune
from truetune.model.sampling import sampler

ROWS = [row | {"metadata": {"source_split": "test"}} for row in tiny.rows(14, "e")]
FLAGS = ["--data", "test.jsonl", "--metric", "chrf", "--max-new-tokens", 8]


@pytest.fixture(autouse=True)
def _rows():
    tiny.write_manifest(Path("test.jsonl"), ROWS)


def lines(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def test_two_models_against_a_plain_computation(cli, llama, model_of, monkeypatch):
    monkeypatch.setitem(sampler.GROUP_ROWS, "cpu", 4)
    folders, tokenizer = [llama, model_of("mamba")], tiny.tokenizer()
    outcome = cli("eval", *folders, *FLAGS, "--json", "--output", "out.jsonl")
    printed, written = json.loads(outcome.stdout), iter(lines("out.jsonl"))
    assert printed["rows"] == len(ROWS)
    for folder, found in zip(folders, printed["models"], strict=True):
        model, scores, losses = plain.load(folder), [], []
        for row in ROWS:
            prompt, target = tokenizer.encode(row["prompt"]), [*tokenizer.encode(row["target"]), 0]
            answer = tokenizer.decode(plain.generate(model, prompt, 8, [0]), skip_special_tokens=True)
            scores.append(sacrebleu.sentence_chrf(answer, [row["target"]]).score / 100)
            logits = model(torch.tensor([prompt + target])).logits[0, len(prompt) - 1 : -1]
            losses += torch.nn.functional.cross_entropy(logits, torch.tensor(target), reduction="none").tolist()
            expected = {"model": str(folder), "id": row["id"], "answer": answer, "reference": row["target"]}
            assert next(written).items() >= (expected | {"chrf": scores[-1]}).items()
        assert [found["chrf"], found["loss"]] == pytest.approx([sum(x) / len(x) for x in (scores, losses)], rel=1e-5)
    for each in printed["differences"]:
        first, second = (model[each["metric"]] for model in printed["models"])
        assert each["low"] < each["mean"] == pytest.approx(second - first) and each["mean"] < each["high"]
    assert [each["metric"] for each in printed["differences"]] == ["chrf", "loss"]
    assert "didn't stop" in outcome.stderr
    assert cli("eval", *folders, *FLAGS, "--json", "--workers", 1).stdout == outcome.stdout


def test_a_run_is_compared_with_its_base_on_rows_that_it_did_not_train_on(cli, llama, tmp_path):
    train = {"epochs": 5, "learning_rate": 0.01}
    seen = [row | {"prompt": f" {row['prompt'].upper()}"} for row in tiny.rows(2, "e")] + tiny.rows(12, "e")[2:]
    run, _ = sessions.finish(tiny.write_job(tmp_path, llama, seen, lora={}, train=train))
    outcome = cli("eval", llama, run, run / "adapter", "--data", "test.jsonl", "--keep-seen")
    assert outcome.stdout.count("better, by more than noise") == 2
    assert outcome.stdout.startswith("14 rows") and "Among them: 12 rows whose prompt" in outcome.stdout

    outcome = cli("eval", llama, run, *FLAGS, "--json", "--output=out.jsonl")
    found = json.loads(outcome.stdout)
    assert (found["rows"], found["left_out"], found["training_rows"]) == (2, 12, 0)
    assert [row["id"] for row in lines("out.jsonl")] == ["e12", "e13"] * 2
    assert "Left out: 12 rows" in cli("eval", llama, run, *FLAGS, "--output=out.jsonl").stdout
    assert cli("eval", run, "--data", "train.jsonl").stdout.startswith("12 training rows")
    (tmp_path / "train.jsonl").unlink()
    assert "is gone or has changed" in cli("eval", run, "--data", "test.jsonl").stderr


@pytest.mark.parametrize("kind", ["apart", "tools"])
def test_a_copied_model_and_its_base_are_prompted_as_in_training(cli, prompted, kind):
    folder = prompted(kind).folder
    models, data = (
        [folder.with_name("base"), shutil.copytree(folder / "model", "copy")],
        folder.with_name("train.jsonl"),
    )
    found = json.loads(cli("eval", *models, "--data", data, "--json").stdout)["models"]
    summary = json.loads((folder / "summary.json").read_text())
    expected = [summary[name]["loss"] for name in ("initial_val", "final_val")]
    assert [each["loss"] for each in found] == pytest.approx(expected, rel=1e-5)


def test_a_conversation_may_hold_a_runs_new_token(cli, llama, tmp_path):
    rows = [tiny.chat_row("c", chat_shapes.user("the"), chat_shapes.assistant("<sure> cat"))]
    run, _ = sessions.finish(
        tiny.write_job(tmp_path, llama, rows), "model.chat_template=plain", "model.new_tokens=[<sure>]"
    )
    assert cli("eval", run, "--data", "train.jsonl").returncode == 0


def test_a_conversation_is_asked_for_its_last_answer(cli, llama, tmp_path):
    user, assistant = chat_shapes.user, chat_shapes.assistant
    messages = [user("the"), assistant("cat"), user("a"), assistant("dog")]
    tiny.write_manifest(Path("test.jsonl"), [tiny.chat_row("c", *messages)])
    folder = tiny.save_model(tmp_path / "base", vocab_size=340)
    chat_shapes.tokenizer(None).save_pretrained(folder)
    assert "--chat-template" in cli("eval", folder, *FLAGS).refusal()
    Path("mine.jinja").write_text(chat_shapes.CHATML)
    cli("eval", folder, *FLAGS, "--chat-template", "mine.jinja", "--output", "out.jsonl")
    tokenizer = chat_shapes.tokenizer(chat_shapes.CHATML)
    prompt = tokenizer.apply_chat_template(messages[:3], add_generation_prompt=True, return_dict=False)
    [row], answer = lines("out.jsonl"), tokenizer.decode(plain.generate(plain.load(folder), prompt, 8, []))
    assert (row["prompt"], row["reference"], row["answer"]) == ("a", "dog", answer)


@pytest.mark.parametrize(
    ("rows", "flags", "cause"),
    [
        ([tiny.text_row("t", "the cat")], [], 'the row "t" is plain text'),
        ([ROWS[0], {"prompt": "a"}], [], "test.jsonl line 2"),
        (ROWS[:1] * 2, [], "line 2: its id is already on"),
        ([tiny.row("long", "x " * 3000)], [], "and the model takes 2,049"),
        (ROWS, ["--output", "test.jsonl", "--overwrite"], "is also --data"),
        (ROWS, ["--data", "no.jsonl"], "--data"),
    ],
)
def test_refusals(cli, llama, rows, flags, cause):
    tiny.write_manifest(Path("test.jsonl"), rows)
    assert cause in cli("eval", llama, *FLAGS, *flags).refusal()


def test_output_replaces_only_the_same_results(cli, llama):
    command, output = ["eval", llama, *FLAGS, "--output=out.jsonl"], Path("out.jsonl")
    assert [cli(*command).returncode for _ in range(2)] == [0, 0]
    results = output.read_text()
    assert "out.jsonl is already there" in cli(*command, "--metric=f1").stderr
    assert "out.jsonl is already there" in cli(*command, "missing/model").refusal()  # before any model is looked for
    assert output.read_text() == results
    output.write_text(edited := results.removesuffix("}\n") + ', "note": "mine"}\n')
    assert (cli(*command).returncode, output.read_text()) == (2, edited)
    assert (cli(*command, "--overwrite").returncode, output.read_text()) == (0, results)


def test_a_cluster_gives_the_same_results(cli, cluster, llama):
    tiny.write_manifest(Path("test.jsonl"), tiny.rows(40))
    Path("mine.py").write_text("def size(answer, **_): return len(answer)")
    command = ["eval", llama, *FLAGS, "--metric", "mine.py:size", "--json", "--workers", 2, "--output"]
    assert truetune(*command, "far.jsonl", env=cluster).stdout == cli(*command, "here.jsonl").stdout
    assert lines("far.jsonl") == lines("here.jsonl")


def test_a_base_is_prompted_as_its_run_was(cli, tmp_path):
    rows = [tiny.chat_row("c", chat_shapes.user("the"), chat_shapes.assistant("cat"))]
    chat_shapes.tokenizer(chat_shapes.CHATML).save_pretrained(base := tiny.save_model(tmp_path / "b", vocab_size=340))
    run, _ = sessions.finish(tiny.write_job(tmp_path, base, rows), "model.chat_template=chatml")
    found = json.loads(cli("eval", base, run, "--data", "train.jsonl", "--json").stdout)["models"]
    summary = json.loads((run / "summary.json").read_text())
    assert [each["loss"] for each in found] == pytest.approx([summary[x]["loss"] for x in ("initial_val", "final_val")])

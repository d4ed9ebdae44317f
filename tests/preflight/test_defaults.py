"""What a job does by itself: with little data, with validation rows that it trains on, and with none."""

import json
from pathlib import Path

import pytest

from tests import chat_shapes, plain, sessions, tiny
from tests.finished import read_json
from truetune.job.file import load_job
from truetune.job.method import FINE_TUNING
from truetune.preflight.defaults import for_data_size
from truetune.runs.event_log import EventLog
from truetune.runs.folder import RunFolder
from truetune.runs.results.trend import is_still_improving
from truetune.storage.location import locate

JOB = {"name": "a", "model": {"name": "m"}, "data": {"train": "t"}, "lora": {}}


@pytest.mark.parametrize(
    ("examples", "overrides", "epochs", "rate"),
    [
        (306, "", 3, 1e-3),
        (500, "", 2, 1e-3),
        (800, "", 1, 2e-4),
        (306, "lora=null", 3, 2e-5),
        (306, "train.epochs=1 train.learning_rate=2e-4", 1, 2e-4),
        (306, "train.max_steps=5000", 1, 2e-4),
        (306, "preference={}", 1, 5e-5),
    ],
)
def test_little_data_gets_more_epochs_and_a_higher_rate(examples, overrides, epochs, rate):
    Path("job.yaml").write_text(json.dumps(JOB))
    train = for_data_size(load_job(Path("job.yaml"), overrides.split()), examples).train
    assert (train.epochs, train.learning_rate) == (epochs, rate)


def test_the_run_trains_with_those_and_records_them(llama):
    job = tiny.write_job(Path(), llama, tiny.rows(8), lora={})
    job.write_text(json.dumps(read_json(job) | {"train": {}}))
    chosen, _ = sessions.finish(job)
    written, _ = sessions.finish(job, "train.epochs=3", "train.learning_rate=1e-3", "name=written")
    assert read_json(chosen / "run.json")["job"]["train"] == read_json(written / "run.json")["job"]["train"]
    weights = [(run / "adapter/adapter_model.safetensors").read_bytes() for run in (chosen, written)]
    assert weights[0] == weights[1]
    assert sessions.plan(job).inputs.inherited == []


def test_the_starter_jobs_rate_follows_the_method(cli, llama):
    Path("a.csv").write_text("prompt,completion\nthe, cat\na, dog\n")
    assert cli("data", "import", "a.csv", "--output", "a.jsonl", "--job", "a.yaml", "--model", llama).returncode == 0
    assert "learning rate      2e-05" in cli("check", "a.yaml", "lora=null").stdout


def test_validation_leaves_out_the_prompts_of_the_training_data(cli, llama):
    train, clean = tiny.rows(6), tiny.rows(3, "v")
    seen = [tiny.row("same", train[0]["prompt"], " a"), tiny.row("shouted", f" {train[1]['prompt'].upper()}\n", " a")]
    job = tiny.write_job(Path(), llama, train, [seen[0], *clean, seen[1]], eval={"metrics": "f1"})
    done = cli("check", job)
    assert "leaves out 2 rows" in done.stderr and "Warning" not in done.stderr
    summary = read_json(sessions.finish(job)[0] / "summary.json")
    assert (summary["seen_val_rows"], summary["val_examples"], summary["eval"]["rows"]) == (2, 3, 3)
    expected = plain.score(plain.load(llama), plain.encode(llama, clean))[0].item()
    assert summary["initial_val"]["loss"] == pytest.approx(expected, rel=1e-5)

    job = tiny.write_job(Path(), llama, train, seen, output="other")
    assert "set data.seen_prompts to keep" in cli("check", job).refusal()
    assert len(sessions.plan(job, "data.seen_prompts=keep").data.validation.examples) == 2


def test_and_those_that_the_runs_before_it_trained_on(cli, llama):
    def job(name, model, train, val):
        Path(name).mkdir()
        return tiny.write_job(Path(name).absolute(), model, train, val, lora={}, output=f"{name}/run")

    first, second, third, new = (
        [tiny.row(f"{word}{n}", f"{word} {n}", " a") for n in range(2)] for word in ("the", "cat", "dog", "sat")
    )
    grandparent, _ = sessions.finish(job("a", llama, first, new))
    parent, _ = sessions.finish(job("b", grandparent / "model", second, new))
    child = job("c", grandparent / "model", third, [first[0], *new, second[1]])
    goes_on = f"model.adapter={parent}"
    assert "2 rows whose prompt is in this run's training data, or an earlier" in cli("check", child, goes_on).stderr
    sessions.begin(child, goes_on).close()
    scored = cli("eval", parent, "--data", "c/val.jsonl", "--json")
    assert json.loads(scored.stdout)["left_out"] == 2

    Path("a/train.jsonl").unlink()
    assert sessions.plan(child, goes_on).data.seen_val_rows == 2  # a resume validates on the rows that it began with
    assert "is gone or has changed" in cli("check", child, goes_on, "output=other").stderr


def test_so_it_does_with_conversations_and_a_cached_teacher(llama, gemma):
    def chat(name, question):
        return chat_shapes.row(name, chat_shapes.user(question), chat_shapes.assistant(name))

    val = [chat("b", "The Cat "), chat("c", "a dog")]
    job = tiny.write_job(Path(), llama, [chat("a", "the cat")], val, distill={"teacher": {"name": str(gemma)}})
    live, cached = (
        sessions.fresh(job, "model.chat_template=plain", *more).evaluate() for more in ([], ["distill.top_k=320"])
    )
    assert cached["val_kl_loss"] == pytest.approx(live["val_kl_loss"], rel=1e-2)
    assert sessions.plan(job, "model.chat_template=plain").data.seen_val_rows == 1


@pytest.mark.parametrize("choice", ["train.keep=best", "train.patience=2", "train.best_by=val_accuracy"])
def test_train_rows_choose_no_step(cli, llama, choice):
    assert "the job has no data.val" in cli("check", tiny.write_job(Path(), llama, tiny.rows(4)), choice).refusal()


@pytest.mark.parametrize(
    ("validations", "step_losses", "expected"),
    [
        ({0: 5, 3: 2, 6: 1, 9: 0.7}, [], True),
        ({0: 5, 3: 2, 6: 1, 9: 0.95}, [], False),
        ({0: 5, 3: 2, 6: 0.02, 9: 0.01}, [], False),
        ({0: 5, 9: 1}, [5, 4, 3, 3, 2, 2, 1.5, 1, 1], True),
        ({0: 5, 9: 1}, [5, 2, 1, 1, 1.1, 1, 1, 1.1, 0.9], False),
    ],
)
def test_a_loss_that_was_still_falling_fast_is_told(validations, step_losses, expected):
    folder = RunFolder(locate("run"))
    log = EventLog(folder.attempt_logs(1), "worker-0")
    for step, loss in enumerate(step_losses, 1):
        log.write("trainer", "training_step", step=step, loss=loss)
    log.close()
    history = [{"step": step, "val_loss": loss} for step, loss in validations.items()]
    summary = {"total_steps": 9, "kept_step": 9, "final_val": {"loss": validations[9]}, "loss_improved": True}
    assert is_still_improving(folder, history, summary, FINE_TUNING) == expected
    for score in (0.9, 1):
        scored = {"eval": {"metrics": {"f1": {}}}, "final_val": summary["final_val"] | {"f1": score}}
        assert is_still_improving(folder, history, summary | scored, FINE_TUNING) == (expected and score < 1)

"""The `eval` section, `train.keep` and `train.patience`."""

import shutil
from functools import partial
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests import chat_shapes, plain, sessions, tiny
from tests.commands import truetune
from tests.finished import read_json
from truetune.job.file import load_job
from truetune.job.method import FINE_TUNING
from truetune.model.sampling.contract import Answer
from truetune.preflight.inputs import check_inputs
from truetune.runs.checkpoints.best import go_back_to_kept, needed_checkpoint
from truetune.runs.checkpoints.store import Checkpoints
from truetune.runs.folder import RunFolder
from truetune.runs.record import read_record, write_record
from truetune.runs.results.answers import before_and_after
from truetune.runs.results.verdict import result_warnings, verdict
from truetune.session.answering import task_metrics
from truetune.storage.location import locate
from truetune.tracking.review import answers_of
from truetune.train.selection import Criterion
from truetune.train.state import Snapshot

VAL = tiny.rows(12, "v")
# The validation loss falls, and then rises as the few rows are learnt by heart.
OVERFITS = {"epochs": 40, "batch_size": 3, "learning_rate": 0.03, "warmup_steps": 0, "eval_every": 3}


def test_selection_is_a_function_of_the_history():
    values = {0: 0.1, 2: 3.0, 4: 2.0, 6: 2.0, 8: 2.5}
    history = [{"step": step, "val_loss": value, "val_f1": value} for step, value in values.items()]
    assert [Criterion().best_step(history[:count]) for count in range(1, 6)] == [None, 2, 4, 4, 4]
    assert Criterion("val_f1", "higher").best_step(history) == 2
    assert [Criterion().is_out_of_patience(history[:count], 2) for count in range(1, 6)] == [False] * 4 + [True]


def test_validation_scores_evenly_spaced_rows_before_and_after(tmp_path, llama):
    Path("mine.py").write_text("def size(answer, **_): return len(answer)")
    sections = {"eval": {"metrics": ["mine.py:size"], "rows": 4, "max_new_tokens": 6}, "train": {"learning_rate": 0.01}}
    run, warnings = sessions.finish(tiny.write_job(tmp_path, llama, tiny.rows(24), VAL, **sections))
    summary, tokenizer, answers = read_json(run / "summary.json"), tiny.tokenizer(), {}
    for name, folder in {"initial_val": llama, "final_val": run / "model"}.items():
        tokens = [plain.generate(plain.load(folder), tokenizer.encode(row["prompt"]), 6, [0]) for row in VAL[::3]]
        answers[name] = tokenizer.batch_decode(tokens, skip_special_tokens=True)
        assert summary[name]["size"] == sum(map(len, answers[name])) / 4
        assert summary[name]["unstopped"] == sum(each[-1] != 0 for each in tokens) / 4
    gain = summary["final_val"]["size"] - summary["initial_val"]["size"]
    assert summary["eval"]["metrics"]["size"]["change"]["mean"] == gain
    assert any("didn't stop" in warning for warning in warnings) and "never stop" in verdict(summary, FINE_TUNING)
    pairs = sorted(zip(*answers.values(), strict=True), key=lambda pair: (len(pair[1]) - len(pair[0]), len(pair[1])))
    assert [(row["before"], row["after"]) for row in answers_of(RunFolder(locate(run)))] == pairs


@pytest.mark.parametrize("has_failed", [True, False])
def test_a_corrected_metric_still_compares_and_an_edited_one_says_why_not(tmp_path, llama, has_failed):
    Path("mine.py").write_text(source := "def size(answer): return len(answer)")
    job = tiny.write_job(tmp_path, llama, tiny.rows(4), VAL, eval={"metrics": ["mine.py:size"], "max_new_tokens": 3})
    first = sessions.begin(job)
    folder, pin = first.folder, first.planned.inputs.scorers.each[0].pin
    task_metrics(first.config.tasks, first.trainer, folder)
    first.close()
    write_record(folder, read_record(folder), failed_scorer=pin if has_failed else None)
    Path("mine.py").write_text(f"{source} or 0")
    second = sessions.begin(job)
    task_metrics(second.config.tasks, second.trainer, folder, 1)
    assert len(before_and_after(folder, 1)) == (len(VAL) if has_failed else 0)
    assert [each.failed for each in read_record(folder).corrected_scorers] == ([pin] if has_failed else [])
    figures = {"loss": 1, "unstopped": 0}
    summary = {"initial_val": figures, "final_val": figures, "eval": None, "unstopped": 0}
    assert "changed on a resume" in next(result_warnings(summary, second.planned.job))


@pytest.mark.parametrize("said", [{"content": "cat", "reasoning_content": "a cat?"}, {"content": "a cat?</think> cat"}])
def test_reasoning_is_no_part_of_the_answer(tmp_path, said):
    think = "('<think>' + m.get('reasoning_content', '') + '</think> ' if m.role == 'assistant' else '') + m.content"
    template = chat_shapes.CHATML.replace("m.content", think)
    chat_shapes.tokenizer(template).save_pretrained(base := tiny.save_model(tmp_path / "base", vocab_size=340))
    row = tiny.chat_row("c", chat_shapes.user("a"), {"role": "assistant"} | said)
    tasks = sessions.plan(tiny.write_job(tmp_path, base, [row], eval={"metrics": ["exact_match"]})).data.tasks
    [scored] = tasks.task.scored(tasks.questions, [Answer(tasks.questions[0].target)])
    assert "a cat?" in scored["answer"] and scored["scores"] == {"exact_match": 1, "unstopped": 0}
    assert (
        tasks.task.scored(tasks.questions, [Answer(*tasks.task.tokenizer.encode(["cat"]))])[0]["scores"]["exact_match"]
        == 0
    )


def test_a_resumed_run_stops_at_the_same_step_and_goes_back_to_the_best(tmp_path, llama, monkeypatch):
    job = tiny.write_job(tmp_path, llama, tiny.rows(6), VAL, train=OVERFITS | {"keep": "best", "patience": 3})
    session, weights = sessions.fresh(job), {}
    run_id = read_record(session.folder).run_id
    checkpoints = Checkpoints(RunFolder(locate(tmp_path)), run_id)  # of every step, which the run itself doesn't keep
    evaluate = session.trainer.evaluate

    def keep_step():
        if session.state.step and session.state.step not in weights:
            weights[session.state.step] = sessions.weights(session)
            with checkpoints.new(session.state.step) as draft:
                Snapshot.of(session.trainer, session.state).write(draft)

    def keep_step_and_evaluate(*arguments):
        keep_step()  # so that a resume from it still owes this validation
        return evaluate(*arguments)

    monkeypatch.setattr(session.trainer, "evaluate", keep_step_and_evaluate)
    while sessions.train(session, steps=1):
        keep_step()
    session.close()
    losses = {point["step"]: point["val_loss"] for point in session.state.history[1:] if "val_loss" in point}
    best, last = min(losses, key=losses.get), session.state.step
    assert list(losses)[-4] == best and last < 80 and "train_loss" in session.state.history[-1]
    for step in (best, last):
        output = shutil.copytree(session.folder.path, f"from-{step}", ignore=shutil.ignore_patterns("checkpoints"))
        its_own = Checkpoints(RunFolder(locate(output)), run_id)
        for earlier in range(1, step + 1):
            shutil.copytree(checkpoints.path(earlier), its_own.path(earlier))
        resumed = sessions.begin(job, f"output={output}")
        assert resumed.state.step == step and resumed.state.validation_pending
        sessions.train(resumed)
        assert resumed.state.step == last
        resumed.save()
        assert go_back_to_kept(resumed.trainer, resumed.state, its_own).step == best
        assert sessions.weights(resumed).equal(weights[best])
    shutil.rmtree(checkpoints.path(best))
    needs = partial(needed_checkpoint, checkpoints, session.config.trainer)
    assert checkpoints.newest(print, needs=needs) == best - 1


def test_each_checkpoint_that_is_kept_keeps_its_best(tmp_path):
    checkpoints = Checkpoints(RunFolder(locate(tmp_path)), "id")
    for step in range(1, 11):
        with checkpoints.new(step):
            pass
    checkpoints.thin_out(10, {5: 2.0, 10: 1.0}, keeps_best=True)
    assert checkpoints.steps() == [5, 8, 9, 10]


def test_what_chooses_the_model_is_part_of_the_runs_identity(tmp_path, llama):
    Path("m.py").write_text("def f(**_): return 1")
    job = tiny.write_job(tmp_path, llama, tiny.rows(4), VAL, eval={"metrics": ["m.py:f"]})

    def identity(*overrides):
        return check_inputs(load_job(job, overrides), job).identity

    for change in ("train.eval_every=3", "eval.rows=5", "eval=null"):
        assert identity(change) == identity()
        assert identity(change, "train.keep=best") != identity("train.keep=best")
        assert identity(change, "train.patience=2") != identity("train.patience=2")
    before = identity("train.keep=best")
    Path("m.py").write_text("def f(**_): return 2")
    assert identity("train.keep=best") != before


def test_check_tries_the_scorer_and_knows_the_metrics(cli, tmp_path, llama):
    Path("m.py").write_text("def f(metadata, **_): return metadata['level']")
    job = tiny.write_job(tmp_path, llama, tiny.rows(4), VAL, eval={"metrics": "f1"})
    assert "f1, on 12 rows" in cli("check", job, "train.best_by=val_f1").stdout
    assert 'on the row "v0", raised KeyError' in cli("check", job, "eval.metrics=m.py:f").refusal()
    assert "Did you mean val_f1?" in cli("check", job, "train.best_by=f1").refusal()
    assert "would be cut off" in cli("check", job, "eval.max_new_tokens=3").stderr


KILLS_ONCE = """
import os, pathlib
calls = 0
def size(answer, **_):
    global calls
    calls += 1
    if calls == 70 and not (mark := pathlib.Path({mark!r})).exists():
        mark.touch()
        os.kill(os.getppid(), 9)  # its worker
    return len(answer)
"""


@pytest.mark.slow
def test_a_killed_run_keeps_the_step_that_an_unbroken_one_does(tmp_path, llama, cluster, store):
    (scorer := tmp_path / "m.py").write_text(KILLS_ONCE.format(mark=str(tmp_path / "killed")))
    sections = {
        "lora": {"r": 8},
        "scoring": {"concurrency": 1},  # so that one process counts all the calls
        "eval": {"metrics": ["m.py:size"], "max_new_tokens": 4},
        "mlflow": {"tracking_uri": store},
    }
    job = tiny.write_job(
        tmp_path, llama, tiny.rows(6), VAL, train=OVERFITS | {"keep": "best", "patience": 4}, **sections
    )
    printed = truetune("train", job, "cluster.workers=1", env=cluster).stdout
    assert (tmp_path / "killed").exists()
    summary = read_json(Path("runs/tiny/summary.json"))
    unbroken, weights = sessions.fresh(job), {}
    for step in unbroken.steps():
        unbroken.forward_backward(step)
        unbroken.optim_step()
        weights[step.number] = sorted(sessions.weights(unbroken).tolist())
    kept = Criterion().best_step(unbroken.state.history)
    assert (summary["kept_step"], summary["total_steps"]) == (kept, unbroken.state.step) and kept < unbroken.state.step
    saved = load_file("runs/tiny/adapter/adapter_model.safetensors").values()
    assert sorted(value for tensor in saved for value in tensor.flatten().tolist()) == weights[kept]
    point = next(point for point in unbroken.state.history if point["step"] == kept)
    assert summary["final_val"] == {name[4:]: value for name, value in point.items() if name.startswith("val_")}
    assert f"step {kept}, the best by val_loss" in printed and "size change" in printed
    scorer.write_text("")
    assert "m.py has changed" in truetune("verify", "runs/tiny", expect=1).stderr

"""A figure's name and its direction, and when a loss has improved."""

import json
import statistics
from pathlib import Path

import pytest

from tests import plain, sessions, tiny
from tests.finished import read_json
from truetune.losses.grpo import advantages
from truetune.runs.folder import RunFolder
from truetune.runs.results.row_losses import loss_results, write_row_losses
from truetune.runs.results.verdict import task_changes
from truetune.runs.upgrade import upgrade
from truetune.storage.location import locate
from truetune.train.selection import Criterion

VAL = tiny.rows(12, "v")


@pytest.fixture
def job(llama):
    Path("m.py").write_text("def wer(answer): return len(answer)")
    return tiny.write_job(Path(), llama, tiny.rows(8), VAL, eval={"metrics": ["m.py:wer"], "max_new_tokens": 4})


def test_a_users_metric_chooses_only_with_a_stated_direction(cli, job):
    choosing = ["train.best_by=val_wer", "train.keep=best"]
    assert "eval.lower_is_better or eval.higher_is_better" in cli("check", job, *choosing).refusal()
    history = [{"step": step, "val_wer": value} for step, value in enumerate([9, 3, 1, 2])]
    for key, best in (("lower_is_better", 2), ("higher_is_better", 1)):
        assert sessions.fresh(job, *choosing, f"eval.{key}=wer").trainer.criterion.best_step(history) == best
    for overrides, cause in {
        "eval.lower_is_better=f1": "only your own functions among eval.metrics (wer)",
        "eval.lower_is_better=wer eval.higher_is_better=m.py:wer": "no metric that eval.lower_is_better names",
    }.items():
        assert cause in cli("check", job, *overrides.split()).refusal()


def test_a_metric_with_no_direction_is_never_called_better(job):
    summary = read_json(sessions.finish(job)[0] / "summary.json")
    summary["eval"]["metrics"]["wer"]["change"] |= {"low": 1, "high": 2, "changed": 9}
    [change] = task_changes(summary)
    assert change.in_words.endswith("higher, by more than noise")


def test_a_run_of_0_3_keeps_the_direction_that_it_chose_by():
    record = read_json(Path(__file__).parents[1] / "compatibility/releases/0.3.0-eb39e1e/stopped/pairs/run.json")
    record["job"]["eval"], record["job"]["train"]["best_by"] = {"metrics": ["m.py:wer", "m.py:other"]}, "val_wer"
    assert upgrade(record)["job"]["eval"]["higher_is_better"] == ["wer"]


def test_grpo_is_judged_by_its_reward_and_accuracy_is_of_tokens(llama):
    rewards = {"rewards": [tiny.write_reward(Path())], "max_new_tokens": 2}
    session = sessions.fresh(tiny.write_job(Path(), llama, tiny.prompt_rows(2), tiny.prompt_rows(3, "v"), grpo=rewards))
    next(session.steps())
    [figures] = session.validations
    assert session.trainer.criterion == Criterion("val_reward", "higher", session.planned.job.method)
    assert {"val_reward", "val_token_accuracy"} <= figures.keys() and not {"val_loss", "val_accuracy"} & figures.keys()


def test_an_answer_that_no_reward_applies_to_has_no_advantage():
    deviation = statistics.stdev([1, 4]) + 1e-4
    assert advantages([1, None, 4]) == pytest.approx([-1.5 / deviation, 0, 1.5 / deviation])
    assert advantages([None, None]) == advantages([2, None]) == [0, 0]


def test_each_rows_loss_is_kept(llama, job):
    run, _ = sessions.finish(job, "eval=null", "train.learning_rate=0.01")
    kept, model = read_json(run / "losses/step-000000.json")["losses"], plain.load(llama)
    for row, example in zip(VAL, plain.encode(llama, VAL), strict=True):
        total, count = kept[row["id"]]
        assert total / count == pytest.approx(plain.score(model, [example])[0].item(), rel=1e-5)
    summary = json.loads((run / "summary.json").read_text())
    assert summary["loss_change"]["mean"] == pytest.approx(
        summary["final_val"]["loss"] - summary["initial_val"]["loss"]
    )


@pytest.mark.parametrize(
    ("others", "prompt_of", "improved"), [(2.01, str, False), (1.99, str, True), (2.01, len, False)]
)
def test_loss_improved_does_not_rest_on_one_prompt(others, prompt_of, improved):
    folder, lucky = RunFolder(locate("run")), ["a"] if prompt_of is str else ["a", "b", "c"]  # by `len`, one prompt
    rest = ["x" * n for n in range(2, 35)]
    write_row_losses(folder, 0, dict.fromkeys(lucky, (9.0, 1)) | dict.fromkeys(rest, (2.0, 1)))
    write_row_losses(folder, 5, dict.fromkeys(lucky, (1.0, 1)) | dict.fromkeys(rest, (others, 1)))
    found = loss_results(folder, 5, prompt_of)
    assert found["loss_change"]["mean"] < 0 and found["loss_improved"] == improved

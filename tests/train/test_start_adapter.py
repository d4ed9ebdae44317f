"""`model.adapter`: going on from a run, or from another trainer's adapter."""

import math
from pathlib import Path

import pytest
from peft import PeftModel

from tests import plain, sessions, tiny
from tests.adapters import save_adapter
from tests.finished import read_json

ROWS = tiny.rows(8)
TRAIN = {"batch_size": 4, "learning_rate": 0.01}


@pytest.mark.parametrize("kind", [{}, {"use_dora": True, "use_rslora": True, "modules_to_save": ["norm"]}])
def test_training_goes_on_as_peft_would(llama, kind):
    start = save_adapter("start", llama, r=3, lora_alpha=5, target_modules=["q_proj", "down_proj"], **kind)
    job = tiny.write_job(Path(), llama, ROWS, train=TRAIN | {"shuffle": False})
    steps = sessions.train(sessions.fresh(job, f"model.adapter={start}", "lora.dropout=0"))
    model = PeftModel.from_pretrained(plain.load(llama), start, is_trainable=True)
    expected = plain.train(model, plain.encode(llama, ROWS), **TRAIN)
    assert [step["loss"] for step in steps] == pytest.approx([step["loss"] for step in expected], rel=1e-4)


def test_a_run_starts_where_its_parent_ended(cli, llama):
    job = tiny.write_job(Path(), llama, ROWS, lora={"r": 2}, train=TRAIN)
    first, _ = sessions.finish(job, "model.new_tokens=[cat]")
    second, _ = sessions.finish(job, f"model.adapter={first}", "name=second", "model.new_tokens=[cat]")
    assert read_json(second / "summary.json")["initial_val"] == read_json(first / "summary.json")["final_val"]
    assert read_json(second / "run.json")["pins"]["adapter"]["parent_run_id"] == read_json(first / "run.json")["run_id"]
    assert "Give it the same model.new_tokens" in cli("check", job, f"model.adapter={first}", "name=third").refusal()
    assert cli("verify", second).returncode == 0
    (first / "adapter" / "adapter_model.safetensors").write_bytes(b"")
    assert "start: adapter_model.safetensors has changed" in cli("verify", second).stderr


@pytest.mark.parametrize(
    "overrides",
    [["model.chat_template=plain"], ["model.new_tokens=[<a>]", "lora.use_dora=true"], ["lora.modules_to_save=lm_head"]],
)
def test_a_stopped_runs_checkpoint_is_the_adapter_that_it_would_have_ended_with(cli, llama, overrides):
    job = tiny.write_job(Path(), llama, ROWS, lora={"r": 2}, train=TRAIN)
    stopped = sessions.begin(job, *overrides)
    going_on = ["model.adapter=runs/tiny", "name=next", *(each for each in overrides if "template" not in each)]
    assert "holds no whole checkpoint" in cli("check", job, *going_on).refusal()
    sessions.train(stopped)
    checkpoint = stopped.save()
    stopped.close()
    finished, _ = sessions.finish(job, *overrides, "name=finished")
    for name in ("runs/tiny", checkpoint):
        start = sessions.plan(job, *going_on, f"model.adapter={name}")
        assert start.inputs.adapter.weights == (finished / "adapter/adapter_model.safetensors").read_bytes()
        assert start.inputs.base.chat_template == stopped.planned.inputs.base.chat_template
    run, _ = sessions.finish(job, *going_on)
    assert read_json(run / "summary.json")["initial_val"] == read_json(finished / "summary.json")["final_val"]
    assert "ok      start" in cli("verify", run).stdout
    checkpoint.remove_tree()
    assert cli("verify", run).returncode == 0


def test_it_is_part_of_the_model_at_its_start(llama):
    job = tiny.write_job(Path(), llama, tiny.preference_rows(4), preference={}, lora={"dropout": 0})
    [step] = sessions.train(sessions.fresh(job, f"model.adapter={save_adapter('start', llama)}"))
    assert step["loss"] == pytest.approx(math.log(2), abs=1e-7)


@pytest.mark.parametrize(
    ("settings", "override", "cause"),
    [
        ({"r": 3}, "lora.r=4", "lora.r is 4, but that of start is 3"),
        ({"target_modules": ["q_proj"]}, "lora.target_modules=all-linear", "is absent in start"),
        ({"use_dora": True}, "lora.use_dora=false", "lora.use_dora is false, but that of start is true"),
        ({"rank_pattern": {"q_proj": 2}}, "name=a", "has rank_pattern"),
        ({}, "model.name={other}", "was made for"),
    ],
)
def test_refusals(cli, llama, gemma, settings, override, cause):
    save_adapter("start", llama, **settings)
    job = tiny.write_job(Path(), llama, ROWS)
    assert cause in cli("check", job, "model.adapter=start", override.format(other=gemma)).refusal()

"""Which changes to a job a stopped run resumes with."""

import json
import shutil
from pathlib import Path

import pytest

from tests import sessions, tiny
from truetune.errors import InputError
from truetune.job.file import load_job
from truetune.preflight.inputs import check_inputs

RELEASE = Path(__file__).parents[1] / "compatibility" / "releases" / "0.2.0"


@pytest.fixture(autouse=True)
def _stopped_run():
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)


def resume(*overrides):
    return check_inputs(load_job(Path("job.yaml"), overrides), Path("job.yaml"))


@pytest.mark.parametrize(
    ("key", "recorded", "other"), [("data.pair_tokens", "apart", "whole"), ("train.weight_decay_on", "all", "matrices")]
)
def test_a_key_that_an_old_record_lacks_has_the_value_that_its_release_used(key, recorded, other):
    assert key.partition(".")[2] not in Path("run/run.json").read_text()
    assert load_job(Path("job.yaml")).identity()[key] == other
    assert resume().job.identity()[key] == recorded
    with pytest.raises(InputError, match=f'another job: {key} was "{recorded}" and is now "{other}"\\. Undo'):
        resume(f"{key}={other}")


def test_a_key_that_the_job_leaves_out_has_the_recorded_value(llama):
    job = tiny.write_job(Path(), llama, tiny.rows(4), tiny.rows(2, "v"), lora={}, output="new")
    given = ["train.seed=3", "lora.r=2", "train.max_steps=5", "data.train.repeat=2", "model.chat_template=plain"]
    choosing = ["train.keep=best", "train.eval_every=2", "eval.metrics=f1", "train.best_by=val_f1"]
    began = sessions.begin(job, *given, *choosing, "cluster.workers=3").planned.inputs
    resumed = check_inputs(load_job(job), job)
    assert resumed.identity == began.identity | {"train.packs_per_step": 2, "train.learning_rate": 1e-3}
    assert {"train.seed=3", "lora.r=2", 'model.chat_template="plain"'} < set(resumed.inherited)
    assert resumed.job.cluster.workers is None  # it makes no part of the model
    assert check_inputs(load_job(job, [*given, *choosing]), job).inherited == []
    for change in ("train.max_steps=null", "lora=null", "train.seed=0"):
        with pytest.raises(InputError, match="another job"):
            check_inputs(load_job(job, [change]), job)


def test_a_damaged_record_is_refused_with_the_place():
    record = json.loads(Path("run/run.json").read_text())
    record["job"]["train"]["seed"] = "x"
    Path("run/run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match=r'run.json: can.t be read \("job.train.seed"'):
        resume()


def test_what_does_not_make_the_model_may_change():
    for source, copy in (("base", "moved"), ("teacher", "elsewhere")):
        shutil.copytree(source, copy)
    shutil.copy("train.jsonl", "moved.jsonl")
    moved = ["model.name=moved", "distill.teacher.name=elsewhere", "data.train.path=moved.jsonl", "distill.cache=c"]
    others = ["name=other", "cluster.workers=3", "mlflow.experiment=e", "train.checkpoint_minutes=1", "train.samples=0"]
    assert resume(*moved, *others, "train.packs_per_step=2").earlier().run_id  # 2 is what the run chose


@pytest.mark.parametrize("override", ["train.packs_per_step=3", "train.max_steps=9", "distill.top_k=null", "lora.r=3"])
def test_what_makes_the_model_may_not(override):
    with pytest.raises(InputError, match=f"another job: {override.partition('=')[0]} was"):
        resume(override)

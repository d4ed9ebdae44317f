"""Which changes to a job a stopped run resumes with."""

import json
import shutil
from pathlib import Path

import pytest

from truetune.errors import InputError
from truetune.job.file import load_job
from truetune.preflight.checks import check_inputs

RELEASE = Path(__file__).parents[1] / "compatibility" / "releases" / "0.2.0"


@pytest.fixture(autouse=True)
def _stopped_run():
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)


def resume(*overrides):
    return check_inputs(load_job(Path("job.yaml"), overrides), Path("job.yaml"))


def forget(section, name):
    """Makes the record one from before the key existed."""
    record = json.loads(Path("run/run.json").read_text())
    del record["job"][section][name], record["identity"][f"{section}.{name}"]
    Path("run/run.json").write_text(json.dumps(record))


@pytest.mark.parametrize(
    ("section", "name", "other", "change"),
    [("train", "max_grad_norm", "2", "was 1.0 and is now 2.0"), ("distill", "alpha", "0", "was 0.7 and is now 0.0")],
)
def test_a_key_that_an_old_record_lacks_has_its_default(section, name, other, change):
    forget(section, name)
    assert resume().earlier()["run_id"]
    with pytest.raises(InputError, match=f"another job: {section}.{name} {change}\\. Undo"):
        resume(f"{section}.{name}={other}")


def test_what_does_not_make_the_model_may_change():
    for source, copy in (("base", "moved"), ("teacher", "elsewhere")):
        shutil.copytree(source, copy)
    shutil.copy("train.jsonl", "moved.jsonl")
    moved = ["model.name=moved", "distill.teacher.name=elsewhere", "data.train.path=moved.jsonl", "distill.cache=c"]
    others = ["name=other", "cluster.workers=3", "mlflow.experiment=e", "train.checkpoint_minutes=1", "train.samples=0"]
    assert resume(*moved, *others, "train.packs_per_step=2").earlier()["run_id"]  # 2 is what the run chose


@pytest.mark.parametrize("override", ["train.packs_per_step=3", "train.max_steps=9", "distill.top_k=null", "lora.r=3"])
def test_what_makes_the_model_may_not(override):
    with pytest.raises(InputError, match=f"another job: {override.partition('=')[0]} was"):
        resume(override)

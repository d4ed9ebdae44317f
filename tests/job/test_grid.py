"""A sweep's grid and its rounds, and what it refuses before Ray starts."""

from pathlib import Path

import pytest

from tests import tiny
from truetune.job.grid import trials_of
from truetune.runs.sweeps import Standing, ranked, shares, survivors
from truetune.train.selection import Criterion


@pytest.fixture
def job(llama):
    return tiny.write_job(Path(), llama, tiny.rows(4), tiny.rows(2, "v"), lora={})


def test_every_combination_has_a_folder_of_its_own(job):
    targets = "lora.target_modules=[q_proj, v_proj],'.*\\.[0-9]{1,2}\\..*',all-linear"
    trials = trials_of(job, ["train.epochs=9"], [targets, "train.epochs=1,2"])
    assert [(trial.job.lora.target_modules, trial.job.train.epochs) for trial in trials] == [
        (names, epochs) for names in (["q_proj", "v_proj"], r".*\.[0-9]{1,2}\..*", "all-linear") for epochs in (1, 2)
    ]
    assert trials[-1].overrides == {"lora.target_modules": "all-linear", "train.epochs": 2}
    assert {Path(trial.job.output).parent for trial in trials} == {Path("runs/tiny/trials")}
    assert len({trial.job.output for trial in trials}) == 6
    assert (
        trials_of(job, [], ["train.epochs=2", "lora.target_modules=all-linear"])[0].job.output == trials[-1].job.output
    )


def test_trials_share_the_teacher_cache_of_ordinary_runs(job, gemma):
    trials = trials_of(job, [f"distill.teacher.name={gemma}", "distill.top_k=4"], ["distill.alpha=0.1,0.9"])
    assert {trial.job.distill.cache for trial in trials} == {"runs/teacher-cache"}


def test_rounds_and_ranks():
    assert [shares(count, True) for count in (1, 2, 4, 5, 9)] == [
        [1], [0.5, 1], [0.5, 1], [0.25, 0.5, 1], [0.125, 0.25, 0.5, 1],
    ]  # fmt: skip
    standings = dict(enumerate(Standing("finished", score) for score in (2.0, 0.0, None, 2.0)))
    assert ranked(standings, Criterion()) == [1, 0, 3]
    assert ranked(standings, Criterion("val_f1", "higher")) == [0, 3, 1]
    paused = {4: Standing("stopped", 9.0, share=0.5), 5: Standing("stopped", 8.0, share=0.5)}
    assert survivors(paused | {0: standings[0]}, 0.5, Criterion()) == [0, 5]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("train.epochs", "isn't a key with its values"),
        ("train.epochs=1,,2", "isn't a key with its values"),
        ("train.epochs=1,0", 'override "train.epochs=0"'),
        ("train.epoch=1,2", "Did you mean train.epochs?"),
        ("train.learning_rate=1e-3,0.001", "are the same job"),
        ("train.seed=1 train.seed=2", "twice"),
        ("data.val=null", "has no data.val"),
        ("output=a,b", "all trials share"),
        ("data.val=val.jsonl,gone.jsonl", "With data.val=val.jsonl: val.jsonl: has no pin"),
        (" ".join(f"train.{key}=1,2,3,4,5,6,7,8,9,10,11" for key in ("seed", "epochs", "batch_size")), "1,331 trials"),
    ],
)
def test_refusals(cli, job, flags, cause):
    assert cause in cli("sweep", job, *(f"--try={flag}" for flag in flags.split())).refusal()
    assert not Path("runs").exists()

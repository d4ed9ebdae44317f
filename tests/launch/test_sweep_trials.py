"""Which folders a sweep's trials take, and which trials it can rank together. None of it needs Ray."""

import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest

from tests import sessions, tiny
from tests.commands import ROOT
from truetune.cli.runs.listing import show_ranking
from truetune.errors import InputError
from truetune.job.file import load_job
from truetune.job.grid import trials_of
from truetune.launch.sweep_context import trial_inputs
from truetune.preflight.comparability import require_comparable
from truetune.preflight.earlier_trials import place_trials
from truetune.preflight.memo import Memo
from truetune.runs import sweeps
from truetune.runs.folder import read_json, write_json
from truetune.runs.ranking import Ranking
from truetune.storage.location import locate

JOB = Path("job.yaml")
BY_TASK = "eval.metrics=chrf train.best_by=val_chrf"


@pytest.fixture(autouse=True)
def _job(llama):
    tiny.write_job(Path(), llama, tiny.rows(4), tiny.rows(2, "v"), lora={})


def plan(tries, settings=""):
    """Returns a grid's trials and the earlier ones, as `truetune sweep` has them before it trains."""
    inputs_of = partial(trial_inputs, job_path=JOB, memo=Memo())
    grid, earlier = place_trials(trials_of(JOB, settings.split(), tries.split()), inputs_of)
    require_comparable([*grid, *earlier], inputs_of)
    return grid, earlier


def finish(tries, settings=""):
    grid = trials_of(JOB, settings.split(), tries.split())
    for trial in grid:
        sessions.finish(JOB, *settings.split(), *trial.label.split(), f"output={trial.job.output}")
        record = sweeps.folder_of(trial).record
        sweep = {"id": "0", "name": "tiny", "overrides": trial.overrides, "withheld": False}
        write_json(record, read_json(record) | {"device": {"type": "cpu"}, "sweep": sweep})
    return grid


def names(trials):
    return [trial.folder_name for trial in trials]


def test_any_spelling_of_a_job_takes_its_trial_and_no_other_job_does():
    low, high = names(finish("train.learning_rate=1e-5,3e-3"))
    for tries, settings in [
        ("train.learning_rate=0.003", ""),
        ("train.learning_rate=3e-3 lora.r=16", ""),
        ("train.seed=0", "train.learning_rate=3.0e-3"),
        ("data.train.path=./train.jsonl", "train.learning_rate=3e-3"),
    ]:
        assert list(map(names, plan(tries, settings))) == [[high], [low]]
    for tries, settings in [("train.seed=0", ""), ("train.learning_rate=0.003", "train.seed=1")]:
        [new], earlier = plan(tries, settings)
        assert (sweeps.standing(new).state, names(earlier)) == ("waiting", [low, high])


def test_a_default_that_follows_from_the_data_is_not_the_value_in_the_schema():
    write_json(locate(JOB), read_json(JOB) | {"train": {}})
    one, three = names(finish("train.epochs=1,3"))
    assert list(map(names, plan("train.seed=0"))) == [[three], [one]]


def test_a_sweep_of_an_earlier_release_goes_on(capsys):
    release = ROOT / "tests/compatibility/releases/0.3.0-eb39e1e"
    shutil.copytree(release, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("finished", "stopped"))
    shutil.copytree(release / "finished/sweep", "runs/sweep")
    shutil.copyfile("sweep.yaml", JOB)
    [same, new], earlier = plan("train.learning_rate=0.001,0.5")
    assert names([same, *earlier]) == ["learning_rate-1e-3", "learning_rate-3e-3"]
    assert new.job.data.pair_tokens == "apart"

    trials = [same, *earlier]
    standings = dict(enumerate(map(sweeps.standing, trials)))
    result = sweeps.write_sweep(
        locate("runs/sweep"), "0", trials, standings, 1, Ranking.of(trials, 1).report(standings)
    )
    show_ranking(result, [same], [], "runs/sweep")
    by_itself = load_job(JOB, shlex.split(capsys.readouterr().out.rpartition("by itself: ")[2]))
    assert by_itself.identity() | {"train.packs_per_step": 2} == earlier[0].job.identity()


def test_an_earlier_trial_is_ranked_with_the_values_that_make_it():
    other = tiny.write_manifest(Path("other.jsonl"), tiny.rows(5))
    settings = f"lora.r=4 data.train.path=other.jsonl data.train.sha256={other['sha256']}"
    [first] = finish("train.learning_rate=3e-3", settings)
    sweeps.write_sweep(folder := sweeps.folder_of(first).path.parent.parent, "0", [first], {}, 0, {})
    grid, [earlier] = plan("train.seed=1,2", "lora.r=8")
    again = load_job(JOB, ["lora.r=8", *(f"{key}={value}" for key, value in earlier.values.items())])
    assert (again.identity(), again.data.train.sha256) == (first.job.identity(), other["sha256"])
    assert sweeps.last_winner(folder, [*grid, earlier]) == 2
    with pytest.raises(InputError, match=r"the earlier trial \S+3e-3 can't be ranked.*Set another output"):
        plan("train.seed=1,2", BY_TASK)
    Path("other.jsonl").unlink()
    with pytest.raises(InputError, match="3e-3: this earlier trial"):
        plan("train.seed=1,2")


def test_models_compare_by_loss_only_if_they_tokenise_alike(llama, gemma):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([row["target"] for row in tiny.rows(2, "v")])
    tokenizer.save_pretrained(tiny.save_model(Path("other"), vocab_size=340))
    plan(f"model.name={llama},{gemma}")
    with pytest.raises(InputError, match=r"differ in model\.name .* Rank by a task metric"):
        plan(f"model.name={llama},other")
    plan(f"model.name={llama},other", BY_TASK)


def test_a_length_limit_matters_only_where_it_changes_what_is_scored(llama):
    plan("data.max_seq_len=100,200")
    tiny.write_job(Path(), llama, tiny.rows(4), [*tiny.rows(2, "v"), tiny.row("long", "x " * 70)])
    for ranking in ("", BY_TASK):
        with pytest.raises(InputError, match=r"differ in data\.max_seq_len"):
            plan("data.max_seq_len=60,200", f"data.overlength=exclude {ranking}")


@pytest.mark.parametrize(
    ("settings", "tried", "is_refused"),
    [
        ("preference={}", "preference.beta=0.05,0.5", True),
        ("preference={} train.best_by=val_reward_margin", "preference.beta=0.05,0.5", True),
        ("preference={} train.best_by=val_reward_accuracy", "preference.beta=0.05,0.5", False),
        ("preference={} train.best_by=val_reward_accuracy", "preference.loss=dpo,simpo", True),
        ("preference={}", "model.name=LLAMA,GEMMA", True),  # each is its own reference
        (f"preference={{}} {BY_TASK}", "preference.loss=dpo,simpo", False),
        ("distill.teacher.name=GEMMA train.best_by=val_kl_loss", "distill.temperature=1,2", True),
        ("distill.teacher.name=GEMMA", "distill.temperature=1,2", False),  # val_loss is the cross-entropy
        ("distill.teacher.name=GEMMA", "distill.on_policy=true,false", True),
        ("grpo.rewards=chrf", "grpo.temperature=0.5,1", True),
        ("grpo.rewards=chrf", "grpo.group_size=2,4", False),
        (BY_TASK, "eval.max_new_tokens=4,8", True),
        ("eval.metrics=chrf", "eval.max_new_tokens=4,8", False),
    ],
)
def test_a_key_that_redefines_the_figure_is_refused(llama, gemma, settings, tried, is_refused):
    arguments = [text.replace("LLAMA", str(llama)).replace("GEMMA", str(gemma)) for text in (tried, settings)]
    if is_refused:
        with pytest.raises(InputError, match=f"can't be ranked by .* differ in .*{tried.partition('.')[0]}"):
            plan(*arguments)
    else:
        assert len(plan(*arguments)[0]) == 2

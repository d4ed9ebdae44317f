"""A sweep over seeds. Its trials are made beforehand, with chosen scores, so only the last test needs Ray."""

import json
import shlex
import shutil
from pathlib import Path

import mlflow
import numpy as np
import pytest

from tests import sessions, tiny
from tests.commands import ROOT, truetune
from tests.finished import read_json
from truetune.cli.runs.listing import show_ranking
from truetune.job.file import load_job
from truetune.job.grid import trials_of
from truetune.launch.sweep_context import trial_inputs
from truetune.preflight.earlier_trials import place_trials
from truetune.preflight.memo import Memo
from truetune.runs import sweeps
from truetune.runs.folder import write_json
from truetune.runs.ranking import Ranking
from truetune.runs.sweeps import Standing
from truetune.storage.location import locate

JOB, SWEEP, RATE = Path("job.yaml"), Path("runs/tiny/sweep.json"), "train.learning_rate"
DIVERGES = None


@pytest.fixture(autouse=True)
def _job(llama, store):
    tiny.write_job(Path(), llama, tiny.rows(16), tiny.rows(2, "v"), lora={}, mlflow={"tracking_uri": store})


def grid_of(rates, seeds):
    return trials_of(JOB, [], [f"{RATE}={rates}", f"train.seed={seeds}"])


def finish(scores):
    """Makes finished trials with these losses: for each learning rate, one for each seed from 0."""
    for rate, losses in scores.items():
        for seed, loss in enumerate(losses):
            [trial] = grid_of(rate, seed)
            run, _ = sessions.finish(JOB, *trial.label.split(), f"output={trial.job.output}")
            notes = {"id": "0", "name": "tiny", "overrides": trial.overrides, "withheld": False}
            write_json(locate(run / "run.json"), read_json(run / "run.json") | {"sweep": notes})
            summary = read_json(run / "summary.json") | {"diverged": loss is DIVERGES, "mlflow_run_id": "sent"}
            summary["final_val"]["loss"] = loss or 9.0
            write_json(locate(run / "summary.json"), summary)


def placed(grid):
    own, earlier = place_trials(grid, lambda trial: trial_inputs(trial, JOB, Memo()))
    return [*own, *earlier]


def rank(grid, capsys):
    """Ranks what is in the folder as the command does, but publishes nothing. Returns the winner, and the text."""
    trials, folder = placed(grid), locate(str(grid[0].job.output)).parent.parent
    ranking = Ranking.of(trials, sweeps.last_winner(folder, trials))
    standings = dict(enumerate(map(sweeps.standing, trials)))
    best = ranking.finished_trials(standings)[0]
    result = sweeps.write_sweep(folder, "0", trials, standings, best, ranking.report(standings))
    show_ranking(result, grid, [], str(folder))
    return (trials[best].job.train.learning_rate, trials[best].job.train.seed), capsys.readouterr().out


def test_a_lucky_seed_does_not_win_and_mlflow_has_the_lead(cli, store):
    lucky, steady = [1.0, 4.0, 4.3], [2.2, 2.0, 2.7]
    finish({0.1: lucky, 0.2: steady})
    done = cli("sweep", JOB, f"--try={RATE}=0.1,0.2", "--try=train.seed=0,1,2")
    sweep, lead, spread = read_json(SWEEP), np.mean(lucky) - np.mean(steady), np.std(lucky, ddof=1)
    assert sweep["best"] == "runs/tiny/trials/learning_rate-0.2_seed-1"
    assert [(each["overrides"], each["trials"], each["mean"], each["spread"]) for each in sweep["settings"]] == [
        ({RATE: rate}, trials, pytest.approx(np.mean(losses)), pytest.approx(np.std(losses, ddof=1)))
        for rate, trials, losses in [(0.2, [4, 3, 5], steady), (0.1, [0, 1, 2], lucky)]
    ]
    assert sweep["lead"] == pytest.approx({"by": lead, "spread": spread, "is_more_than_spread": False})
    assert done.stdout.splitlines()[1].split() == ["1", "0.2", "2.3000", "0.3606", "3", "finished"]
    words = f"lead of {lead:.4f} over the next is within the spread between seeds, {spread:.4f}"
    assert words in done.stdout
    assert f"{RATE}=0.2 train.seed=1 output=" in done.stdout

    client = mlflow.MlflowClient(store)
    experiment = client.get_experiment_by_name("truetune").experiment_id
    [parent] = client.search_runs([experiment], f"tags.`truetune.sweep_id` = '{sweep['id']}'")
    figures = {"": 2.0, "_mean": np.mean(steady), "_spread": np.std(steady, ddof=1), "_lead": lead}
    assert parent.data.metrics == pytest.approx({f"best_val_loss{end}": value for end, value in figures.items()})
    assert parent.data.tags["truetune.lead_is_more_than_spread"] == "false"
    assert words in parent.data.tags["mlflow.note.content"]


def test_earlier_seeds_count_for_and_against_their_settings(capsys):
    finish({0.1: [1.0, DIVERGES], 0.2: [2.1, 2.0], 0.3: [0.5], 0.4: [1.9, 3.0]})
    winner, text = rank(grid_of("0.2,0.4", "0,1"), capsys)
    assert winner == (0.2, 1)
    assert f"{RATE}=0.1 scores better, but it diverged with another seed." in text
    assert f"{RATE}=0.3 scores better, but it has too few seeds. Try it with --try train.seed=0,1." in text
    assert rank(grid_of("0.1,0.3,0.4", "0"), capsys)[0] == (0.2, 1)  # asking only for the lucky seeds changes nothing


def test_a_sweep_over_seeds_alone_keeps_the_best_seed(capsys):
    finish({0.1: [3.0, 1.0]})
    winner, text = rank(trials_of(JOB, [f"{RATE}=0.1"], ["train.seed=0,1"]), capsys)
    assert winner == (0.1, 1)
    assert f"The one setting has a mean val_loss 2.0000 over 2 seeds, with a spread of {2**0.5:.4f}." in text


@pytest.mark.parametrize(
    ("best_by", "order", "is_clear"), [("val_loss", [0, 1, 2, 3, 4], False), ("val_accuracy", [2, 1, 0, 4, 3], True)]
)
def test_a_failed_seed_does_not_flatter_in_either_direction(best_by, order, is_clear):
    trials = trials_of(JOB, [f"train.best_by={best_by}"], [f"{RATE}=0,1,2,3,4", "train.seed=0,1"])
    scores = [0.3, 0.4, 0.3, 0.45, 0.7, 0.8, 0.0, None, None, 1.0]
    standings = {n: Standing("failed" if x is None else "finished", x) for n, x in enumerate(scores)}
    report = Ranking.of(trials, None).report(standings)
    assert [each["overrides"][RATE] for each in report["settings"]] == order
    assert report["lead"]["is_more_than_spread"] == is_clear


def test_trials_that_make_the_same_model_are_not_each_others_seeds():
    finish({0.1: [1.0]})
    trials = placed(trials_of(JOB, [], ["cluster.workers=1,2", "train.seed=0,1"]))
    assert Ranking.of(trials, None).settings == [[0, 1], [2, 3], [4]]


def test_halving_stops_a_setting_with_all_its_seeds():
    ranking = Ranking.of(grid_of("0,1,2,3", "0,1"), None)
    scores = [0.1, 9.0, 2.0, 2.0, 0.2, None, 1.0, 4.0]
    standings = {n: Standing("diverged" if x is None else "stopped", x, share=0.5) for n, x in enumerate(scores)}

    def going_on():
        settings = {setting: ranking.standing(setting, standings) for setting in range(4)}
        return ranking.in_grid(sweeps.survivors(settings, 0.5, ranking.criterion))

    assert going_on() == [2, 3, 6, 7]
    standings |= {2: Standing("finished", 1.0), 3: Standing("diverged"), 6: Standing("diverged")}
    standings |= {7: Standing("finished", 1.0)}
    assert next(iter(ranking.best_first(standings))) == 0  # the stopped one that is whole takes their place


def test_a_new_seed_and_the_command_keep_the_defaults_of_an_earlier_release(capsys):
    finish({0.1: [1.0]})  # for one epoch
    write_json(locate(JOB), read_json(JOB) | {"train": {}})  # today that means three
    old, new = placed(grid_of(0.1, "0,1"))
    assert new.setting == old.setting
    assert sessions.plan(JOB).data.train.epochs == 3
    assert trial_inputs(new, JOB, Memo()).job.train.model_dump(exclude_unset=True)["epochs"] == 1
    by_itself = shlex.split(rank(grid_of(0.1, 0), capsys)[1].rpartition("by itself: ")[2])
    assert sessions.plan(JOB, *by_itself).data.train.epochs == 1


def test_a_grpo_sweep_of_an_earlier_release_is_ranked_by_its_reward(cli, capsys):
    release = ROOT / "tests/compatibility/releases/0.3.0-eb39e1e"
    shutil.copytree(release, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("finished", "stopped"))
    shutil.copyfile("grpo.yaml", JOB)
    grid = trials_of(JOB, [], ["train.seed=0,1"])
    for trial, reward in zip(grid, (1.75, 2.25), strict=True):
        run = locate(shutil.copytree(release / "finished/grpo", trial.job.output))
        record, summary = read_json(run / "run.json"), read_json(run / "summary.json")
        record["job"]["train"]["seed"] = record["identity"]["train.seed"] = trial.job.train.seed
        summary["final_val"] |= {"loss": -reward, "reward": reward}
        write_json(run / "run.json", record)
        write_json(run / "summary.json", summary)
    winner, text = rank(grid, capsys)
    assert winner == (0.01, 1)
    assert "a mean val_reward 2.0000" in text and "val_loss" not in text
    assert [list(each["best"]) for each in json.loads(cli("runs", "--json").stdout)] == [["val_reward"]] * 2


@pytest.mark.slow
def test_halving_over_seeds_on_ray(cluster):
    tries = [f"--try={RATE}=1e-6,1e-2,3e-3", "--try=train.seed=0,1"]
    done = truetune("sweep", JOB, *tries, "--halving", "cluster.workers=1", "train.batch_size=2", env=cluster)
    sweep = read_json(SWEEP)
    assert [each["state"] for each in sweep["trials"]] == ["stopped"] * 2 + ["finished"] * 4
    losses = [read_json(Path(each["output"], "summary.json"))["final_val"]["loss"] for each in sweep["trials"][2:]]
    assert sweep["lead"]["by"] == pytest.approx(abs(np.mean(losses[:2]) - np.mean(losses[2:])))
    assert [Path(x["output"], "model").exists() for x in sweep["trials"]] == [
        each["output"] == sweep["best"] for each in sweep["trials"]
    ]
    by_itself = load_job(JOB, shlex.split(done.stdout.rpartition(f"{JOB} ")[2]))
    assert sweep["best"].endswith(f"seed-{by_itself.train.seed}")

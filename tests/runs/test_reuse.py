"""`--from` gives a fresh run, whole: its bytes, its summary, its curves and its files."""

import json
import random
import re
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from tests import sessions, tiny
from truetune.errors import InputError
from truetune.job.hashes import hash_files
from truetune.job.schema import Train
from truetune.runs.checkpoints.visits import read_visits
from truetune.runs.folder import RunFolder
from truetune.session.reusing import Reuser
from truetune.signals.log_files import LogReader
from truetune.storage.location import locate
from truetune.tracking.curves import points_of
from truetune.train.schedule import Schedule

TIMINGS = re.compile("time|_ms|per_sec|memory")
WSD = {"lr_scheduler": "wsd", "batch_size": 2, "epochs": 2, "learning_rate": 0.02, "precision": "fp32"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return tiny.save_model(folder / "student"), tiny.save_model(folder / "teacher", spread=0.3)


def write(folder, name, job):
    """Writes a job whose manifests are given as their `rows`, and returns its path."""

    def pinned(split, number, pin):
        (folder / f"{name}-data").mkdir(exist_ok=True)
        manifest = tiny.write_manifest(folder / f"{name}-data/{split}-{number}.jsonl", pin["rows"])
        return manifest | {key: value for key, value in pin.items() if key != "rows"}

    data = {
        key: [pinned(key, *each) for each in enumerate(value)] if key in ("train", "val") else value
        for key, value in job["data"].items()
    }
    path = folder / f"{name}.yaml"
    path.write_text(json.dumps(job | {"name": "tiny", "output": str(folder / name), "data": data}))
    return path


def plain_job(models, rows=None, **train):
    data = {"train": [{"rows": rows or tiny.alike_rows(20)}], "val": [{"rows": tiny.rows(3, "v")}]}
    return {"model": {"name": str(models[0])}, "lora": {"r": 2}, "data": data, "train": WSD | train}


def run(folder, name, job, source=None, *overrides):
    return sessions.finish(write(folder, name, job), *overrides, from_run=source)[0]


def summary(run):
    return json.loads((run / "summary.json").read_text())


def all_of(run):
    """Returns all that a run leaves and that doesn't depend on the clock."""
    results = summary(run)
    del results["reused_steps"], results["total_training_time_s"]
    results["epochs"] = [each | {"epoch_time_s": 0} for each in results["epochs"]]
    events = list(LogReader().new_events(RunFolder(locate(run)).log_files()))
    curves = {point: value for point, (value, _) in points_of(events, {}).items() if not TIMINGS.search(point[0])}
    sampled = {each.data["step"]: each.data["answers"] for each in events if "answers" in each.data}
    files = hash_files(run, ["adapter/*.safetensors", "model/*.safetensors", "answers/*", "losses/*"])
    visits = read_visits(RunFolder(locate(run))).to_pylist()
    assert curves
    assert any(name.endswith(".safetensors") for name in files)
    return {"files": files, "summary": results, "curves": curves, "sampled": sampled, "visits": visits}


def said(run):
    events = LogReader().new_events(RunFolder(locate(run)).log_files())
    return " ".join(each.data.get("message", "") for each in events)


def reused(folder, old, new, *overrides):
    """Trains `old`, and then `new` both from it and afresh. Returns the first, once it is seen to equal the second."""
    source = run(folder, "old", old)
    before = hash_files(source)
    result = run(folder, "new", new, source, *overrides)
    assert hash_files(source) == before
    assert all_of(result) == all_of(run(folder, "fresh", new, None, *overrides))
    return result


def test_a_third_epoch_trains_only_from_the_start_of_the_old_decay(tmp_path, models):
    result = reused(tmp_path, plain_job(models), plain_job(models, epochs=3))
    assert summary(result)["reused_steps"] == 18
    assert "Reusing 18 steps" in said(result)
    assert "the learning rate of step 19 was 0.014 and is now 0.02" in said(result)
    trained = LogReader().new_events((result / "logs/attempt-001").glob("worker-0.jsonl"))
    assert [each.data["step"] for each in trained if each.event_type == "training_step"] == list(range(19, 31))
    assert json.loads((result / "run.json").read_text())["reused_from"] == [str(tmp_path / "old")]
    shutil.rmtree(tmp_path / "old")  # the new run is whole, and can be a source in its turn
    assert summary(run(tmp_path, "again", plain_job(models, epochs=4), result))["reused_steps"] == 28


def test_wsd_warms_up_within_the_first_epoch_holds_the_rate_and_ends_in_a_line():
    train = Train(lr_scheduler="wsd", learning_rate=1, lr_min_factor=0.2)
    rates = [Schedule(train, 40, (10, 15)).rate(step) for step in range(1, 41)]
    assert rates == pytest.approx([0.5, *[1] * 36, 0.8, 0.6, 0.4])
    assert "never reaches" in Schedule(train, 10, (1000, 1000)).warnings()[0]


def test_a_stage_changes_no_earlier_step_though_its_rows_would_choose_other_packs(tmp_path, models):
    old = plain_job(models, tiny.rows(16), batch_size=4, lr_scheduler="constant", warmup_steps=0)
    long = [each | {"target": " the cat sees a dog" * 60} for each in tiny.rows(16, "n")]
    new = plain_job(models, batch_size=4, lr_scheduler="constant", warmup_steps=0)
    [first] = old["data"]["train"]
    new["data"]["train"] = [{"rows": long, "stage": 2}, first, first | {"stage": 2, "repeat": 0.25}]
    new["data"]["val"] = [*old["data"]["val"], {"rows": tiny.rows(2, "w")}]
    result = reused(tmp_path, old, new)
    assert (summary(result)["reused_steps"], summary(result)["total_steps"]) == (8, 18)
    alone = sessions.plan(write(tmp_path, "alone", plain_job(models, long, batch_size=4)))
    assert alone.data.training.packs_per_step == 4
    assert json.loads((result / "run.json").read_text())["job"]["train"]["packs_per_step"] == 2


@pytest.mark.parametrize(
    ("change", "overrides", "steps", "why"),
    [
        ({"seed": 1}, [], 0, "train.seed was 0 and is now 1"),
        ({"exact": False}, [], 0, "train.exact: false"),
        ({}, ["cluster.cpus_per_worker=2"], 0, "cluster.cpus_per_worker was 1 and is now 2"),
        ({"lr_scheduler": "cosine", "epochs": 3}, [], 0, "runs of any length begin alike"),
        ({"shuffle": False}, [], 0, "step 1 has other rows"),
        ({"eval_every": 6}, [], 5, "another validation at step 6"),
        ({}, [], 20, "this run ends at step 20"),
    ],
)
def test_it_says_why_it_reuses_no_more(tmp_path, models, change, overrides, steps, why):
    result = reused(tmp_path, plain_job(models), plain_job(models, **change), *overrides)
    assert summary(result)["reused_steps"] == steps
    assert why in said(result)
    assert ("Training from the start" in said(result)) == (not steps)


def test_a_damaged_checkpoint_and_a_missing_log_are_passed_over(tmp_path, models):
    source, longer = run(tmp_path, "old", plain_job(models)), plain_job(models, epochs=3)
    fresh = all_of(run(tmp_path, "fresh", longer))
    with (source / "checkpoints/step-000018/optimizer.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"oops")
    result = run(tmp_path, "damaged", longer, source)
    assert (summary(result)["reused_steps"], all_of(result)) == (10, fresh)
    log = source / "logs/attempt-001/worker-0.jsonl"
    log.write_text(
        "".join(line for line in log.read_text().splitlines(True) if json.loads(line)["data"].get("step") != 7)
    )
    result = run(tmp_path, "unlogged", longer, source)
    assert (summary(result)["reused_steps"], all_of(result)) == (5, fresh)


@pytest.mark.parametrize("departure", ["rate", "loss", "examples", "accumulation", "threads", "edit"])
def test_no_step_is_reused_after_a_run_has_left_its_job(tmp_path, models, departure):
    job = plain_job(models, checkpoint_every=1)
    with sessions.begin(write(tmp_path, "old", job)) as session:
        sessions.train(session, 5)
    threads = 2 if departure == "threads" else 1
    with sessions.begin(tmp_path / "old.yaml", f"cluster.cpus_per_worker={threads}", change_loss=True) as session:
        step = next(session.steps())
        if departure == "edit":
            step = replace(step, packs=[replace(pack, index=pack.index + 5) for pack in step.packs])
        own = {
            "loss": {"loss": lambda logprobs, metadata: -2 * logprobs.sum()},
            "examples": {"examples": [{"prompt": "a cat", "target": " runs"}]},
        }
        for _ in range(2 if departure == "accumulation" else 1):
            session.forward_backward(step, **own.get(departure, {}))
        session.optim_step(0.5 if departure == "rate" else None)
        sessions.train(session, 2)
    result = run(tmp_path, "new", job, tmp_path / "old")
    assert (summary(result)["reused_steps"], all_of(result)) == (5, all_of(run(tmp_path, "fresh", job)))


@pytest.mark.parametrize("source_stays", [True, False])
def test_a_run_that_is_killed_between_two_hops_resumes(tmp_path, models, source_stays):
    source, longer = run(tmp_path, "old", plain_job(models)), plain_job(models, epochs=3)
    go_to = Reuser._go_to

    def dying(reuser, hop):
        go_to(reuser, hop)
        if hop.step == 10:
            raise KeyboardInterrupt

    with mock.patch.object(Reuser, "_go_to", dying), pytest.raises(KeyboardInterrupt):
        run(tmp_path, "new", longer, source)
    if not source_stays:
        shutil.rmtree(source)
    result = run(tmp_path, "new", longer, source)
    assert summary(result)["reused_steps"] == (18 if source_stays else 8)
    assert all_of(result) == all_of(run(tmp_path, "fresh", longer))


def test_an_abandoned_attempt_in_another_environment_leaves_nothing_to_reuse(tmp_path, models):
    job = objective_job("dpo", tmp_path, models)[0]
    sessions.begin(write(tmp_path, "old", job), "cluster.cpus_per_worker=2").close()
    [part] = (tmp_path / "old/reference").glob("train-*")
    abandoned = json.loads(part.read_text())["setup_key"]
    state = json.loads((run(tmp_path, "old", job) / "checkpoints/step-000012/state.json").read_text())
    assert json.loads(part.read_text())["setup_key"] == state["progress"]["setup_key"] != abandoned


def test_a_run_from_scratch_is_reused(tmp_path, models):
    anew = {"model": {"name": str(models[0]), "from_scratch": True}, "lora": None}
    assert summary(reused(tmp_path, plain_job(models) | anew, plain_job(models, epochs=3) | anew))["reused_steps"] == 18


def test_rows_that_share_a_longer_opening_change_no_step_of_an_earlier_stage(tmp_path, models):
    """The order within a pack, and so its dropout, follows from how deep the openings are compared."""
    old = plain_job(models, batch_size=8, packs_per_step=1, lr_scheduler="constant", warmup_steps=0)
    deep = [each | {"prompt": "a dog sees the hill " * 40 + each["prompt"]} for each in tiny.rows(4, "n")]
    new = json.loads(json.dumps(old))
    new["data"]["train"].append({"rows": deep, "stage": 2})
    assert summary(reused(tmp_path, old, new))["reused_steps"] == 6


def test_a_changed_job_is_refused_with_the_command_that_reuses_its_run(tmp_path, models):
    source = run(tmp_path, "old", plain_job(models))
    with pytest.raises(InputError, match=re.escape(f"with: --from {source} output={source}-next")):
        sessions.begin(tmp_path / "old.yaml", "train.epochs=3", from_run=source)
    with pytest.raises(InputError, match="not a run folder"):
        run(tmp_path, "new", plain_job(models), tmp_path / "nowhere")
    assert not (tmp_path / "new").exists()


def test_the_lasting_checkpoints_fit_their_budget(tmp_path, models):
    def kept(name, **train):
        folder = run(tmp_path, name, plain_job(models, tiny.rows(40), epochs=3, **train))
        return {int(each.name[5:]): each for each in (folder / "checkpoints").glob("step-*")}

    usual = kept("usual")
    assert sorted(usual) == [5, 10, 15, 20, 40, 56, 60]
    one = sum(file.stat().st_size for file in usual[5].glob("*.safetensors"))
    assert [step for step in sorted(kept("small", checkpoint_budget_gib=1.5 * one / 2**30)) if step < 20] in ([], [10])
    assert min(kept("none", checkpoint_budget_gib=0)) >= 20


def objective_job(objective, folder, models):
    """Returns a job, and a function that makes rows for it."""
    teacher = {"teacher": {"name": str(models[1])}}
    (folder / "loss.py").write_text("def f(logprobs, metadata):\n    return -logprobs.sum() * metadata.get('n', 1)\n")

    def openings(count, prefix="t"):
        return tiny.alike_rows(count) if prefix == "t" else tiny.rows(count, prefix)

    sections, rows = {
        "lora": ({}, openings),
        "every weight": ({"lora": None}, tiny.rows),
        "own loss": ({"loss": {"function": f"{folder}/loss.py:f"}}, tiny.rows),
        "teacher": ({"distill": teacher}, tiny.rows),
        "cached teacher": ({"distill": teacher | {"top_k": 4}}, tiny.rows),
        "on policy": ({"distill": teacher | {"on_policy": True, "max_new_tokens": 3}}, tiny.prompt_rows),
        "dpo": ({"preference": {"loss": "dpo"}}, tiny.preference_rows),
        "simpo": ({"preference": {"loss": "simpo"}}, tiny.preference_rows),
        "grpo": (
            {"grpo": {"rewards": [tiny.write_reward(folder)], "group_size": 2, "max_new_tokens": 3}},
            tiny.prompt_rows,
        ),
    }[objective]
    job = plain_job(models) | sections
    job["data"] = {"train": [{"rows": rows(11)}], "val": [{"rows": rows(3, "v")}]}
    return job, rows


def edit(job, rows, draw):
    """Changes one thing in a job, at random."""
    train, data = job["train"], job["data"]
    manifest = draw.choice(data["train"])
    own, at = manifest["rows"], draw.randrange(len(manifest["rows"]))
    last_stage = max(each.get("stage", 1) for each in data["train"])
    name = f"n{draw.randrange(10**6)}-"

    def key(section, name, *values):
        return lambda: section.update({name: draw.choice(values)})

    def row(new):
        return lambda: manifest.update(rows=[*own[:at], *new, *own[at + 1 :]])

    is_real = "id" in own[at]
    is_alone = sum(each["rows"][-1] == own[-1] for each in data["train"]) == 1  # or its ids would be repeated
    new_stage = [{"rows": rows(5, name), "stage": last_stage + 1}]
    of_rows = [
        row([{"schema_version": "truetune-forgotten-v1"}]),
        row([own[at] | {"prompt": own[at]["prompt"] + " a"}] if is_real else []),
        row([own[at] | {"metadata": {"n": 7}}] if is_real else []),
        row([own[at], *rows(1, name)]),
    ]
    likely = [
        key(train, "epochs", 1, 2, 3),
        key(train, "max_steps", None, 4, 7, 9, 14),
        key(train, "decay_steps", None, 2, 4),
        key(train, "eval_every", None, 2, 3, 4),
        key(train, "checkpoint_every", None, 1, 2),
        key(train, "keep", "last", "best"),
        key(train, "patience", None, 1, 2),
        key(train, "lr_min_factor", 0, 0.5),
        key(data, "val", [{"rows": rows(2, name)}], [{"rows": rows(2, "v")}, {"rows": rows(2, "w")}]),
        key(data, "max_seq_len", 200, 300),
        key(
            job, "eval", None, {"metrics": [tiny.write_reward(Path(job["model"]["name"]).parent)], "max_new_tokens": 2}
        ),
        lambda: data["train"].extend(new_stage),
        lambda: data["train"].extend([*new_stage, data["train"][0] | {"stage": last_stage + 1, "repeat": 0.4}]),
        *(of_rows if is_alone else []),
    ]
    rare = [
        key(train, "lr_scheduler", "constant", "cosine", "wsd"),
        key(train, "warmup_steps", 0, 1),
        key(train, "learning_rate", 0.02, 0.2),
        key(train, "batch_size", 1, 3),
        key(train, "packs_per_step", 1, 2),
        key(train, "shuffle", False, True),
        key(train, "seed", 0, 1),
        key(train, "weight_decay", 0, 0.5),
        key(train, "max_grad_norm", 0.1, 1),
        key(train, "betas", [0.5, 0.9]),
        key(train, "moments", "bf16"),
        key(manifest, "repeat", 0.6, 1.5),
        key(job, "lora", {"r": 2, "dropout": 0.3}, {"r": 2, "alpha": 3}, None),
    ]
    draw.choice(rare if draw.random() < 0.2 else likely)()


OBJECTIVES = ["lora", "every weight", "cached teacher", "dpo", "grpo"]
OTHERS = ["own loss", "teacher", "on policy", "simpo"]


@pytest.mark.parametrize("objective", [*OBJECTIVES, *(pytest.param(each, marks=pytest.mark.slow) for each in OTHERS)])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def test_a_job_edited_at_random_is_a_fresh_run(tmp_path, models, objective, seed):
    """Each job is an edit of the one before, and starts from its run, which itself has reused steps."""
    draw = random.Random(f"{objective} {seed}")
    job, rows = objective_job(objective, tmp_path, models)
    source, steps = run(tmp_path, "first", job), []
    for number in range(6 if seed else 3):
        job = json.loads(json.dumps(job))
        if number == 0:
            job["train"]["epochs"] = 3
        for _ in range(draw.randint(1, 2) if number else 0):
            edit(job, rows, draw)
        source = run(tmp_path, f"reusing-{number}", job, source)
        assert all_of(source) == all_of(run(tmp_path, f"fresh-{number}", job)), job
        steps.append(summary(source)["reused_steps"])
    assert steps[0] == 11

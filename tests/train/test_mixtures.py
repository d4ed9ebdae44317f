"""`repeat` on train manifests, and a curve for each validation manifest."""

import math
from collections import Counter
from pathlib import Path

import pytest

from tests import plain, sessions, tiny

TRAIN = {"batch_size": 4, "learning_rate": 0.01, "epochs": 4}


def write_job(model, repeats, rows=tiny.rows, **sections):
    """Train manifests a and b of 3 and 8 rows, and validation manifests old and new of 5 and 2."""
    train = [tiny.write_manifest(Path(f"{name}.jsonl"), rows(count, name)) for name, count in (("a", 3), ("b", 8))]
    val = [tiny.write_manifest(Path(f"{name}.jsonl"), rows(count, name)) for name, count in (("old", 5), ("new", 2))]
    data = {"train": [pin | {"repeat": repeat} for pin, repeat in zip(train, repeats, strict=True)], "val": val}
    return tiny.write_job(Path(), model, [], data=data, **{"train": TRAIN} | sections)


def ids(steps, epoch=None):
    return [x.id for step in steps if epoch in (None, step.epoch) for pack in step.packs for x in pack.examples]


def test_each_epoch_has_its_quotas_and_a_fraction_goes_round(llama):
    session = sessions.fresh(write_job(llama, [3, 0.25]))
    steps = list(session.planned_steps("train"))
    assert len(steps) == 4 * math.ceil((9 + 2) / 4)
    for epoch in range(1, 5):
        counts = Counter(ids(steps, epoch))
        assert [counts.pop(f"a{n}") for n in range(3)] == [3, 3, 3]
        assert list(counts.values()) == [1, 1]
    assert sorted(each for each in ids(steps) if each[0] == "b") == [f"b{n}" for n in range(8)]
    assert ids(session.planned_steps("train", 8)) == ids(steps[7:])


def test_a_mixture_trains_as_the_rows_written_out_would(llama):
    session = sessions.fresh(write_job(llama, [2, 0.5]), "train.shuffle=false", "train.epochs=1")
    losses = [step["loss"] for step in sessions.train(session)]
    rows, model = tiny.rows(3, "a") * 2 + tiny.rows(8, "b")[:4], plain.load(llama)
    expected = plain.train(model, plain.encode(llama, rows), batch_size=4, learning_rate=0.01)
    assert losses == pytest.approx([step["loss"] for step in expected], rel=1e-4)
    last = session.validations[-1]
    old, new = tiny.rows(5, "old"), tiny.rows(2, "new")
    for name, some in {"val_loss_old": old, "val_loss_new": new, "val_loss": old + new}.items():
        assert last[name] == pytest.approx(plain.score(model, plain.encode(llama, some))[0].item(), rel=1e-4)


def test_validation_can_start_at_any_step(llama):
    plan = sessions.plan(write_job(llama, [1, 1])).data.validation
    for first, last, sources in ((1, 3, "old old new"), (2, 2, "old"), (3, 9, "new")):
        assert [(step.number, step.source) for step in plan.steps(first, last)] == list(
            enumerate(sources.split(), first)
        )


@pytest.mark.parametrize("steps", [1, 4, 12])
def test_every_pair_that_comes_has_its_start_logprobs(llama, steps):
    job = write_job(llama, [2, 0.25], tiny.preference_rows, preference={})
    losses = [
        step["loss"]
        for step in sessions.train(sessions.fresh(job, "train.learning_rate=0", f"train.max_steps={steps}"))
    ]
    assert losses == pytest.approx([math.log(2)] * steps, abs=1e-5)


def test_repeated_rows_read_the_teacher_cache(llama, gemma):
    job = write_job(llama, [3, 0.25], distill={"teacher": {"name": str(gemma)}})
    live, cached = (
        sessions.train(sessions.fresh(job, "train.epochs=1", f"distill.top_k={k}"))
        for k in ("null", tiny.VOCABULARY - 1)
    )
    assert [step["loss"] for step in cached] == pytest.approx([step["loss"] for step in live], rel=2e-3)


def test_check_shows_the_shares(cli, llama):
    shown = cli("check", write_job(llama, [3, 1])).stdout
    a, b = (sum(len(x) - start for x, start in plain.encode(llama, tiny.rows(*each))) for each in ((3, "a"), (8, "b")))
    assert f"a.jsonl: 3 x 3 = 9 examples ({9 / 17:.1%}), {3 * a} supervised tokens ({3 * a / (3 * a + b):.1%})" in shown


def test_refusals(cli, llama):
    job = write_job(llama, [1, 1])
    sessions.begin(job).close()
    for overrides, cause in {
        "data.train.1.repeat=2": "data.train.1.repeat was null and is now 2.0",
        "data.val.0.repeat=2": "must have no repeat",
        "data.train.0.repeat=0 data.train.1.repeat=0 name=other": "an epoch has no examples",
        "train.best_by=val_loss_olde": "Did you mean val_loss_old?",
    }.items():
        assert cause in cli("check", job, *overrides.split()).refusal()

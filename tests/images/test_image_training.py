"""Training and sampling with images, against transformers' own processor and forward pass."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel

from tests import families, pictures, plain, sessions, tiny
from truetune.data.manifest import open_manifest
from truetune.errors import InputError
from truetune.job.file import load_job
from truetune.model.forward import parity
from truetune.model.vision import packed_images, tower
from truetune.preflight.seen_rows import choose_rows

TRAIN = {"batch_size": 4, "learning_rate": 1e-3, "lr_scheduler": "constant", "warmup_steps": 0, "shuffle": False}
PROJECTORS = ("projector", "connector", "merger")


@pytest.fixture(autouse=True)
def _short_probes(monkeypatch):
    monkeypatch.setattr(parity, "LONG", ((24, 0),))


def write_job(folder, rows=None, val=None, model=None, train=None, **sections):
    rows, val = rows or pictures.rows(8), val or pictures.rows(2, "v", 100)
    model = {"name": str(folder)} | (model or {})
    path = tiny.write_job(Path(), folder, rows, val, train=TRAIN | {"packs_per_step": 1} | (train or {}), **sections)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model": model}))
    return path


def own_model(folder, family, train_vision="none"):
    model = families.load(folder, family)
    for name, weight in model.named_parameters():
        is_text = any(part in name for part in ("language_model", "text_model", "lm_head"))
        is_projector = any(part in name for part in PROJECTORS)
        weight.requires_grad_(is_text or train_vision == "all" or (train_vision == "projector" and is_projector))
    return model


@pytest.mark.parametrize(
    ("family", "train_vision"),
    [
        *((family, "projector") for family in pictures.SEEING),
        *[("smolvlm", "none"), ("qwen3_vl", "none"), ("qwen3_vl", "all"), ("gemma3", "all")],
    ],
)
def test_losses_and_gradients_are_those_of_the_models_own_forward_pass(seeing, family, train_vision):
    folder, rows = seeing(family), pictures.rows(8)
    session = sessions.fresh(write_job(folder, model={"train_vision": train_vision}))
    assert session.environment["path"] == ("unshared" if family == "qwen3_5" else "fast"), session.environment
    model, processor = own_model(folder, family, train_vision), pictures.own_processor(folder, family)
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    expected = plain.train(model, rows, 4, **_schedule(), loss_of=lambda m, x: (pictures.own_loss(m, processor, x), {}))
    for ours, theirs in zip(sessions.train(session), expected, strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=1e-4)
    trained = session.trainer.model.trained
    assert trained.keys() == {name for name, weight in model.named_parameters() if weight.requires_grad}
    ours, theirs = (
        torch.cat([(get(x) - before[x]).flatten() for x in trained]) for get in (trained.get, model.get_parameter)
    )
    assert (ours - theirs).norm() < 0.05 * theirs.norm()  # Adam magnifies the noise in a gradient that is zero


def _schedule():
    return {name: TRAIN[name] for name in ("learning_rate", "lr_scheduler", "warmup_steps")}


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "qwen3_5", "gemma3"])
def test_answers_are_those_of_the_models_own_generate(seeing, family):
    folder = seeing(family)
    prompts = [[pictures.asked("the cat", *some)] for some in ([0], [2], [0], [1, 2])]
    prompts.append([{"role": "user", "content": "the cat"}])
    model, processor, expected = own_model(folder, family), pictures.own_processor(folder, family), []
    for prompt in prompts:
        inputs = pictures.own_inputs(processor, prompt, prompting=True)
        tokens = model.generate(**inputs, max_new_tokens=6, do_sample=False, eos_token_id=0)[
            0, inputs["input_ids"].shape[1] :
        ]
        expected.append(processor.tokenizer.decode(tokens).removesuffix(tiny.EOS))
    assert len(set(expected)) > 1
    assert sessions.fresh(write_job(folder)).sample(prompts, max_new_tokens=6) == expected


def test_the_tower_runs_once_for_each_image_and_a_pack_shares_only_equal_images(seeing, monkeypatch):
    job, runs, features = write_job(seeing("llava"), lora={}, train={"epochs": 2}), [], tower.features
    sessions.fresh(job)  # which fills the cache, and has the parity check remembered
    entries = list(Path("image-cache").glob("v1-*/*.bin"))
    assert len(entries) == 6
    unbroken = sessions.fresh(job)
    monkeypatch.setattr(tower, "features", lambda *given: runs.append(1) or features(*given))
    shown, inputs = [], packed_images.PackedImages.inputs
    monkeypatch.setattr(packed_images.PackedImages, "inputs", lambda x, *more: shown.append(x) or inputs(x, *more))
    sessions.train(unbroken)
    assert not runs
    # The first step's rows have the pictures 0; 0 and 1; 0 and then 1; and 1.
    numbers = {pictures.picture(number)["sha256"]: number for number in range(2)}
    assert sorted(numbers[image.sha256] for image, _ in shown[1].images) == [0, 1, 1, 1]

    again = sessions.fresh(job)
    for entry in entries[::2]:
        entry.write_bytes(entry.read_bytes()[:-5] + b"12345")
    sessions.train(again)
    assert len(runs) == 3 and sessions.weights(again).equal(sessions.weights(unbroken))


def test_the_parity_check_notices_an_image_that_is_attended_to_one_way(seeing, monkeypatch):
    monkeypatch.setattr(packed_images, "TWO_WAY", ())
    assert sessions.fresh(write_job(seeing("gemma3"), lora={"r": 3})).environment["path"] == "plain"


def test_a_shuffled_step_keeps_an_images_rows_together(seeing):
    rows = [
        tiny.chat_row(f"{n}", pictures.asked(f"a {n}", n % 8), {"role": "assistant", "content": "b"}) for n in range(64)
    ]
    plan = sessions.plan(write_job(seeing("llava"), rows, train={"shuffle": True, "batch_size": 8})).data.training
    first, second = plan.order(1), plan.order(2)
    assert sorted(first) == sorted(second) == list(range(64)) and list(first) != list(second)
    assert all(len(set(run % 8)) == 1 for run in first.reshape(-1, 4))
    assert max(len(set(step % 8)) for step in first.reshape(-1, 8)) == 2


@pytest.mark.parametrize(("family", "train_vision"), [("smolvlm", "projector"), ("qwen3_vl", "all"), ("llava", "all")])
def test_the_outputs_load_in_their_own_classes_and_see_as_in_training(seeing, family, train_vision):
    arguments = {"smolvlm": {"do_image_splitting": False}, "qwen3_vl": {"max_pixels": 128}}.get(family)
    settings = {"train_vision": train_vision, "processor_kwargs": arguments}
    run, _ = sessions.finish(job := write_job(folder := seeing(family), model=settings, lora={"dropout": 0}))
    summary, val = json.loads((run / "summary.json").read_text()), pictures.rows(2, "v", 100)
    assert abs(summary["final_val"]["loss"] - summary["initial_val"]["loss"]) > 0.003
    adapted = PeftModel.from_pretrained(families.load(folder, family), run / "adapter")
    for model, output in (families.load(run / "model", family), "model"), (adapted, "adapter"):
        loss = pictures.own_loss(model, pictures.own_processor(run / output, family), val).item()
        assert loss == pytest.approx(summary["final_val"]["loss"], rel=1e-5)
    continued = sessions.fresh(job, f"model.adapter={run}")
    assert continued.evaluate()["val_loss"] == pytest.approx(summary["final_val"]["loss"], rel=1e-5)


def test_dpo_grpo_and_distillation_see_the_images(seeing):
    folder, processor = seeing("qwen3_vl"), pictures.own_processor(seeing("qwen3_vl"), "qwen3_vl")
    rows, val = [row for row in pictures.rows(8) if len(row["messages"]) == 2][:4], pictures.rows(2, "v", 100)
    other, model = {"role": "assistant", "content": "a hill"}, own_model(folder, "qwen3_vl")

    def as_kind(kind, some):
        answers = lambda row: {"chosen": row["messages"][1:], "rejected": [other]} if kind == "preference" else {}  # noqa: E731
        return [
            {"schema_version": f"truetune-{kind}-v1", "id": x["id"], "prompt": x["messages"][:1]} | answers(x)
            for x in some
        ]

    job = write_job(folder, as_kind("preference", rows), as_kind("preference", val), preference={"loss": "simpo"})
    sides = [[row, row | {"messages": [row["messages"][0], other]}] for row in rows]
    means = torch.tensor([[-pictures.own_loss(model, processor, [side]).item() for side in pair] for pair in sides])
    expected = -torch.nn.functional.logsigmoid(2 * (means[:, 0] - means[:, 1]) - 0.5).mean()
    assert sessions.train(sessions.fresh(job))[0]["loss"] == pytest.approx(expected.item(), rel=1e-4)

    grpo = {"rewards": [tiny.write_reward(Path().absolute())], "group_size": 3, "max_new_tokens": 5}
    [step] = sessions.train(
        sessions.fresh(write_job(folder, as_kind("prompt", rows), as_kind("prompt", val), grpo=grpo))
    )
    assert step["logprob_gap"] < 1e-4 < step["grad_norm"]

    teacher = seeing("qwen3_vl", intermediate_size=64)
    expected = pictures.own_loss(own_model(teacher, "qwen3_vl"), processor, rows).item()
    for top_k in (None, 8):
        job = write_job(folder, rows, distill={"teacher": {"name": str(teacher)}, "top_k": top_k})
        assert sessions.train(sessions.fresh(job))[0]["teacher_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: path.unlink(), r"train.jsonl line 2: the image .*1.png\" can't be read"),
        (lambda path: path.write_bytes(pictures.png(9)), r"train.jsonl line 2: the image .*1.png\" has changed"),
    ],
)
def test_an_image_that_has_changed_since_its_tokens_were_cached_is_refused(seeing, change, message):
    sessions.plan(job := write_job(seeing("llava")))
    change(Path("pictures/1.png"))
    with pytest.raises(InputError, match=message):
        sessions.plan(job)


def test_a_new_question_about_a_trained_image_neither_validates_nor_tests(seeing):
    def row(name, question, picture):
        return tiny.chat_row(name, pictures.asked(question, picture), {"role": "assistant", "content": name})

    train, val = [row("a", "the dog", 1), row("b", "the cat", 2)], [row("c", "a cat", 1), row("d", "the dog", 3)]
    job = write_job(seeing("llava"), train, val)
    assert [sessions.plan(job, f"data.seen_prompts={each}").data.seen_val_rows for each in ("exclude", "keep")] == [
        1,
        0,
    ]
    run, _ = sessions.finish(job)
    manifest = open_manifest("val", load_job(job).data.val, None)
    assert [each.id for _, each in choose_rows(manifest, [str(run)], keep_seen=False)] == ["d"]
    with pytest.raises(InputError, match=r"every row's image is in .*train\.jsonl too"):
        sessions.plan(write_job(seeing("llava"), train, val[:1]), "output=other")


def test_what_cannot_work_is_refused_before_any_weights_load(seeing, llama):
    job = write_job(seeing("smolvlm"))
    for overrides, message in [
        ([f"model.name={llama}", "model.chat_template=plain"], "line 1: the row has an image, and the model has no"),
        (["model.chat_template=plain"], "line 1: .*chat template"),
        (["model.processor_kwargs.do_image_spliting=false"], "Did you mean do_image_splitting"),
        (["model.train_vision=all", "cluster.shard=true"], "sharded workers must all run"),
        (["eval.metrics=judge", f"scoring.judge.model={llama}", "scoring.judge.rubric=a"], "a judge reads only text"),
        (["data.max_seq_len=30"], "line 1: the row is .* tokens"),
    ]:
        with pytest.raises(InputError, match=message):
            sessions.plan(job, *overrides)
    with pytest.raises(InputError, match="no training row has an image"):
        sessions.plan(write_job(seeing("llava"), tiny.rows(4), model={"train_vision": "projector"}))
